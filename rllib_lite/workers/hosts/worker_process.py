"""The worker process: one child, without Ray, in which the collector and the learner take turns.

The flow's process supervises it. If a simulator crashes it or misses a deadline, it is killed and
replaced like a Ray worker.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic

import cloudpickle

from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.cluster.waiting import DeadlineError
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.hosts.base import Pending, WorkerProcess
from rllib_lite.workers.roles import Caller, MakeRole, R, RoleT, RoleWorker

_ChildState = dict[str, Any]
"""What lasts from call to call in the child. Its `RoleWorker` is under the key "worker"."""


def begin_roles(
    process: WorkerProcess,
    roles: Mapping[str, MakeRole[Any]],
    caller: Caller,
    assignment: Assignment,
    stop_flag: StopFlag,
) -> Pending:
    """Have `process` start building `roles`, each by its name. Returns what waits for that."""
    process.check_stop = stop_flag.check
    # Pickled apart, since the user's code in it can be imported only once `caller` is followed.
    pickled_assignment = cloudpickle.dumps(assignment)

    def begin(state: _ChildState) -> None:
        worker = state["worker"] = RoleWorker[Any](caller)
        for name, make in roles.items():
            worker.begin(name, make, cloudpickle.loads(pickled_assignment))

    timeout = assignment.config.faults.provision_seconds
    return _start(process, begin, timeout, "the worker process")


class ProcessGroup(Generic[RoleT]):
    """The role called `name`, as a group of one in the worker `process`."""

    size = 1

    def __init__(self, name: str, process: WorkerProcess) -> None:
        self._name = name
        self._process = process

    def run(
        self, call: Callable[[RoleT], R], timeout: float, *, first_only: bool = False
    ) -> list[R]:
        """Make `call` on the one worker, which is also the first."""
        wait_for_result = self.send(call, timeout)
        return wait_for_result()

    def as_free(
        self, calls: Iterable[Callable[[RoleT], R]], timeout: float
    ) -> Iterator[tuple[int, R]]:
        """Make `calls` one after another."""
        for position, call in enumerate(calls):
            yield position, self.run(call, timeout)[0]

    def send(self, call: Callable[[RoleT], object], timeout: float) -> Pending:
        """Start `call`, so that the flow's process can do its own work meanwhile."""
        on_role = partial(_call_role, self._name, call)
        return _start(self._process, on_role, timeout, f"the {self._name}")

    def close(self) -> None:
        """Kill the process, and with it the other role."""
        self._process.close()


def _call_role(name: str, call: Callable[[Any], R], state: _ChildState) -> R:
    return state["worker"].run(name, call)


def _start(
    process: WorkerProcess, call: Callable[[_ChildState], object], timeout: float, who: str
) -> Pending:
    result = process.start(cloudpickle.dumps(call), timeout)

    def wait() -> list[Any]:
        try:
            return [result()]
        except TimeoutError:
            raise DeadlineError(f"{who} gave no answer before the deadline") from None

    return wait
