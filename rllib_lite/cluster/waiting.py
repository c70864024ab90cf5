"""The one place that waits for Ray.

`ray.get` and `ray.wait` block in C, where neither a signal nor Prefect's cancellation reaches
them. Futures wait in Python. A frozen worker shows only as a missed deadline.
"""

import concurrent.futures
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.errors import ClusterError

_POLL_SECONDS = 0.2

References = Mapping[str, Any]
"""Ray's references to results, by who is waited for."""


class DeadlineError(ClusterError, TimeoutError):
    """A worker gave no answer in time."""


def wait_for(
    refs: References, timeout: float | None = None, stop_flag: StopFlag | None = None
) -> list[Any]:
    """The results of `refs` in order. Their keys say who is waited for, in errors."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    pending = {ref.future(): (name, deadline) for name, ref in refs.items()}
    futures = list(pending)
    while pending:
        del pending[next_done(pending, stop_flag)]
    return [future.result() for future in futures]


def next_done(
    pending: Mapping[Future[Any], tuple[str, float]], stop_flag: StopFlag | None
) -> Future[Any]:
    """The first future to succeed, of those with a name and a deadline on the monotonic clock."""
    from ray.exceptions import RayError, RayTaskError

    while True:
        if stop_flag:
            stop_flag.check()
        # Even if answers come at once: workers outlive a lost GCS, until Ray ends this process.
        EMBEDDED.check()
        done, _ = concurrent.futures.wait(pending, _POLL_SECONDS, "FIRST_COMPLETED")
        for future in done:
            error = future.exception()
            if isinstance(error, RayTaskError):
                error.add_note(f"Raised in {pending[future][0]}.")
            elif isinstance(error, RayError | ConnectionError):
                cause = (str(error).strip().splitlines() or [repr(error)])[0]
                raise ClusterError(f"{pending[future][0]} was lost: {cause}") from error
            future.result()
            return future
        if late := [name for name, deadline in pending.values() if time.monotonic() > deadline]:
            raise DeadlineError(f"{' and '.join(late)} gave no answer before the deadline")
