"""Keeping the log of our flow runs about the run.

Prefect logs the end of every task, and a traceback of its own frames for each error. Our flows say
how they came out, and what went wrong, in lines of their own. So for our flow runs, and for no
other, those lines are dropped. PREFECT_LOGGING_LEVEL=DEBUG keeps them.
"""

import logging

from prefect.exceptions import CancelledRun, FailedRun
from prefect.runtime import flow_run

from rllib_lite.errors import Error

_LOGGERS = ("prefect.flow_runs", "prefect.task_runs")
_END_OF_A_RUN = "Finished in state"
_ALREADY_EXPLAINED = (Error, FailedRun, CancelledRun)
"""Prefect raises the last two itself, after a flow has returned the state Failed or Cancelled."""


class _AboutTheRun(logging.Filter):
    """Drops Prefect's bookkeeping from the logs of the flow runs in `flow_run_ids`."""

    def __init__(self) -> None:
        super().__init__()
        self.flow_run_ids: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        """Whether `record` is logged."""
        if getattr(record, "flow_run_id", None) not in self.flow_run_ids:
            return True
        if logging.getLogger(record.name).isEnabledFor(logging.DEBUG):
            return True
        if record.exc_info and isinstance(record.exc_info[1], _ALREADY_EXPLAINED):
            return False
        return not str(record.msg).startswith(_END_OF_A_RUN)


_FILTER = _AboutTheRun()


def keep_log_about_the_run() -> None:
    """Filter the current flow run's log from now on. Prefect still logs after a flow returns."""
    _FILTER.flow_run_ids.add(flow_run.id)
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_FILTER)
