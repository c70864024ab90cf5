"""EnvPool's C++ environments as slots.

A pool takes one seed when it is made and none after, so its episodes cannot be played again.
"""

import warnings
from typing import Any

import numpy as np

from rllib_lite.arguments.placeholders import resolved
from rllib_lite.base.import_strings import require_extra
from rllib_lite.base.spaces import SpaceTree
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.slots import StepResults
from rllib_lite.errors import InputError, did_you_mean
from rllib_lite.problems.table import Problem


class PoolSlots:
    def __init__(self, factory: EnvFactory, count: int) -> None:
        require_extra("envpool", "envpool")
        self._factory, self._count = factory, count
        observations, actions = factory.spaces()
        self._tree, self._pool = SpaceTree(observations), None
        self.obs = [leaf.empty(count) for leaf in self._tree.leaves]
        trial = self._make(1, 0)
        shapes = [space.shape for space in (trial.observation_space, trial.action_space)]
        if shapes != [observations.shape, actions.shape] or observations.shape is None:
            raise InputError(
                f"EnvPool's {factory.config.id} has other spaces than Gymnasium's, on which the "
                "policy is evaluated; set env.backend=gymnasium"
            )
        self._action_type = trial.spec.action_array_spec["action"].dtype

    def _make(self, count: int, seed: int) -> Any:
        import envpool

        config = self._factory.config
        if config.id not in (known := envpool.list_all_envs()):
            raise InputError(
                f"EnvPool has no {config.id}.{did_you_mean(config.id, known)} "
                "Set env.backend=gymnasium"
            )
        limit = {"max_episode_steps": config.max_episode_steps} if config.max_episode_steps else {}
        try:
            with warnings.catch_warnings(action="ignore"):
                options = {"num_envs": count, "num_threads": 1, "seed": seed}
                return envpool.make_gymnasium(
                    config.id, **options, **limit, **resolved(config.kwargs)
                )
        except TypeError as error:
            raise InputError(f"EnvPool's {config.id} refuses env.kwargs: {error}") from None

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        if self._pool is None:
            self._pool = self._make(self._count, seed)
        assert self._pool is not None
        self.obs[0][slot] = self._pool.reset(np.array([slot], np.int32))[0][0]

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        assert self._pool is not None
        self.obs[0][:], *outcome, _ = self._pool.step(actions.astype(self._action_type))
        return outcome[0], outcome[1], outcome[2]

    def info(self, slot: int) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self._pool = None
