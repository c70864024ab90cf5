"""The `RoleGroup` whose workers are Ray actors."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic

from rllib_lite.cluster import RayWorkerGroup
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.cluster.waiting import wait_for
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.hosts.base import Pending
from rllib_lite.workers.roles import MakeRole, R, RoleT, RoleWorker


class RemoteGroup(Generic[RoleT]):
    """The role called `name`, in the Ray actors `processes`. Another role may share those.

    `size` is the number of those actors, or 1 for a role that only the first of them has.
    """

    def __init__(
        self, name: str, processes: RayWorkerGroup, size: int, stop_flag: StopFlag
    ) -> None:
        self._name = name
        self._processes = processes
        self._stop_flag = stop_flag
        self.size = size

    def begin(self, make: MakeRole[RoleT], assignment: Assignment) -> Pending:
        """Have the role's actors start building it."""
        timeout = assignment.config.faults.provision_seconds
        return self._send_to_all(timeout, RoleWorker.begin, make, assignment, self.size)

    def run(
        self, call: Callable[[RoleT], R], timeout: float, *, first_only: bool = False
    ) -> list[R]:
        """Send `call` to the actors, and wait for their results."""
        if first_only:
            self._processes.timeout = timeout
            method = RoleWorker.run.__name__
            return [self._processes.execute_rank_zero_sync(method, self._name, call)]
        wait_for_results = self._send_to_all(timeout, RoleWorker.run, call)
        return wait_for_results()

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        """Spread `calls` over the actors. Each call has `timeout` for itself."""
        self._processes.timeout = timeout
        arguments = ([self._name, call] for call in calls)
        return self._processes.execute_as_free(RoleWorker.run.__name__, arguments)

    def send(self, call: Callable[[RoleT], object], timeout: float) -> Pending | None:
        """Start `call` on every actor. Sends nothing to a lost cluster, where that would hang."""
        return self._send_to_all(timeout, RoleWorker.run, call) if EMBEDDED.reachable() else None

    def close(self) -> None:
        """Kill the actors."""
        self._processes.close()

    def _send_to_all(self, timeout: float, method: Callable[..., object], *args: object) -> Pending:
        processes = self._processes
        if self.size == 1:
            references = [processes.execute_rank_zero_async(method.__name__, self._name, *args)]
        else:
            references = processes.execute_all_async(method.__name__, self._name, *args)
        named = {f"{self._name} rank {rank}": ref for rank, ref in enumerate(references)}
        return partial(wait_for, named, timeout, self._stop_flag)
