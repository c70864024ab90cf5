"""The shell round a collector or a learner, on a Ray worker or in the flow's own process.

Roles are named, not imported, so that the flow's process need not load torch.
"""

import contextlib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rllib_lite.cluster import Worker
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import EnvError, Error, RunError
from rllib_lite.runtime.files import RunFiles
from rllib_lite.runtime.tuning import give_memory_back, prepare_process

_WORTH_TIDYING_SECONDS = 3
_ROLES = {
    "collector": ("rllib_lite.runtime.collecting", "CollectorRole"),
    "learner": ("rllib_lite.runtime.learning", "LearnerRole"),
}


@dataclass(frozen=True)
class Assignment:
    config: Config
    files: RunFiles
    factory: EnvFactory
    may_use_gpu: bool
    nonce: str
    """Differs each time the workers are built."""


def follow_caller(working_dir: str, import_path: Sequence[str]) -> None:
    """Let a worker find the user's modules and files where the flow's process does."""
    with contextlib.suppress(OSError):
        os.chdir(working_dir)
    sys.path.extend(entry for entry in (working_dir, *import_path) if entry not in sys.path)


class RoleWorker(Worker):
    def __init__(self, name: str, caller: tuple[str, Sequence[str]] | None = None) -> None:
        self._name = name
        self._has_own_process = caller is not None
        if caller:
            follow_caller(*caller)

    def begin(self, assignment: Assignment) -> None:
        """Apart from `__init__`, since unpickling the assignment may import the user's code."""
        with self._explaining():
            if self._has_own_process:
                prepare_process()
            module, cls = _ROLES[self._name]
            role = getattr(importlib.import_module(module), cls)
            self._role = role(assignment, self.rank, self.world_size)

    def run(self, method: str, *args: Any) -> Any:
        import torch

        # Ray gives an actor one thread, and a calling program has a number of its own.
        before, started = torch.get_num_threads(), time.monotonic()
        torch.set_num_threads(self._role.threads)
        try:
            with self._explaining():
                return getattr(self._role, method)(*args)
        finally:
            torch.set_num_threads(before)
            if self._has_own_process and time.monotonic() - started > _WORTH_TIDYING_SECONDS:
                give_memory_back()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Only the package's errors leave a worker, so the flow can always unpickle them."""
        who = f"{self._name} rank {self.rank}"
        try:
            yield
        except EnvError as error:
            raise EnvError(f"on {who}, {error}") from error.__cause__
        except Error:
            raise
        except Exception as error:
            raise RunError(f"{who} failed:\n{traceback.format_exc().rstrip()}") from error


class LocalGroup:
    """A group of one in this process, with the calls of `RayWorkerGroup` that a run uses."""

    world_size = 1
    timeout: float | None = None

    def __init__(self, name: str) -> None:
        self._worker = RoleWorker(name)

    def execute_rank_zero_sync(self, method: str, /, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)

    def execute_all_sync(self, method: str, /, *args: Any) -> list[Any]:
        return [self.execute_rank_zero_sync(method, *args)]

    def execute_as_free(
        self, method: str, calls: Iterable[Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        return enumerate(self.execute_rank_zero_sync(method, *args) for args in calls)

    def close(self) -> None:
        pass
