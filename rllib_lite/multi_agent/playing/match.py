"""`Match`: one episode of several agents while it is played, with each agent's return so far."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rllib_lite.agents.episodes import Episode
from rllib_lite.envs.contract import Info
from rllib_lite.multi_agent.games.base import Game, Outcome
from rllib_lite.multi_agent.playing.controllers import Choice, Request
from rllib_lite.multi_agent.playing.lineups import Lineup


class Match:
    """An episode, from `begin` until its game is over."""

    def __init__(self, episode: Episode, lineup: Lineup) -> None:
        self.episode = episode
        self.lineup = lineup
        self.returns: dict[str, float] = {}
        """The sum of the rewards of each agent that has taken part."""
        self.actions_taken: Counter[str] = Counter()
        self.memories: dict[str, np.ndarray] = {}
        """The recurrent state of each agent that has one."""
        self.last_infos: dict[str, Info] = {}
        """The `info` with which each agent has left."""
        self.is_cut_off = False

    def begin(self, game: Game) -> None:
        """Reset `game` for this episode. It belongs to this match until it is over."""
        self.game = game
        first_noise_id = self.episode.id * len(game.spaces)
        self._noise_ids = {agent: first_noise_id + index for index, agent in enumerate(game.spaces)}
        self._record(game.reset(self.episode.seed))

    def requests(self) -> list[Request]:
        """A request for each of the game's present turns."""
        requests = []
        for turn in self.game.turns:
            agent = turn.agent
            step = self.actions_taken[agent]
            requests.append(Request(turn, self._noise_ids[agent], step, self.memories.get(agent)))
        return requests

    def step(self, choices: Sequence[Choice]) -> None:
        """Step the game, with one of `choices` for each of its present turns."""
        for turn, choice in zip(self.game.turns, choices, strict=True):
            self.returns.setdefault(turn.agent, 0.0)
            self.actions_taken[turn.agent] += 1
            if choice.memory_after is not None:
                self.memories[turn.agent] = choice.memory_after
        outcome = self.game.step([choice.env_action for choice in choices])
        self.episode.length = self.game.time
        self.is_cut_off = self.game.is_cut_off
        self._record(outcome)

    def _record(self, outcome: Outcome) -> None:
        for agent, reward in outcome.rewards.items():
            if reward:  # An environment may give zeros to agents that never take part.
                self.returns[agent] = self.returns.get(agent, 0.0) + reward
        for departure in outcome.departures:
            self.returns.setdefault(departure.agent, 0.0)
            self.last_infos[departure.agent] = dict(departure.info)
            self.memories.pop(departure.agent, None)
