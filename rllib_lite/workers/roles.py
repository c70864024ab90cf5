"""`RoleWorker`, which hosts a collector or a learner, in whichever process that is.

It does what both roles need round every call: it finds the user's code, sets torch's threads,
watches which files that code writes, and turns any failure into one of the package's errors.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from rllib_lite.arguments.credentials import hide_credentials
from rllib_lite.cluster import Worker
from rllib_lite.errors import FAILURES, EnvError, Error, RunError, redacting_errors
from rllib_lite.storage.inputs import record_output
from rllib_lite.user_code.modules import SHIPPED, Code, is_unchanged
from rllib_lite.user_code.writes import WriteWatch
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.memory import give_memory_back, keep_freed_memory, loading

if TYPE_CHECKING:
    from rllib_lite.workers.collector import CollectorRole
    from rllib_lite.workers.learner import LearnerRole

_LONG_CALL_SECONDS = 3
"""Only after a call that took longer is it worth the time to give freed memory back."""


class Role(Protocol):
    """What `CollectorRole` and `LearnerRole` have in common."""

    threads: int
    """The number of torch threads that the role's calls run with."""

    def close(self) -> None:
        """Close what the role holds open, such as environments."""


RoleT = TypeVar("RoleT", bound=Role)
R = TypeVar("R")
MakeRole = Callable[[Assignment, int, int], RoleT]
"""Builds a role from its assignment, its rank and the size of its group."""


# The roles are imported late, so that the flow's process need not load torch.


def make_collector(assignment: Assignment, rank: int, world_size: int) -> CollectorRole:
    """The `MakeRole` of a collector."""
    from rllib_lite.workers.collector import CollectorRole

    return CollectorRole(assignment, rank, world_size)


def make_learner(assignment: Assignment, rank: int, world_size: int) -> LearnerRole:
    """The `MakeRole` of a learner."""
    from rllib_lite.workers.learner import LearnerRole

    return LearnerRole(assignment, rank, world_size)


@dataclass(frozen=True)
class Caller:
    """Where the flow's process finds the user's modules and files."""

    working_dir: str
    import_path: Sequence[str]
    code: Code
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Environment variables that a worker sets for itself."""

    @classmethod
    def here(cls, code: Code) -> Caller:
        """Describe this process. `code` is the user's modules that the run needs."""
        return cls(str(Path.cwd()), sys.path, code)

    def follow(self) -> None:
        """Give this process the caller's variables, working directory and import path.

        A node that has the same code in the same place imports that, with the files beside it. Any
        other node imports the copy that was shipped to the cluster.
        """
        os.environ.update(self.variables)
        shipped = [entry for entry in sys.path if Path(entry, SHIPPED).exists()]
        shipped = [str(Path(entry).absolute()) for entry in shipped]
        with contextlib.suppress(OSError):
            os.chdir(self.working_dir)
        local = [
            entry
            for entry in dict.fromkeys((*sys.path, self.working_dir, *self.import_path))
            if entry not in shipped
        ]
        if is_unchanged(self.code):
            sys.path[:] = local + shipped
        else:
            sys.path[:] = shipped + local


class RoleWorker(Worker, Generic[RoleT]):
    """The host of one role, or of two that take turns. Each is known by its name.

    `caller` is given in a Ray actor and the worker process, and is None in the flow's own process.
    """

    def __init__(self, caller: Caller | None = None) -> None:
        self._roles: dict[str, RoleT] = {}
        self._watch = WriteWatch([], lambda output: None)
        self._has_own_process = caller is not None
        if caller:
            caller.follow()
            keep_freed_memory()

    def begin(
        self, name: str, make: MakeRole[RoleT], assignment: Assignment, size: int = 1
    ) -> None:
        """Build the role `name` with `make`, as one of `size` workers that have it.

        This is not part of `__init__`, since unpickling the assignment may import the user's code,
        which only works once the import path is set.
        """
        hide_credentials(assignment.config.model_dump(mode="json"))
        self._watch = WriteWatch(assignment.watched, partial(record_output, assignment.storage))
        with (
            self._explaining(name),
            self._watch.watching(),
            loading() if self._has_own_process else contextlib.nullcontext(),
        ):
            self._roles[name] = make(assignment, self.rank, size)

    def run(self, name: str, call: Callable[[RoleT], R]) -> R:
        """Return `call(role)` for the role `name`."""
        import torch

        # Ray gives an actor one thread, and a calling program has a number of its own.
        threads_before = torch.get_num_threads()
        started = time.monotonic()
        torch.set_num_threads(self._roles[name].threads)
        try:
            with self._explaining(name), self._watch.watching():
                return call(self._roles[name])
        finally:
            torch.set_num_threads(threads_before)
            if self._has_own_process and time.monotonic() - started > _LONG_CALL_SECONDS:
                give_memory_back()

    @contextlib.contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        """Turn any failure into one of the package's errors, which the flow can always unpickle."""
        who = f"{name} rank {self.rank}"
        with redacting_errors():
            try:
                yield
            except EnvError as error:
                raise EnvError(f"on {who}, {error}") from error.__cause__
            except Error:
                raise
            except FAILURES as error:
                raise RunError(f"{who} failed:\n{traceback.format_exc().rstrip()}") from error
