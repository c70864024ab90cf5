"""`RoleGroup`: all workers of one role as one object, wherever they run.

A call is a function of the role, such as `lambda learner: learner.adopt(state)`, so that mypy can
check it. The stages do not use a group directly, but through a `Handle`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from rllib_lite.workers.roles import R, Role

RoleT = TypeVar("RoleT", bound=Role, covariant=True)
CLOSE_SECONDS = 5
"""How long a role may take to close its environments."""
Pending = Callable[[], list[Any]]
"""Waits for a call that is under way, and returns each worker's result."""


class RoleGroup(Protocol[RoleT]):
    """The workers of one role. A call that outlasts its `timeout` raises `DeadlineError`."""

    size: int

    def run(
        self, call: Callable[[RoleT], R], timeout: float, *, first_only: bool = False
    ) -> list[R]:
        """Make `call` on every worker, or only on rank 0. Returns the results in rank order."""

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        """Give each call to the next free worker. Yields its position and result as it ends."""

    def send(self, call: Callable[[RoleT], object], timeout: float) -> Pending | None:
        """Start `call` on all workers without waiting, if they can work meanwhile."""

    def close(self) -> None:
        """End the workers."""


class WorkerProcess(Protocol):
    """A process that runs pickled functions: a `ChildProcess`, or a `Fork` of one."""

    check_stop: Callable[[], None]
    """Is called now and then during a wait, which it may end by raising."""

    def start(self, pickled_call: bytes, timeout: float) -> Callable[[], Any]:
        """Send a pickled function, and return a function that waits for its result."""

    def close(self) -> None:
        """End the process, and all that it has started."""
