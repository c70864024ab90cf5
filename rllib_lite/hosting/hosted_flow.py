"""A Prefect flow that, when called directly, sets up its surroundings first."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, Self, TypeVar, cast

from prefect import Flow
from prefect.runtime import flow_run

P = ParamSpec("P")
R = TypeVar("R")
Prepare = Callable[..., AbstractContextManager[Callable[[], R] | None]]
"""Takes a flow's parameters. May give the flow's work, bound to what has been opened for it."""
_PREFECT_OPTIONS = ("return_state", "wait_for")


class HostedFlow(Flow[P, R]):
    """Prefect needs a server before the first line of a flow runs.

    Left alone it starts one with no password that loses task runs at exit and outlives a killed
    client. A deployment does not come through here: its runner has a server already.
    """

    prepare: Prepare[R]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = {name: value for name, value in kwargs.items() if name not in _PREFECT_OPTIONS}
        call = inspect.signature(self.fn).bind(*args, **own)
        call.apply_defaults()
        with self.prepare(**call.arguments) as work:
            return self.doing(work)(*args, **kwargs)

    def doing(self, work: Callable[[], R] | None) -> Callable[P, R]:
        """This flow for a caller who has a server, with `work` in place of its function.

        An open run cannot be a parameter, since Prefect would show and store it.
        """
        flow = copy.copy(self)
        if work:
            flow.fn = functools.wraps(self.fn)(lambda *args, **kwargs: work())
        return super(HostedFlow, flow).__call__

    def with_options(self, **options: Any) -> Self:
        flow = cast(Self, super().with_options(**options))
        flow.__class__, flow.prepare = type(self), self.prepare
        return flow


def hosted_flow(
    prepare: Prepare[Any], run_name: Callable[[Mapping[str, Any]], str]
) -> Callable[[Callable[P, R]], HostedFlow[P, R]]:
    """Like `@flow`. `prepare` is entered round a direct call."""

    def decorate(function: Callable[P, R]) -> HostedFlow[P, R]:
        flow = HostedFlow(
            function, flow_run_name=lambda: run_name(flow_run.parameters), persist_result=False
        )
        flow.prepare = prepare
        return flow

    return decorate
