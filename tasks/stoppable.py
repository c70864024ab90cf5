"""A task that a Cancel ends as Cancelled. Prefect's own would log it as a crash."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.exceptions import TerminationSignal

from rllib_lite.hosting.supervision import Cancellation, cancelled

P = ParamSpec("P")
R = TypeVar("R")


class StoppableTask(Task[P, R]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stops: list[BaseException] = []

        @functools.wraps(self.fn)
        def heeding(*args: Any, **kwargs: Any) -> Any:
            try:
                return self.fn(*args, **kwargs)
            except (Cancellation, TerminationSignal) as stop:
                stops.append(stop)
                return cancelled("Its flow run was stopped.")

        task = copy.copy(self)
        task.fn = heeding
        try:
            return super(StoppableTask, task).__call__(*args, **kwargs)
        finally:
            if stops:
                raise stops[0] from None


def stoppable_task(**options: Any) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Like `@task`."""
    return lambda function: StoppableTask(function, **options)
