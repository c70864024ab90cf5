"""Settings for a process that is wholly ours. A program that calls us keeps its own."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from unittest import mock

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


def prepare_process() -> None:
    """Of a worker, before it loads its role."""
    # glibc would hand each large tensor back to the system, and fault the next one's pages in.
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    with loading():
        import torch

        # TensorDict marks a few functions for torch.compile, which would load the whole compiler:
        # two seconds and 100 MB.
        unmarked = dict.fromkeys(("allow_in_graph", "assume_constant_result"), lambda f: f)
        with mock.patch.multiple(torch.compiler, **unmarked):  # type: ignore[call-overload]
            import tensordict  # noqa: F401


def give_memory_back() -> None:
    """What `prepare_process` made a worker keep, for the other role to have in its turn."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
