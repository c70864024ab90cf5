"""All workers of one role as one object, in Ray actors or in the flow's own process.

A call is a function of the role, such as `lambda learner: learner.adopt(state)`, so that mypy can
check it. The stages do not use a group directly, but through a `Handle`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic, Protocol

from rllib_lite.cluster import RayWorkerGroup
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.cluster.waiting import References, wait_for
from rllib_lite.errors import Error
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.deadlines import RoleThread, in_main_thread, signal_deadline
from rllib_lite.workers.roles import MakeRole, R, RoleT, RoleWorker

CLOSE_SECONDS = 5
"""How long a role may take to close its environments."""


class RoleGroup(Protocol[RoleT]):
    """The workers of one role. A call that outlasts its `timeout` raises `DeadlineError`."""

    size: int

    def begin(self, make: MakeRole[RoleT], assignment: Assignment) -> References:
        """Start building the role on each worker. Returns what is still to be waited for."""

    def run(
        self, call: Callable[[RoleT], R], timeout: float, *, first_only: bool = False
    ) -> list[R]:
        """Make `call` on every worker, or only on rank 0. Returns the results in rank order."""

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        """Give each call to the next free worker. Yields its position and result as it ends."""

    def send(self, call: Callable[[RoleT], object]) -> References:
        """Start `call` on all workers without waiting, if they can work meanwhile."""

    def close(self) -> None:
        """End the workers."""


class RemoteGroup(Generic[RoleT]):
    """The role called `name`, in the Ray actors `processes`. Another role may share those."""

    def __init__(self, name: str, processes: RayWorkerGroup, stop_flag: StopFlag) -> None:
        self._name = name
        self._processes = processes
        self._stop_flag = stop_flag
        self.size = processes.world_size

    def begin(self, make: MakeRole[RoleT], assignment: Assignment) -> References:
        """Have every actor start building the role."""
        return self._send_to_all(RoleWorker.begin, make, assignment)

    def run(
        self, call: Callable[[RoleT], R], timeout: float, *, first_only: bool = False
    ) -> list[R]:
        """Send `call` to the actors, and wait for their results."""
        if first_only:
            self._processes.timeout = timeout
            method = RoleWorker.run.__name__
            return [self._processes.execute_rank_zero_sync(method, self._name, call)]
        return wait_for(self._send_to_all(RoleWorker.run, call), timeout, self._stop_flag)

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        """Spread `calls` over the actors. Each call has `timeout` for itself."""
        self._processes.timeout = timeout
        arguments = ([self._name, call] for call in calls)
        return self._processes.execute_as_free(RoleWorker.run.__name__, arguments)

    def send(self, call: Callable[[RoleT], object]) -> References:
        """Start `call` on every actor. Sends nothing to a lost cluster, where that would hang."""
        return self._send_to_all(RoleWorker.run, call) if EMBEDDED.reachable() else {}

    def close(self) -> None:
        """Kill the actors."""
        self._processes.close()

    def _send_to_all(self, method: Callable[..., object], *args: object) -> References:
        references = self._processes.execute_all_async(method.__name__, self._name, *args)
        return {f"{self._name} rank {rank}": ref for rank, ref in enumerate(references)}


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

    def begin(self, make: MakeRole[RoleT], assignment: Assignment) -> References:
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
        return {}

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

    def send(self, call: Callable[[RoleT], object]) -> References:
        """Start nothing, since this role cannot work while the flow does."""
        return {}

    def close(self) -> None:
        """Close the role. No process ends here, so what it has open would block the next one."""
        if self._is_built:
            with contextlib.suppress(Error):
                self.run(lambda role: role.close(), CLOSE_SECONDS)
        self._thread.close()
