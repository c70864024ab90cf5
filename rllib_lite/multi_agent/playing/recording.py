"""Keeping what the learning agents saw, did and earned in a match, as trajectory segments.

An action is credited with all of its agent's rewards until that agent's next turn, or until it
leaves. So in a turn-based game a step is complete only after the other players have moved.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rllib_lite.agents.episodes import Episode, scalars_of
from rllib_lite.data.fields import End
from rllib_lite.errors import EnvError, InputError
from rllib_lite.multi_agent.games.base import Departure, Game, Leaves, Outcome, Turn
from rllib_lite.multi_agent.playing.action_log import ActionLog
from rllib_lite.multi_agent.playing.controllers import Choice
from rllib_lite.multi_agent.playing.lineups import Lineup
from rllib_lite.multi_agent.playing.match import Match

StateReader = Callable[[Game], Leaves]
"""Gives what central critics see of a game. Without such critics, that is no leaf."""


@dataclass(slots=True)
class Step:
    """One action of a learning agent."""

    turn: Turn
    global_state: Leaves
    choice: Choice
    time: int
    """How many steps the game had made before."""
    reward: float = 0.0


class Segment(NamedTuple):
    """Steps that one agent took one after another. It becomes a row of the batch."""

    episode: Episode
    agent: str
    opponent: str | None
    steps: list[Step]
    end: End
    final_turn: Turn
    """What the agent saw after the last step."""
    final_state: Leaves
    total: float
    """The agent's return in the episode so far."""
    length: int
    """The agent's steps in the episode so far."""
    info: dict[str, float]


class RecordedMatch(Match):
    """A match whose learning agents' steps are kept until `take_segments` hands them over."""

    def __init__(
        self, episode: Episode, lineup: Lineup, read_state: StateReader, log: ActionLog
    ) -> None:
        super().__init__(episode, lineup)
        self.log = log
        self.open_steps: dict[str, list[Step]] = {}
        """For each learning agent that is in the game, its steps that are in no segment yet."""
        self._our_agents = frozenset(lineup.our_agents)
        self._read_state = read_state
        self._state_at: tuple[int, Leaves] = (-1, [])
        self._segments: list[Segment] = []

    def step(self, choices: Sequence[Choice]) -> None:
        """Keep the steps of our agents, and step the game."""
        game = self.game
        for turn, choice in zip(game.turns, choices, strict=True):
            if turn.agent in self._our_agents:
                step = Step(turn, self._global_state(), choice, game.time)
                self.open_steps.setdefault(turn.agent, []).append(step)
        self.log.add(choices)
        super().step(choices)

    def take_segments(self) -> list[Segment]:
        """All complete steps so far, by agent. A step that may still earn rewards stays behind."""
        turns = {turn.agent: turn for turn in self.game.turns} if self.open_steps else {}
        for agent, steps in list(self.open_steps.items()):
            if agent in turns:
                del self.open_steps[agent]
                self._add_segment(agent, steps, End.CUT, turns[agent], self._global_state())
            elif len(steps) > 1:
                *complete, waiting = steps
                self.open_steps[agent] = [waiting]
                self._add_segment(agent, complete, End.CUT, waiting.turn, waiting.global_state)
        segments = sorted(self._segments, key=lambda segment: self._noise_ids[segment.agent])
        self._segments = []
        return segments

    def _record(self, outcome: Outcome) -> None:
        super()._record(outcome)
        for agent, reward in outcome.rewards.items():
            if agent in self.open_steps:
                self.open_steps[agent][-1].reward += reward
        departures = {departure.agent: departure for departure in outcome.departures}
        for agent in list(self.open_steps):
            if agent in departures:
                self._end_trajectory(departures[agent])
            elif self.game.is_over:  # The environment has dropped it without a word.
                self._end_trajectory(Departure(agent, True, None, {}))

    def _end_trajectory(self, departure: Departure) -> None:
        agent = departure.agent
        steps = self.open_steps.pop(agent)
        final_turn = Turn(agent, departure.obs or steps[-1].turn.obs, None)
        if departure.is_terminated:  # No value is estimated there, so no state need be read.
            end = End.TERMINATED
            final_state = steps[-1].global_state
        else:
            end = End.TRUNCATED
            final_state = self._last_global_state()
        self._add_segment(agent, steps, end, final_turn, final_state, scalars_of(departure.info))

    def _add_segment(
        self,
        agent: str,
        steps: list[Step],
        end: End,
        final_turn: Turn,
        final_state: Leaves,
        info: dict[str, float] | None = None,
    ) -> None:
        waiting = self.open_steps.get(agent, [])
        segment = Segment(
            episode=self.episode,
            agent=agent,
            opponent=self.lineup.opponent,
            steps=steps,
            end=end,
            final_turn=final_turn,
            final_state=final_state,
            total=self.returns[agent] - sum(step.reward for step in waiting),
            length=self.actions_taken[agent] - len(waiting),
            info=info or {},
        )
        self._segments.append(segment)

    def _last_global_state(self) -> Leaves:
        """The state in which an agent is truncated, or else the one before."""
        try:
            return self._global_state()
        except (EnvError, InputError):
            if not self.game.is_over:
                raise
            return self._state_at[1]  # Many a `state()` cannot do without agents.

    def _global_state(self) -> Leaves:
        """What central critics see now. It is read once for all agents."""
        time, state = self._state_at
        if time != self.game.time:
            state = self._read_state(self.game)
            self._state_at = (self.game.time, state)
        return state
