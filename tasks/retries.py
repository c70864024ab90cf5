"""The options that all of our Prefect tasks share: when one is retried, and how a cache hit shows.

The `faults` settings give the number of retries. An error that is not `retryable` gets none.
"""

import logging
from typing import Any, TypeVar

from prefect import State, Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import TaskRun
from prefect.transactions import TransactionState, get_transaction

from rllib_lite.config.sections.operation import FaultsConfig
from rllib_lite.errors import in_brief
from rllib_lite.storage.records import Result

_log = logging.getLogger(__name__)
_LONGEST_WAIT_SECONDS = 60
R = TypeVar("R", bound=Result)

PLAIN: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
"""The options of a task without retries. Prefect's own cache is off: `reported` says why."""


def retried(faults: FaultsConfig) -> dict[str, Any]:
    """The options of a task that is retried, with a wait that doubles each time."""
    waits = [
        min(faults.backoff_seconds * 2**retry, _LONGEST_WAIT_SECONDS)
        for retry in range(faults.retries)
    ]
    return PLAIN | {
        "retries": faults.retries,
        "retry_delay_seconds": waits,
        "retry_condition_fn": _should_retry,
    }


def _should_retry(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Whether the task's error is worth another try. If so, the user is warned of it."""
    error = state.data
    if not getattr(error, "retryable", True):
        return False
    _log.warning(
        "%s failed, and is tried again (%d of %d): %s",
        task_run.name,
        task_run.run_count,
        task.retries,
        in_brief(error),
    )
    return True


def reported(result: R) -> R:
    """End the task as Cached if the stage's key was a hit. The key is logged at the level DEBUG.

    The cache is the run's journal, not Prefect's result storage: that would call a deleted file
    a hit, and would not move with the run directory.
    """
    if result.key:
        get_run_logger().debug("Cache key %s: %s", result.key, "hit" if result.cached else "miss")
    transaction = get_transaction()
    if result.cached and transaction:
        transaction.state = TransactionState.COMMITTED
    return result
