"""A `Game` over PettingZoo's AEC API, in which one agent acts at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.envs.contract import ContractViolation, number
from rllib_lite.multi_agent.games.base import (
    DONE_AGENTS_FIRST,
    Departure,
    Game,
    Leaves,
    Outcome,
    done_agents,
)


class TurnBasedGame(Game):
    """Each step is one move, after which every agent gets what `env.rewards` holds for it."""

    def __init__(self, env: Any, time_limit: int | None, cut_off: int | None) -> None:
        super().__init__(env, time_limit, cut_off)
        # Such an environment only gathers the actions one by one, and applies them together.
        self.is_turn_based = not getattr(env, "metadata", {}).get("is_parallelizable", False)

    def _reset(self, seed: int) -> Outcome:
        self.env.reset(seed=seed)
        self._present: list[Any] = []
        """The ids of the agents that were in the episode before the last move."""
        self._returns: defaultdict[str, float] = defaultdict(float)
        self._returns_at_last_turn: defaultdict[str, float] = defaultdict(float)
        return self._find_next_turn()

    def _step(self, actions: Sequence[Any]) -> Outcome:
        (action,) = actions
        self.env.step(action)
        return self._find_next_turn()

    def _find_next_turn(self) -> Outcome:
        """Read the last move's rewards, and remove the agents that are done."""
        env = self.env
        outcome = Outcome(self._rewards(env.rewards), [])
        self.turns = []
        outcome.departures.extend(self._removed_by_the_move())
        while True:
            agent_ids = list(env.agents)
            done = done_agents(env)
            if len(done) == len(agent_ids):
                outcome.departures.extend(self._departure(agent_id) for agent_id in done)
                self.is_over = True
                return outcome
            selected = env.agent_selection
            if selected not in agent_ids:
                raise ContractViolation(
                    f"gave the turn to {selected}, which is not in self.agents. If it has left, "
                    f"{DONE_AGENTS_FIRST}"
                )
            if selected not in done:
                info = self._info(selected, env.infos)
                self.turns = [self._turn(self._name(selected), env.observe(selected), info)]
                self._present = agent_ids
                if self.is_on_trial:
                    self._compare_with_last(outcome.rewards)
                return outcome
            outcome.departures.append(self._departure(selected))
            env.step(None)
            if selected in env.agents:
                raise ContractViolation(
                    f"kept {selected} in self.agents, though it is done; begin step with "
                    "self._was_dead_step(action) for such an agent"
                )

    def _removed_by_the_move(self) -> list[Departure]:
        """The departures of agents that the environment has dropped without a last turn."""
        remaining = set(self.env.agents)
        departures = []
        for agent_id in self._present:
            if agent_id not in remaining:
                is_terminated = not self.env.truncations.get(agent_id)
                info = self._info(agent_id, self.env.infos)
                departures.append(Departure(self._name(agent_id), is_terminated, None, info))
        return departures

    def _compare_with_last(self, rewards: Mapping[str, float]) -> None:
        """Refuse an environment whose `last()` contradicts `rewards`, as stale ones would."""
        for agent, reward in rewards.items():
            self._returns[agent] += reward
        agent = self.turns[0].agent
        total = self._returns[agent]
        since_last_turn = total - self._returns_at_last_turn[agent]
        self._returns_at_last_turn[agent] = total
        reported = number("last() the reward", self.env.last(observe=False)[1])
        # Many an environment never resets the sum behind `last()`, which does no harm here.
        if not any(_are_close(reported, expected) for expected in (since_last_turn, total)):
            raise ContractViolation(
                f"gave {agent} {since_last_turn:g} in self.rewards since its last turn, but last() "
                f"says {reported:g}; in each step, clear self.rewards first, and end with "
                "self._accumulate_rewards()"
            )

    def _departure(self, agent_id: Any) -> Departure:
        agent = self._name(agent_id)
        obs = self.env.observe(agent_id)
        last_obs = None if obs is None else self._observation(agent, obs)
        is_terminated = bool(self.env.terminations.get(agent_id))
        return Departure(agent, is_terminated, last_obs, self._info(agent_id, self.env.infos))

    def _truncate_all(self) -> list[Departure]:
        return [self._departure(agent_id) for agent_id in self.env.agents]

    def _present_observations(self) -> dict[str, Leaves]:
        observations = {}
        for agent_id in self.env.agents:
            agent = self._name(agent_id)
            obs = self.env.observe(agent_id)
            if obs is not None:
                observations[agent] = self._observation(agent, obs)
        return observations


def _are_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-3, abs_tol=1e-3)  # The sums may be of float32.
