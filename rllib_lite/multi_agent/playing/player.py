"""The one loop that plays matches side by side, each in an environment slot of its own."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

from rllib_lite.envs.factory import EnvFactory
from rllib_lite.multi_agent.games import open_game
from rllib_lite.multi_agent.playing.controllers import Choice, Controller, Request
from rllib_lite.multi_agent.playing.match import Match

MatchT = TypeVar("MatchT", bound=Match)


class GamePlayer(Generic[MatchT]):
    """Plays matches in so many `slots`, and cuts each off after `limit` steps if that is given."""

    def __init__(self, factory: EnvFactory, slots: int, limit: int | None = None) -> None:
        with contextlib.ExitStack() as closing:
            self.games = []
            for _ in range(slots):
                self.games.append(open_game(factory, limit))
                closing.callback(self.games[-1].close)
            self._closing = closing.pop_all()
        self.spaces = self.games[0].spaces
        self.matches: list[MatchT | None] = [None] * slots
        """The match in each slot, or None for a slot that is idle."""

    def start(self, slot: int, match: MatchT | None) -> None:
        """Begin `match` in `slot`. With None, the slot is idle from now on."""
        self.matches[slot] = match
        if match:
            match.begin(self.games[slot])

    @torch.no_grad()
    def step(self, next_match: Callable[[MatchT], MatchT | None]) -> None:
        """Step each slot once. `next_match` gives the successor of a match that has ended."""
        playing = {slot: match for slot, match in enumerate(self.matches) if match}
        choices_by_match = _choices(list(playing.values()))
        for (slot, match), choices in zip(playing.items(), choices_by_match, strict=True):
            match.step(choices)
            if match.game.is_over:
                self.start(slot, next_match(match))

    def close(self) -> None:
        """Close all environments, even if closing one of them fails."""
        self._closing.close()


def _choices(matches: Sequence[Match]) -> list[list[Choice]]:
    """The choices for the present turns of each match. Each controller is called once."""
    requests_by_controller: dict[Controller, list[Request]] = {}
    controllers_by_match = []
    for match in matches:
        controllers = []
        for request in match.requests():
            controller = match.lineup.controllers[request.turn.agent]
            requests_by_controller.setdefault(controller, []).append(request)
            controllers.append(controller)
        controllers_by_match.append(controllers)

    answers = {
        controller: iter(controller.choose(requests))
        for controller, requests in requests_by_controller.items()
    }
    return [[next(answers[each]) for each in controllers] for controllers in controllers_by_match]
