"""The fast path on a CPU: dense networks, their losses and Adam, in code that Numba compiles.

The package works on NumPy arrays and knows nothing of torch. Start with `layout.py`, which says
where the numbers lie. Python calls `acting`, `descent` (PPO), `sac`, `dqn` and `passes`.

Every sum has a fixed order, so no result depends on the CPU's vector width, on the number of
threads, or on the rows that are computed beside it.
"""

import functools
import importlib


@functools.cache
def why_unavailable(module: str) -> str | None:
    """Import `module` of this package, which compiles it or loads it from Numba's cache.

    Returns the error in one line if that fails, and None if the module can be used.
    """
    try:
        importlib.import_module(f"{__name__}.{module}")
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    return None
