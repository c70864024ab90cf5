"""Dense networks in code that Numba compiles. It knows arrays, and nothing of torch.

Every sum has a fixed order, so no result depends on the CPU's vector width, on the number of
threads, or on the rows that are computed beside it.
"""

import functools
import importlib


@functools.cache
def why_unavailable(module: str) -> str | None:
    """Import `module` of this package, which compiles it or loads it from Numba's cache."""
    try:
        importlib.import_module(f"{__name__}.{module}")
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None
