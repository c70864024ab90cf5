"""The shell round a collector or a learner, on a Ray worker or in the flow's own process."""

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

_WORTH_TIDYING_SECONDS = 3


class Role(Protocol):
    threads: int

    def close(self) -> None: ...


RoleT = TypeVar("RoleT", bound=Role)
R = TypeVar("R")
MakeRole = Callable[[Assignment, int, int], RoleT]
"""Builds a role from its assignment, its rank and the size of its group."""


# The roles are imported late, so that the flow's process need not load torch.


def make_collector(assignment: Assignment, rank: int, world_size: int) -> CollectorRole:
    from rllib_lite.workers.collector import CollectorRole

    return CollectorRole(assignment, rank, world_size)


def make_learner(assignment: Assignment, rank: int, world_size: int) -> LearnerRole:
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
        return cls(str(Path.cwd()), sys.path, code)

    def follow(self) -> None:
        """A node that has the same code in the same place takes that, with the files beside it."""
        os.environ.update(self.variables)
        shipped = [entry for entry in sys.path if Path(entry, SHIPPED).exists()]
        shipped = [str(Path(entry).absolute()) for entry in shipped]
        with contextlib.suppress(OSError):
            os.chdir(self.working_dir)
        own = [
            entry
            for entry in dict.fromkeys((*sys.path, self.working_dir, *self.import_path))
            if entry not in shipped
        ]
        sys.path[:] = [*own, *shipped] if is_unchanged(self.code) else [*shipped, *own]


class RoleWorker(Worker, Generic[RoleT]):
    """It holds a role by its name, or two that take turns."""

    def __init__(self, caller: Caller | None = None) -> None:
        self._roles: dict[str, RoleT] = {}
        self._watch = WriteWatch([], lambda output: None)
        self._has_own_process = caller is not None
        if caller:
            caller.follow()
            keep_freed_memory()

    def begin(self, name: str, make: MakeRole[RoleT], assignment: Assignment) -> None:
        """Apart from `__init__`, since unpickling the assignment may import the user's code."""
        hide_credentials(assignment.config.model_dump(mode="json"))
        self._watch = WriteWatch(assignment.watched, partial(record_output, assignment.storage))
        with (
            self._explaining(name),
            self._watch.watching(),
            loading() if self._has_own_process else contextlib.nullcontext(),
        ):
            self._roles[name] = make(assignment, self.rank, self.world_size)

    def run(self, name: str, call: Callable[[RoleT], R]) -> R:
        import torch

        # Ray gives an actor one thread, and a calling program has a number of its own.
        before, started = torch.get_num_threads(), time.monotonic()
        torch.set_num_threads(self._roles[name].threads)
        try:
            with self._explaining(name), self._watch.watching():
                return call(self._roles[name])
        finally:
            torch.set_num_threads(before)
            if self._has_own_process and time.monotonic() - started > _WORTH_TIDYING_SECONDS:
                give_memory_back()

    @contextlib.contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        """Only the package's errors leave a worker, so the flow can always unpickle them."""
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
