"""Environments side by side, each in a lane that is reset on its own with a seed of its own.

Nothing here resets by itself, so no transition is ever invented across the end of an episode.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from rllib_lite.envs.factory import EnvFactory, env_error
from rllib_lite.errors import InputError
from rllib_lite.problems.table import Problem
from rllib_lite.spaces import SpaceTree

StepResults = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Reward, terminated and truncated, each [lanes]."""


def episode_name(seed: int, problem: Problem | None) -> str:
    """What it takes to play an episode again, for messages."""
    return f"seed {seed}" + (f" and problem {problem.id}" if problem else "")


class Lanes(Protocol):
    obs: list[np.ndarray]
    """The current observations: for each leaf, [lanes, ...]."""

    def reset(self, lane: int, seed: int, problem: Problem | None = None) -> None: ...

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        """Step the lanes where `live` is set. What the others hold or return means nothing."""

    def info(self, lane: int) -> dict[str, Any]:
        """What the lane's last step returned as `info`."""

    def close(self) -> None: ...


class SeparateLanes:
    """One ordinary environment in each lane."""

    def __init__(self, factory: EnvFactory, count: int) -> None:
        self._envs = [factory.make() for _ in range(count)]
        self._tree = SpaceTree(self._envs[0].observation_space)
        self.action_space = self._envs[0].action_space
        self._names = [""] * count
        self._infos: list[dict[str, Any]] = [{}] * count
        self._stepped = False
        self.obs = [leaf.empty(count) for leaf in self._tree.leaves]

    def reset(self, lane: int, seed: int, problem: Problem | None = None) -> None:
        self._names[lane] = name = episode_name(seed, problem)
        options = {"options": {"problem": problem.row}} if problem else {}
        try:
            result = self._envs[lane].reset(seed=seed, **options)
        except InputError as error:
            raise InputError(f"the episode with {name} cannot be played: {error}") from None
        except Exception as error:
            raise env_error(f"resetting the episode with {name}", error) from error
        self._check("reset", result, ("obs", "info"))
        for leaf, array in zip(self._tree.leaves, self.obs, strict=True):
            array[lane] = leaf.pick(result[0])

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        count = len(self._envs)
        rewards = np.zeros(count)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        targets = list(zip(self._tree.leaves, self.obs, strict=True))
        # Plain ints for Discrete, which an environment may well use as keys or indices.
        given = actions.tolist() if actions.ndim == 1 and actions.dtype.kind in "iu" else actions
        for lane in np.flatnonzero(live).tolist():
            try:
                result = self._envs[lane].step(given[lane])
            except Exception as error:
                doing = f"stepping the episode with {self._names[lane]}"
                raise env_error(doing, error) from error
            if not self._stepped:
                self._check_step(result)
            try:
                obs, rewards[lane], terminated[lane], truncated[lane], self._infos[lane] = result
                for leaf, array in targets:
                    array[lane] = leaf.pick(obs)
            except (TypeError, ValueError, LookupError):
                self._check_step(result)
                raise
        return rewards, terminated, truncated

    def info(self, lane: int) -> dict[str, Any]:
        return self._infos[lane]

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _check_step(self, result: Any) -> None:
        self._check("step", result, ("obs", "reward", "terminated", "truncated", "info"))
        for name, value in zip(("reward", "terminated", "truncated"), result[1:4], strict=True):
            if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
                raise InputError(f"the environment's step gave the {name} {value!r}; give a scalar")
        self._stepped = True

    def _check(self, method: str, result: Any, names: Sequence[str]) -> None:
        """Explain a result that breaks Gymnasium's contract. NumPy might broadcast it silently."""
        if not (isinstance(result, tuple) and len(result) == len(names)) or not isinstance(
            result[-1], dict
        ):
            raise InputError(
                f"the environment's {method} returned {result!r:.200}; "
                f"return ({', '.join(names)}), where info is a dict"
            )
        for leaf in self._tree.leaves:
            try:
                value = np.asarray(leaf.pick(result[0]))
                found = f"of shape {value.shape} and dtype {value.dtype}"
                if value.shape == leaf.space.shape and value.dtype.kind in "biuf":
                    if _keeps_its_meaning(value, leaf.space):
                        continue
                    found = f"{np.array2string(value, threshold=8)}, of dtype {value.dtype}"
            except (TypeError, ValueError, LookupError):
                found = "missing"
            raise InputError(
                f"in what the environment's {method} returned, {'.'.join(leaf.key('obs'))} is "
                f"{found}, but observation_space says {leaf.space}"
            )


def _keeps_its_meaning(value: np.ndarray, space: Any) -> bool:
    """Whether `value` survives the cast to the space's dtype and, if a choice, is one of them."""
    if space.dtype.kind == "f":
        return True
    with np.errstate(invalid="ignore"):
        stored = value.astype(space.dtype)
    return np.array_equal(stored, value) and (isinstance(space, spaces.Box) or stored in space)
