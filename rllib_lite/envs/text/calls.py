"""Calling users' reward functions and tools side by side, with a timeout and retries.

`Calls.start` begins a call and returns at once, so that the model can go on sampling. A function
that sets an alarm with `signal` works only in the main thread, and is called there instead.
"""

import _signal  # type: ignore[import-not-found]
import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import tenacity

from rllib_lite.base.interrupts import in_main_thread
from rllib_lite.config.sections.language import CallsConfig
from rllib_lite.errors import FAILURES
from rllib_lite.user_code.alarms import can_set_alarm

_FIRST_WAIT_SECONDS = 0.25
"""The wait before the first retry. It doubles with each further one."""
_LONGEST_WAIT_SECONDS = 30
_NEEDS_MAIN_THREAD = object()
"""The result of an attempt that was aborted because it set a signal handler in another thread."""


@dataclass(frozen=True)
class UserCall:
    """One call of a reward function or a tool, ready to be made."""

    function: Callable[..., Any]
    """The user's function, which decides the thread that the call is made in."""
    run: Callable[[], Any]
    """Calls `function` with its arguments."""
    final: tuple[type[BaseException], ...] = ()
    """Errors that a retry would only repeat."""
    answers: int = 1
    """How many answers the call scores. The timeout is multiplied by this."""


@dataclass(frozen=True)
class Failure:
    """The result of a call that raised or timed out."""

    error: BaseException


Pending = Callable[[], Any]
"""Waits for a call, and gives its value or its `Failure`."""


class Calls:
    """Makes calls under the limit, the timeout and the retries of `language.calls`.

    Async functions share one event loop, and each call of a plain function gets a thread. A
    function that sets an alarm is called in the caller's thread, which in a collector is the main
    one, with no timeout. So is every function if `concurrency` is 0.
    """

    def __init__(self, config: CallsConfig) -> None:
        self._config = config
        self._slots = asyncio.Semaphore(max(config.concurrency, 1))
        self._under_way: set[Future[Any]] = set()

    def start(self, call: UserCall) -> Pending:
        """Begin `call`. One that is made in the caller's thread is over when this returns."""
        if not self._config.concurrency or _sets_alarms(call.function):
            value = self._call_here(call)
            return lambda: value
        future = asyncio.run_coroutine_threadsafe(self._call_in_background(call), _shared_loop())
        self._under_way.add(future)
        return functools.partial(self._wait_for, call, future)

    def cancel(self) -> None:
        """Give up the calls that nobody has waited for."""
        while self._under_way:
            self._under_way.pop().cancel()

    def _wait_for(self, call: UserCall, future: Future[Any]) -> Any:
        value = future.result()
        self._under_way.discard(future)
        if value is not _NEEDS_MAIN_THREAD:
            return value
        _record_alarm(call.function)
        return self._call_here(call)

    def _call_here(self, call: UserCall) -> Any:
        retrying = tenacity.Retrying(**self._retry_rules(call))
        return retrying(_attempt_here, call)

    async def _call_in_background(self, call: UserCall) -> Any:
        retrying = tenacity.AsyncRetrying(sleep=asyncio.sleep, **self._retry_rules(call))
        return await retrying(self._attempt_in_background, call)

    async def _attempt_in_background(self, call: UserCall) -> Any:
        seconds = self._config.timeout_seconds * call.answers
        try:
            async with self._slots, asyncio.timeout(seconds):
                value = await _run_in_new_thread(call)
                if inspect.isawaitable(value):
                    value = await _await_guarded(value)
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
    """One attempt in this thread. A coroutine goes to the shared loop unless it sets an alarm."""
    value = _value_or_failure(call)
    if not inspect.isawaitable(value):
        return value
    if _sets_alarms(call.function):
        return _main_thread_loop().run_until_complete(_awaited_or_failure(value))
    value = asyncio.run_coroutine_threadsafe(_await_guarded(value), _shared_loop()).result()
    if value is _NEEDS_MAIN_THREAD:
        _record_alarm(call.function)
        return _attempt_here(call)
    return value


@functools.cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """The process's loop for calls. Users' clients and locks belong to the loop of first use."""
    _install_signal_guard()
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="calls", daemon=True).start()
    return loop


@functools.cache
def _main_thread_loop() -> asyncio.AbstractEventLoop:
    """The loop for async functions that set alarms. It runs only during their calls."""
    return asyncio.new_event_loop()


def _run_in_new_thread(call: UserCall) -> Awaitable[Any]:
    """In a thread pool, a call that hangs would keep its place, and the process from ending."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        with _guarded_attempt() as attempt:
            attempt.value = _value_or_failure(call)
        future.set_result(attempt.value)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


async def _await_guarded(awaitable: Awaitable[Any]) -> Any:
    with _guarded_attempt() as attempt:
        attempt.value = await _awaited_or_failure(awaitable)
    return attempt.value


def _value_or_failure(call: UserCall) -> Any:
    try:
        return call.run()
    except FAILURES as error:
        return Failure(error)


async def _awaited_or_failure(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except FAILURES as error:
        return Failure(error)


class _Verdict(NamedTuple):
    function: Callable[..., Any]
    """Held so that no other object gets the function's id."""
    sets_alarms: bool


_verdicts: dict[int, _Verdict] = {}
"""What is known of each function, by its id, since a callable object may not be hashable."""


def _sets_alarms(function: Callable[..., Any]) -> bool:
    if id(function) not in _verdicts:
        _verdicts[id(function)] = _Verdict(function, can_set_alarm(function))
    return _verdicts[id(function)].sets_alarms


def _record_alarm(function: Callable[..., Any]) -> None:
    _verdicts[id(function)] = _Verdict(function, sets_alarms=True)


# The safety net for alarms that `can_set_alarm` cannot see. Outside the main thread `signal.signal`
# raises ValueError, which a grader may well swallow, and then score a right answer as wrong.


class _Aborted(BaseException):
    """Ends an attempt that sets a signal handler. `except Exception` does not catch it."""


@dataclass
class _Attempt:
    value: Any = None
    was_aborted: bool = False


_current_attempt = contextvars.ContextVar[_Attempt | None]("attempt", default=None)


@contextlib.contextmanager
def _guarded_attempt() -> Iterator[_Attempt]:
    """An attempt whose value becomes `_NEEDS_MAIN_THREAD` if the block calls `signal.signal`."""
    attempt = _Attempt()
    token = _current_attempt.set(attempt)
    try:
        yield attempt
    except BaseException:  # A task group wraps `_Aborted` in another exception.
        if not attempt.was_aborted:
            raise
    finally:
        _current_attempt.reset(token)
    if attempt.was_aborted:  # Also if a bare `except:` has swallowed `_Aborted`.
        attempt.value = _NEEDS_MAIN_THREAD


def _install_signal_guard() -> None:
    """Make `signal.signal` abort a guarded attempt. Everywhere else it works as before.

    The guard replaces the C function that `signal.signal` calls, so that it also covers modules
    that have already done `from signal import signal`.
    """
    set_handler = _signal.signal

    @functools.wraps(set_handler)
    def guarded(*arguments: Any) -> Any:
        attempt = _current_attempt.get()
        # A process that a call forks inherits the attempt, but has a main thread of its own.
        if attempt is None or in_main_thread():
            return set_handler(*arguments)
        attempt.was_aborted = True
        raise _Aborted

    _signal.signal = guarded
