"""Waiting for the results of Ray calls, in a way that can be interrupted and has a deadline.

`ray.get` and `ray.wait` block in C, where neither a signal nor Prefect's cancellation reaches
them. Futures wait in Python, so all waiting for results goes through here. A frozen worker shows
only as a missed deadline.
"""

import concurrent.futures
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.errors import ClusterError

_POLL_SECONDS = 0.2

References = Mapping[str, Any]
"""Ray's references to results, each under the name by which an error calls its worker."""


class DeadlineError(ClusterError, TimeoutError):
    """A worker gave no answer in time."""


class Awaited(NamedTuple):
    """Whose result a future stands for, and when it is due, on the monotonic clock."""

    name: str
    deadline: float


def wait_for(
    refs: References, timeout: float | None = None, stop_flag: StopFlag | None = None
) -> list[Any]:
    """The results of `refs`, in order. The first failure is raised at once.

    Args:
        refs: The references to wait for.
        timeout: The seconds after which `DeadlineError` is raised. None waits for ever.
        stop_flag: Interrupts the wait when another thread sets it.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    pending = {ref.future(): Awaited(name, deadline) for name, ref in refs.items()}
    futures = list(pending)
    while pending:
        del pending[next_done(pending, stop_flag)]
    return [future.result() for future in futures]


def next_done(pending: Mapping[Future[Any], Awaited], stop_flag: StopFlag | None) -> Future[Any]:
    """Wait until one of `pending` succeeds, and return it. Raises if one fails or is late."""
    while True:
        if stop_flag:
            stop_flag.check()
        # Even if answers come at once: workers outlive a lost GCS, until Ray ends this process.
        EMBEDDED.check()
        done, _ = concurrent.futures.wait(pending, _POLL_SECONDS, "FIRST_COMPLETED")
        if done:
            future = done.pop()
            _raise_if_failed(future, pending[future].name)
            return future
        late = [name for name, deadline in pending.values() if time.monotonic() > deadline]
        if late:
            raise DeadlineError(f"{' and '.join(late)} gave no answer before the deadline")


def _raise_if_failed(future: Future[Any], worker_name: str) -> None:
    """Raise the worker's own error, or a `ClusterError` if the worker is gone."""
    from ray.exceptions import RayError, RayTaskError

    error = future.exception()
    if isinstance(error, RayTaskError):
        error.add_note(f"Raised in {worker_name}.")
    elif isinstance(error, RayError | ConnectionError):
        lines = str(error).strip().splitlines()
        cause = lines[0] if lines else repr(error)
        raise ClusterError(f"{worker_name} was lost: {cause}") from error
    future.result()
