"""Settings of the garbage collector and of glibc's allocator that make a worker faster.

They affect the whole process, so they are only for processes that are wholly ours: a worker or
the command. A program that calls the library keeps its own.
"""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_LIBC = ctypes.CDLL(None)
# The numbers of three `mallopt` parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_LARGE_BLOCK_BYTES = 2**17


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Pause the garbage collector, and exempt all objects made so far from later collections.

    Importing makes millions of objects and next to no garbage.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Stop glibc handing each large tensor back, only to fault the next one's pages in."""
    if hasattr(_LIBC, "malloc_trim"):  # Only glibc has it.
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def return_large_blocks() -> None:
    """Undo `keep_freed_memory`, for a worker that needs to be small more than to be fast.

    Between the buffers that a sharded learner keeps fetching, the gaps would take as much again.
    """
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_MMAP_MAX, 2**16)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _LARGE_BLOCK_BYTES)


def give_memory_back() -> None:
    """Return what `keep_freed_memory` kept, for the other role to have in its turn."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
