"""The observation by which an environment written for qlib says that it has no more data.

qlib is a library for quantitative trading. `finite.py` looks for it only with `nan_sentinel=True`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.base.spaces import LEAF_SPACES


def generate_nan_observation(space: Space[Any]) -> Any:
    """The sentinel observation of `space`: NaN for floats, and the dtype's maximum for integers.

    Other leaves, such as text, are None.
    """
    if isinstance(space, spaces.Dict):
        return {key: generate_nan_observation(child) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(generate_nan_observation(child) for child in space.spaces)
    if not isinstance(space, LEAF_SPACES):
        return None
    dtype = np.dtype(space.dtype)
    if dtype.kind not in "fiu":
        return None
    sentinel = np.nan if dtype.kind == "f" else np.iinfo(dtype).max
    value = np.full(space.shape or (), sentinel, dtype)
    return value[()] if isinstance(space, spaces.Discrete) else value


def check_nan_observation(obs: Any) -> bool:
    """Whether every leaf of `obs` is a sentinel. A string never is."""
    if obs is None:
        return True
    if isinstance(obs, Mapping | list | tuple):
        children = obs.values() if isinstance(obs, Mapping) else obs
        return bool(children) and all(map(check_nan_observation, children))
    values = np.asarray(obs)
    if not values.size or values.dtype.kind not in "fiu":
        return False
    if values.dtype.kind == "f":
        return bool(np.isnan(values).all())
    return bool((values == np.iinfo(values.dtype).max).all())
