"""A Prefect flow that, when it is called directly, first checks its input and starts a server.

Prefect needs a server before the first line of a flow runs. Left alone, it starts one with no
password that loses task runs at exit and outlives a killed client. The flows in `flows/` use
`@hosted_flow` to get ours instead.
"""

import copy
import functools
import inspect
import secrets
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, Self, TypeVar, cast

from prefect import Flow
from prefect.exceptions import Abort, CancelledRun
from prefect.runtime import flow_run

from rllib_lite.hosting.supervision import whole_flow_run

P = ParamSpec("P")
R = TypeVar("R")
Prepare = Callable[..., AbstractContextManager[Callable[[], R] | None]]
"""A context manager round a direct call of a flow, which is given the flow's parameters.

It yields None, or a function to run in place of the flow's own, bound to what it has opened.
"""
_PREFECT_OPTIONS = ("return_state", "wait_for")
"""Keywords of a flow's call that are for Prefect, and not parameters of the flow."""


class HostedFlow(Flow[P, R]):
    """A flow whose direct call runs inside `prepare`.

    A deployment does not come through here: its runner has a server already.
    """

    prepare: Prepare[R]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keywords = {name: value for name, value in kwargs.items() if name not in _PREFECT_OPTIONS}
        call = inspect.signature(self.fn).bind(*args, **keywords)
        call.apply_defaults()
        with self.prepare(**call.arguments) as work:
            return self.doing(work)(*args, **kwargs)

    def doing(self, work: Callable[[], R] | None) -> Callable[P, R]:
        """This flow without `prepare`, and with `work`, if given, in place of its function.

        That is how a flow gets an open run. As a parameter, Prefect would show and store it.
        """
        flow = copy.copy(self)

        @functools.wraps(self.fn)
        def function(*args: Any, **kwargs: Any) -> Any:
            return whole_flow_run(work)() if work else self.fn(*args, **kwargs)

        # After Resume or Retry, Prefect takes the nth subflow of a function for the nth of the
        # attempt before, and skips it if that has ended. It knows a function by its `__qualname__`.
        function.__qualname__ += f"-{secrets.token_hex(4)}"
        flow.fn = function

        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return super(HostedFlow, flow).__call__(*args, **kwargs)
            except Abort as abort:
                raise CancelledRun(str(abort)) from None

        return call

    def with_options(self, **options: Any) -> Self:
        """Like `Flow.with_options`, which would return a plain `Flow`."""
        flow = cast(Self, super().with_options(**options))
        flow.__class__ = type(self)
        flow.prepare = self.prepare
        return flow


def hosted_flow(
    prepare: Prepare[Any], run_name: Callable[[Mapping[str, Any]], str]
) -> Callable[[Callable[P, R]], HostedFlow[P, R]]:
    """A decorator like Prefect's `@flow`, which makes a `HostedFlow`.

    Args:
        prepare: Is entered round a direct call, and must provide a Prefect server.
        run_name: Makes the flow run's name from the flow's parameters.
    """

    def decorate(function: Callable[P, R]) -> HostedFlow[P, R]:
        flow = HostedFlow(
            whole_flow_run(function),
            flow_run_name=lambda: run_name(flow_run.parameters),
            persist_result=False,
        )
        flow.prepare = prepare
        return flow

    return decorate
