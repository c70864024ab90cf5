"""A Prefect flow that, when called directly, sets up its surroundings first."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.runtime import flow_run

P = ParamSpec("P")
R = TypeVar("R")
_PREFECT_OPTIONS = ("return_state", "wait_for")


class HostedFlow(Flow[P, R]):
    """Prefect needs a server before the first line of a flow runs.

    Left alone it starts one with no password that loses task runs at exit and outlives a killed
    client. A deployment does not come through here: its runner has a server already.
    """

    around: Callable[..., AbstractContextManager[Any]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = {name: value for name, value in kwargs.items() if name not in _PREFECT_OPTIONS}
        call = inspect.signature(self.fn).bind(*args, **own)
        call.apply_defaults()
        with self.around(**call.arguments):
            return super().__call__(*args, **kwargs)

    def with_options(self, **options: Any) -> "HostedFlow[P, R]":
        flow: Any = super().with_options(**options)
        flow.__class__, flow.around = type(self), self.around
        return flow


def hosted_flow(
    around: Callable[..., AbstractContextManager[Any]], run_name: Callable[[dict[str, Any]], str]
) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Like `@flow`. `around` takes the flow's parameters, and is entered round a direct call."""

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        flow = HostedFlow(
            function, flow_run_name=lambda: run_name(flow_run.parameters), persist_result=False
        )
        flow.around = around
        return flow

    return decorate
