"""A `Game` over PettingZoo's parallel API, in which all agents act at once."""

from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.envs.contract import ContractViolation, Info
from rllib_lite.multi_agent.games.base import Departure, Game, Leaves, Outcome

_RESULTS = {
    "reset": ("observations", "infos"),
    "step": ("observations", "rewards", "terminations", "truncations", "infos"),
}


class ParallelGame(Game):
    """An agent acts in each step for which it is in `env.agents` and has got an observation."""

    def _reset(self, seed: int) -> Outcome:
        observations, infos = _unpacked("reset", self.env.reset(seed=seed))
        self._playing: dict[str, Info] = {}
        """The agents that are in the episode, each with its latest `info`."""
        self._seen: dict[str, Leaves] = {}
        """The latest observations of those agents, and of any that the last step has removed."""
        self._set_turns(observations, infos, done=set())
        return Outcome({}, [])

    def _step(self, actions: Sequence[Any]) -> Outcome:
        agent_ids = [self._ids[turn.agent] for turn in self.turns]
        result = self._step_env(dict(zip(agent_ids, actions, strict=True)))
        observations, rewards, terminations, truncations, infos = _unpacked("step", result)
        self._seen = {agent: self._seen[agent] for agent in self._playing}

        done = {agent_id for flags in (terminations, truncations) for agent_id in _set_in(flags)}
        listed = set(self.env.agents)
        departures = []
        for agent in list(self._playing):
            agent_id = self._ids[agent]
            if agent_id in listed and agent_id not in done:
                continue
            del self._playing[agent]
            last_obs = None
            if observations.get(agent_id) is not None:
                last_obs = self._observation(agent, observations[agent_id])
                self._seen[agent] = last_obs
            # An agent that is removed without a flag has no future either.
            is_terminated = bool(terminations.get(agent_id)) or not truncations.get(agent_id)
            info = self._info(agent_id, infos)
            departures.append(Departure(agent, is_terminated, last_obs, info))

        self._set_turns(observations, infos, done)
        self.is_over = not self._playing
        if not (self.is_over or done <= self._names.keys()):
            stranger = next(iter(done - self._names.keys()))
            raise ContractViolation(
                f"ended {stranger!r:.80}, which is not in possible_agents; to end the episode, set "
                "the flag of each agent"
            )
        return Outcome(self._rewards(rewards), departures)

    def _step_env(self, actions: dict[Any, Any]) -> object:
        """What the environment's `step` returns for `actions`, which are by the agents' ids."""
        return self.env.step(actions)

    def _set_turns(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], done: set[Any]
    ) -> None:
        self.turns = []
        for agent_id in self.env.agents:
            if agent_id in observations and agent_id not in done:
                info = self._info(agent_id, infos)
                turn = self._turn(self._name(agent_id), observations[agent_id], info)
                self.turns.append(turn)
                self._playing[turn.agent] = info
                self._seen[turn.agent] = turn.obs

    def _truncate_all(self) -> list[Departure]:
        return [
            Departure(agent, False, self._seen[agent], info)
            for agent, info in self._playing.items()
        ]

    def _present_observations(self) -> dict[str, Leaves]:
        return self._seen


def _unpacked(method: str, result: object) -> tuple[Any, ...]:
    names = _RESULTS[method]
    parts = result if isinstance(result, tuple) else ()
    if len(parts) != len(names) or not all(isinstance(part, Mapping) for part in parts):
        raise ContractViolation(
            f"returned {result!r:.200}; return ({', '.join(names)}), each a dict by agent"
        )
    return parts


def _set_in(flags: Mapping[Any, Any]) -> list[Any]:
    return [agent_id for agent_id, is_set in flags.items() if is_set]
