"""The decorators that compile and cache the kernels, and the Numba types of their arguments.

Compiled code checks no bounds, releases the GIL, and divides by zero as NumPy does.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

from rllib_lite.kernels.layout import TILE

F = TypeVar("F", bound=Callable[..., Any])

# All arrays are C-contiguous.
Floats = numba.float32[::1]
Doubles = numba.float64[::1]
Ints = numba.int64[::1]
FloatMatrix = numba.float32[:, ::1]
DoubleMatrix = numba.float64[:, ::1]
Masks = numba.boolean[:, ::1]
Layers = numba.int64[:, ::1]
"""One network of `WeightLayout.layers`."""
LayersOfNetworks = numba.int64[:, :, ::1]
"""All of `WeightLayout.layers`."""

# Constants to pass as arguments. They are NumPy scalars because Numba would compile the called
# function again for each Python constant.
FALSE: Any = np.False_
TRUE: Any = np.True_
WHOLE_TILE: Any = np.int64(TILE)

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def inner(function: F) -> F:
    """Compile a function that only other compiled code calls."""
    return cast(F, numba.njit(**_INNER_OPTIONS)(function))


def entry(*argument_types: Any) -> Callable[[F], F]:
    """Compile and cache a function that Python calls, for exactly these types of argument."""

    def compile_now(function: F) -> F:
        # Numba keeps a cached function while its own file is unchanged, even if a function that it
        # calls has changed. A digest of the whole package in the name prevents that.
        function.__qualname__ += f"_{hashlib.sha256(_SOURCES).hexdigest()[:12]}"
        try:
            return cast(F, numba.njit(argument_types, cache=True, **_OPTIONS)(function))
        except (RuntimeError, OSError):  # Neither this folder nor the user's cache can be written.
            return cast(F, numba.njit(argument_types, **_OPTIONS)(function))

    return compile_now
