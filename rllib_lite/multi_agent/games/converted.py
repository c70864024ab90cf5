"""The fast path for a parallel game that is an AEC environment inside PettingZoo's adapter.

Most of PettingZoo's own parallel games are. The adapter computes each observation twice, and
the wrappers inside it repeat our checks, which together take much of a step.
tests/multi_agent/test_converted.py holds this path equal to the adapter.
"""

from collections import defaultdict
from typing import Any

from rllib_lite.envs.contract import ContractViolation
from rllib_lite.multi_agent.games.base import DONE_AGENTS_FIRST, done_agents
from rllib_lite.multi_agent.games.parallel import ParallelGame


def is_converted(env: object) -> bool:
    """Whether `env` is what `aec_to_parallel` returns, with no further wrapper round it."""
    from pettingzoo.utils.conversions import aec_to_parallel_wrapper

    return type(env) is aec_to_parallel_wrapper


class ConvertedGame(ParallelGame):
    """Steps the AEC environment itself, and leaves all else to the adapter."""

    def __init__(self, env: Any, time_limit: int | None, cut_off: int | None) -> None:
        super().__init__(env, time_limit, cut_off)
        self._unchecked_env = _without_checks(env.aec_env)

    def _step_env(self, actions: dict[Any, Any]) -> object:
        aec_env = self.env.aec_env if self.is_on_trial else self._unchecked_env
        rewards = _play_cycle(aec_env, actions)
        observations = {agent_id: aec_env.observe(agent_id) for agent_id in aec_env.agents}
        # These are copies, since an agent's entries go when it is removed.
        terminations = dict(aec_env.terminations)
        truncations = dict(aec_env.truncations)
        infos = dict(aec_env.infos)
        _remove_done_agents(aec_env)
        self.env.agents = aec_env.agents
        return observations, rewards, terminations, truncations, infos


def _without_checks(aec_env: Any) -> Any:
    """`aec_env` less those of its outer wrappers that check the caller and change nothing.

    They see to it that `reset` comes first and that each action is in its space. We do both.
    """
    from pettingzoo.utils.wrappers import AssertOutOfBoundsWrapper, OrderEnforcingWrapper

    while type(aec_env) in (OrderEnforcingWrapper, AssertOutOfBoundsWrapper):
        aec_env = aec_env.env
    return aec_env


def _play_cycle(aec_env: Any, actions: dict[Any, Any]) -> dict[Any, float]:
    """Give each agent's action in turn, and return the sum of each one's rewards."""
    rewards: defaultdict[Any, float] = defaultdict(float)
    for agent_id, action in actions.items():
        if aec_env.agent_selection != agent_id:
            raise _out_of_turn(aec_env, agent_id)
        aec_env.step(action)
        move_rewards = aec_env.rewards
        for receiver in aec_env.agents:
            rewards[receiver] += move_rewards[receiver]
    return rewards


def _out_of_turn(aec_env: Any, due: Any) -> ContractViolation:
    selected = aec_env.agent_selection
    if selected not in aec_env.agents or selected in done_agents(aec_env):
        return ContractViolation(
            f"gave the turn to {selected}, which is done, where {due} was due; let agents leave "
            f"only when all have moved, and {DONE_AGENTS_FIRST}"
        )
    return ContractViolation(
        f"gave the turn to {selected} where {due} was due, so its agents do not act at once; give "
        "the AEC environment without aec_to_parallel"
    )


def _remove_done_agents(aec_env: Any) -> None:
    while aec_env.agents and aec_env.agent_selection in done_agents(aec_env):
        aec_env.step(None)
