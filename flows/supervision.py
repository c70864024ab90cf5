"""Keeping a run's status and its Prefect flow run in step."""

import contextlib
import logging
from collections.abc import Iterator

from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from rllib_lite.runtime.run import Run


@contextlib.contextmanager
def supervised(run: Run) -> Iterator[None]:
    """Record how the run ends, and show its warnings in Prefect's logs."""
    logger, handler = logging.getLogger("rllib_lite"), APILogHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with run.attempt(flow_run.id):
            yield
    finally:
        logger.removeHandler(handler)
