"""A task that a Cancel or a Pause ends as Cancelled. Prefect's own would log it as a crash."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.exceptions import Pause, TerminationSignal
from prefect.states import Cancelled

from rllib_lite.hosting.supervision import STOPS, Cancellation

P = ParamSpec("P")
R = TypeVar("R")


class StoppableTask(Task[P, R]):
    """A task that turns a Cancel into the state Cancelled, and then raises it in the flow."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stops: list[BaseException] = []

        @functools.wraps(self.fn)
        def catching_cancel(*args: Any, **kwargs: Any) -> Any:
            try:
                return self.fn(*args, **kwargs)
            except (Cancellation, Pause, TerminationSignal) as stop:
                stops.append(stop)
                return Cancelled(message="Its flow run was stopped.")

        task = copy.copy(self)  # Other threads may be calling this task too.
        task.fn = catching_cancel
        try:
            return super(StoppableTask, task).__call__(*args, **kwargs)
        except Exception as error:
            # Prefect raises an error of its own if it is stopped while it creates the task run.
            if isinstance(error.__context__, STOPS):
                raise error.__context__ from None
            raise
        finally:
            if stops:
                raise stops[0] from None


def stoppable_task(**options: Any) -> Callable[[Callable[P, R]], Task[P, R]]:
    """A decorator like Prefect's `@task`, with the same options, that makes a `StoppableTask`."""
    return lambda function: StoppableTask(function, **options)
