"""EnvPool's C++ environments as environment slots, for `env.backend=envpool`.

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
    """`count` environment slots in one EnvPool pool, which is made at the first reset."""

    def __init__(self, factory: EnvFactory, count: int) -> None:
        require_extra("envpool", "envpool")
        self._factory = factory
        self._count = count
        self._pool: Any = None
        observation_space, action_space = factory.spaces()
        self.obs = [leaf.empty(count) for leaf in SpaceTree(observation_space).leaves]
        trial = self._make_pool(count=1, seed=0)
        pool_shapes = (trial.observation_space.shape, trial.action_space.shape)
        gymnasium_shapes = (observation_space.shape, action_space.shape)
        if pool_shapes != gymnasium_shapes or observation_space.shape is None:
            raise InputError(
                f"EnvPool's {factory.config.id} has other spaces than Gymnasium's, on which the "
                "policy is evaluated; set env.backend=gymnasium"
            )
        self._action_dtype = trial.spec.action_array_spec["action"].dtype

    def _make_pool(self, count: int, seed: int) -> Any:
        import envpool

        config = self._factory.config
        pool_ids = envpool.list_all_envs()
        if config.id not in pool_ids:
            raise InputError(
                f"EnvPool has no {config.id}.{did_you_mean(config.id, pool_ids)} "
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
        """Begin an episode in `slot`. Only the first call's `seed` is used, for the whole pool."""
        if self._pool is None:
            self._pool = self._make_pool(self._count, seed)
        obs, _ = self._pool.reset(np.array([slot], np.int32))
        self.obs[0][slot] = obs[0]

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        """Step every slot, whether it is `live` or not."""
        obs, rewards, terminated, truncated, _ = self._pool.step(actions.astype(self._action_dtype))
        self.obs[0][:] = obs
        return rewards, terminated, truncated

    def info(self, slot: int) -> dict[str, Any]:
        """An empty dict, since the pool's `info` is not kept."""
        return {}

    def close(self) -> None:
        """Let go of the pool."""
        self._pool = None
