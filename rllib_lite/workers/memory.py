"""Memory settings for a process that is wholly ours. A program that calls us keeps its own."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Importing makes millions of objects and next to no garbage, so collect none of them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Stop glibc handing each large tensor back, only to fault the next one's pages in."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def give_memory_back() -> None:
    """Return what `keep_freed_memory` kept, for the other role to have in its turn."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
