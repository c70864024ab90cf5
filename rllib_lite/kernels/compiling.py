"""How this package's functions are compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

from rllib_lite.kernels.layout import TILE

F = TypeVar("F", bound=Callable[..., Any])
Floats, Doubles, Ints = numba.float32[::1], numba.float64[::1], numba.int64[::1]
Table = numba.float32[:, ::1]
NO: Any = np.False_
WHOLE_TILE: Any = np.int64(TILE)
"""Both are NumPy's, since Numba compiles a function again for each constant of Python's."""
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def inner(function: F) -> F:
    """For a function that only compiled code calls."""
    return cast(F, numba.njit(**_INNER_OPTIONS)(function))


def entry(*arguments: Any) -> Callable[[F], F]:
    """For a function that Python calls, with arguments of just these types."""

    def compiled(function: F) -> F:
        # Numba would keep a cached function whose own file is the same, whatever it calls.
        function.__qualname__ += f"_{hashlib.sha256(_SOURCES).hexdigest()[:12]}"
        try:
            return cast(F, numba.njit(arguments, cache=True, **_OPTIONS)(function))
        except (RuntimeError, OSError):  # Neither this folder nor the user's cache can be written.
            return cast(F, numba.njit(arguments, **_OPTIONS)(function))

    return compiled
