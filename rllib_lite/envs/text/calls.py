"""Calling users' reward functions and tools side by side, with a timeout and retries."""

import asyncio
import functools
import inspect
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from types import FrameType
from typing import Any

import tenacity

from rllib_lite.config.sections.language import CallsConfig
from rllib_lite.errors import FAILURES

_FIRST_WAIT_SECONDS = 0.25
"""The wait before the first retry. It doubles with each further one."""
_LONGEST_WAIT_SECONDS = 30
_NEEDS_MAIN_THREAD = object()


@dataclass(frozen=True)
class UserCall:
    function: Callable[..., Any]
    """The user's own."""
    run: Callable[[], Any]
    """Calls it with its arguments."""
    final: tuple[type[BaseException], ...] = ()
    """Errors that another try would only repeat."""
    answers: int = 1
    """How many it scores. It has the timeout for each."""


@dataclass(frozen=True)
class Failure:
    error: BaseException


Pending = Callable[[], Any]
"""Waits for a call, and gives its value or its `Failure`."""


class Calls:
    """Async functions share one event loop, and the others each get a thread.

    Only the main thread may set an alarm, so a function that tries to is called again there.
    """

    def __init__(self, config: CallsConfig) -> None:
        self._config, self._slots = config, asyncio.Semaphore(max(config.concurrency, 1))
        self._in_main: set[int] = set()
        self._under_way: set[Future[Any]] = set()

    def start(self, call: UserCall) -> Pending:
        if not self._config.concurrency or id(call.function) in self._in_main:
            value = self._here(call)
            return lambda: value
        future = asyncio.run_coroutine_threadsafe(self._with_retries(call), _loop())
        self._under_way.add(future)
        return functools.partial(self._result, call, future)

    def cancel(self) -> None:
        """Give up the calls that nobody has waited for."""
        while self._under_way:
            self._under_way.pop().cancel()

    def _result(self, call: UserCall, future: Future[Any]) -> Any:
        value = future.result()
        self._under_way.discard(future)
        if value is not _NEEDS_MAIN_THREAD:
            return value
        self._in_main.add(id(call.function))
        return self._here(call)

    def _here(self, call: UserCall) -> Any:
        retrying = tenacity.Retrying(**self._retry_rules(call))
        return retrying(_attempt_here, call)

    async def _with_retries(self, call: UserCall) -> Any:
        retrying = tenacity.AsyncRetrying(sleep=asyncio.sleep, **self._retry_rules(call))
        return await retrying(self._attempt_in_background, call)

    async def _attempt_in_background(self, call: UserCall) -> Any:
        seconds = self._config.timeout_seconds * call.answers
        try:
            async with self._slots, asyncio.timeout(seconds):
                value = await _in_thread(call)
                if inspect.isawaitable(value):
                    value = await _awaited(value)
                return value
        except TimeoutError:
            message = f"no answer in {seconds:g} s; see language.calls.timeout_seconds"
            return Failure(TimeoutError(message))

    def _retry_rules(self, call: UserCall) -> dict[str, Any]:
        """Tenacity's arguments for retrying `call`. The last `Failure` is returned, not raised."""

        def is_worth_retrying(value: object) -> bool:
            return isinstance(value, Failure) and not isinstance(value.error, call.final)

        return {
            "retry": tenacity.retry_if_result(is_worth_retrying),
            "stop": tenacity.stop_after_attempt(self._config.retries + 1),
            "wait": tenacity.wait_exponential(_FIRST_WAIT_SECONDS, max=_LONGEST_WAIT_SECONDS),
            "retry_error_callback": lambda state: state.outcome.result(),
        }


def _attempt_here(call: UserCall) -> Any:
    value = _tried(call)
    if inspect.isawaitable(value):
        value = asyncio.run_coroutine_threadsafe(_awaited(value), _loop()).result()
    return value


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, since users' clients and locks belong to the loop of their first use."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="calls", daemon=True).start()
    return loop


def _in_thread(call: UserCall) -> Awaitable[Any]:
    """No pool, in which a call that hangs would keep its place, and the process from ending."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=lambda: future.set_result(_tried_in_thread(call)), daemon=True).start()
    return asyncio.wrap_future(future)


def _tried(call: UserCall) -> Any:
    try:
        return call.run()
    except FAILURES as error:
        return Failure(error)


async def _awaited(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except FAILURES as error:
        return Failure(error)


def _tried_in_thread(call: UserCall) -> Any:
    """Watches for `signal.signal`, whose error a function may well swallow, and score wrongly."""
    handlers = []

    def watch(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is signal.signal.__code__:
            handlers.append(frame.f_lineno)

    sys.settrace(watch)
    value = _tried(call)
    return _NEEDS_MAIN_THREAD if handlers else value
