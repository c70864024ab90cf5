"""The `RoleGroup` of a role that runs in the flow's own process, where a debugger reaches."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic

from rllib_lite.base.interrupts import in_main_thread
from rllib_lite.errors import Error
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.hosts.base import CLOSE_SECONDS, Pending
from rllib_lite.workers.hosts.deadlines import RoleThread, signal_deadline
from rllib_lite.workers.roles import MakeRole, R, RoleT, RoleWorker


class LocalGroup(Generic[RoleT]):
    """The role called `name`, as a group of one in the flow's own process.

    A call from the main thread runs in that thread, and any other in the role's `RoleThread`.
    """

    size = 1

    def __init__(self, name: str) -> None:
        self._name = name
        self._who = f"the {name}"
        self._worker = RoleWorker[RoleT]()
        self._thread = RoleThread(self._who)
        self._is_built = False

    def begin(self, make: MakeRole[RoleT], assignment: Assignment) -> Pending:
        """Build the role now, which leaves nothing to wait for."""
        storage = self._thread.guard(assignment.storage)
        assignment = dataclasses.replace(assignment, storage=storage)
        build = partial(self._worker.begin, self._name, make, assignment)
        timeout = assignment.config.faults.provision_seconds
        if in_main_thread():
            with signal_deadline(timeout, self._who):
                build()
        else:
            self._thread.call(build, timeout)
        self._is_built = True
        return lambda: []

    def run(
        self, call: Callable[[RoleT], R], timeout: float, *, first_only: bool = False
    ) -> list[R]:
        """Make `call` on the one worker, which is also the first."""
        if not in_main_thread():
            return [self._thread.call(partial(self._worker.run, self._name, call), timeout)]
        self._thread.refuse_if_abandoned()
        with signal_deadline(timeout, self._who):
            return [self._worker.run(self._name, call)]

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        """Make `calls` one after another."""
        for position, call in enumerate(calls):
            yield position, self.run(call, timeout)[0]

    def send(self, call: Callable[[RoleT], object], timeout: float) -> None:
        """Start nothing, since this role cannot work while the flow does."""

    def close(self) -> None:
        """Close the role. No process ends here, so what it has open would block the next one."""
        if self._is_built:
            with contextlib.suppress(Error):
                self.run(lambda role: role.close(), CLOSE_SECONDS)
        self._thread.close()
