"""A role's workers as one object, whose calls are functions that mypy checks against the role."""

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


class RoleGroup(Protocol[RoleT]):
    size: int

    def begin(self, make: MakeRole[RoleT], assignment: Assignment) -> References:
        """Build the role. Returns what is still to be waited for."""

    def all(self, call: Callable[[RoleT], R], timeout: float) -> list[R]: ...

    def first(self, call: Callable[[RoleT], R], timeout: float) -> R: ...

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        """Give each call to the next free worker. Yields its position and result as it ends."""

    def send(self, call: Callable[[RoleT], object]) -> References:
        """Start `call` on all workers without waiting, if they can work meanwhile."""

    def close(self) -> None: ...


class RemoteGroup(Generic[RoleT]):
    def __init__(self, name: str, processes: RayWorkerGroup, stop_flag: StopFlag) -> None:
        self._stop_flag = stop_flag
        self._name, self._group, self.size = name, processes, processes.world_size

    def begin(self, make: MakeRole[RoleT], assignment: Assignment) -> References:
        return self._to_all(RoleWorker.begin, make, assignment)

    def all(self, call: Callable[[RoleT], R], timeout: float) -> list[R]:
        return wait_for(self._to_all(RoleWorker.run, call), timeout, self._stop_flag)

    def first(self, call: Callable[[RoleT], R], timeout: float) -> R:
        self._group.timeout = timeout
        return self._group.execute_rank_zero_sync(RoleWorker.run.__name__, self._name, call)

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        self._group.timeout = timeout
        named = ([self._name, call] for call in calls)
        return self._group.execute_as_free(RoleWorker.run.__name__, named)

    def send(self, call: Callable[[RoleT], object]) -> References:
        return self._to_all(RoleWorker.run, call) if EMBEDDED.reachable() else {}

    def close(self) -> None:
        self._group.close()

    def _to_all(self, method: Callable[..., object], *args: object) -> References:
        references = self._group.execute_all_async(method.__name__, self._name, *args)
        return {f"{self._name} rank {rank}": own for rank, own in enumerate(references)}


class LocalGroup(Generic[RoleT]):
    """A group of one, in the flow's own process."""

    size = 1

    def __init__(self, name: str) -> None:
        self._name, self._worker = name, RoleWorker[RoleT]()
        self._who = f"the {name}"
        self._thread = RoleThread(self._who)
        self._is_built = False

    def begin(self, make: MakeRole[RoleT], assignment: Assignment) -> References:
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

    def all(self, call: Callable[[RoleT], R], timeout: float) -> list[R]:
        return [self.first(call, timeout)]

    def first(self, call: Callable[[RoleT], R], timeout: float) -> R:
        if not in_main_thread():
            return self._thread.call(partial(self._worker.run, self._name, call), timeout)
        self._thread.refuse_if_abandoned()
        with signal_deadline(timeout, self._who):
            return self._worker.run(self._name, call)

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        return enumerate(self.first(call, timeout) for call in calls)

    def send(self, call: Callable[[RoleT], object]) -> References:
        return {}

    def close(self) -> None:
        """No process ends here, so what the role has open must be closed for the next one."""
        if self._is_built:
            with contextlib.suppress(Error):
                self.first(lambda role: role.close(), CLOSE_SECONDS)
        self._thread.close()
