"""A run's cluster and workers, built when first needed and again after any loss."""

import contextlib
import secrets
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rllib_lite.cluster import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.nodes import gpu_count
from rllib_lite.cluster.providers import Provider, choose_provider
from rllib_lite.cluster.waiting import DeadlineError, wait_for
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import CapacityError, ClusterError, Error, InputError
from rllib_lite.runtime.files import RunFiles
from rllib_lite.runtime.preflight import check_nodes
from rllib_lite.runtime.roles import Assignment, LocalGroup, RoleWorker

COLLECTOR, LEARNER = "collector", "learner"
_PLACEMENT_SECONDS = 10


def slots_for(*configs: Config) -> int:
    """The CPUs that the largest of these runs reserves. Its two roles share them."""
    return max(max(config.rollout.workers, config.learner.workers) for config in configs)


class Crew:
    """Each call names its role and the `faults` setting that holds its deadline."""

    def __init__(
        self, config: Config, files: RunFiles, factory: EnvFactory, *, learns: bool = True
    ) -> None:
        self._config, self._files, self._factory = config, files, factory
        self._sizes = {COLLECTOR: config.rollout.workers}
        if learns:
            self._sizes[LEARNER] = config.learner.workers
        self._slots = slots_for(config) if learns else config.rollout.workers
        self._on_gpus = (LEARNER, COLLECTOR) if config.language else (LEARNER,)
        self._gpu_slots = max(self._sizes.get(role, 0) for role in self._on_gpus)
        self._provider: Provider | None = None
        self._groups: dict[str, RayWorkerGroup | LocalGroup] = {}
        self._ahead: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        """The arguments of the `collect` call that was sent early, and its references."""

    def connect(self) -> None:
        """Bring the cluster up, unless every role runs in this process."""
        if self._slots:
            root = self._files.root
            self._provider = self._provider or choose_provider(self._config, root, self._slots)
            self._provider.connect()

    def provision(self) -> None:
        if self._groups:
            return
        with self._guard("provision_seconds", rebuild=True):
            self.connect()
            if self._provider and not EMBEDDED.running:  # Its one node is this machine.
                check_nodes(self._files, self._factory, self._config.faults.provision_seconds)
            self._build()

    def _build(self) -> None:
        config, sizes = self._config, self._sizes
        timeout = config.faults.provision_seconds
        use_gpu = self._wants_gpus()
        # The two roles take turns, so they share slots. One on a GPU reserves that alone.
        pool = RayResourcePool([1] * max(self._slots, 1), timeout=_PLACEMENT_SECONDS)
        pools = dict.fromkeys(sizes, pool)
        if use_gpu:
            gpus = RayResourcePool(
                [1] * self._gpu_slots, True, cpus_per_process=0, timeout=_PLACEMENT_SECONDS
            )
            pools |= dict.fromkeys(self._on_gpus, gpus)
        may_use_gpu = use_gpu or (not self._gpu_slots and config.learner.device != "cpu")
        assignment = Assignment(
            config, self._files, self._factory, may_use_gpu, secrets.token_hex(8)
        )
        starting: dict[str, Any] = {}
        for role, size in sizes.items():
            if not size:
                continue
            worker = RayClassWithInitArgs(RoleWorker, role, (str(Path.cwd()), sys.path))
            group = RayWorkerGroup(pools[role], worker, role, world_size=size, timeout=timeout)
            self._groups[role] = group
            # Not waited for yet, so that all workers import torch at the same time.
            starting |= _named(role, group, "begin", assignment)
        for role in sizes.keys() - self._groups.keys():
            self._groups[role] = LocalGroup(role)
            self._groups[role].execute_all_sync("begin", assignment)
        if starting:
            wait_for(starting, timeout)

    def _wants_gpus(self) -> bool:
        device, needed = self._config.learner.device, self._gpu_slots
        if not needed or device == "cpu":
            return False
        if (found := gpu_count()) < needed and device == "cuda":
            raise InputError(
                f"learner.device is cuda, which needs a GPU for each of {needed} workers, but "
                f"the cluster has {found}; set learner.device=cpu or use a cluster with GPUs"
            )
        return found >= needed

    def all(self, role: str, deadline: str, method: str, *args: Any) -> list[Any]:
        with self._calling(role, deadline) as group:
            return group.execute_all_sync("run", method, *args)

    def collect(self, *args: Any) -> list[Any]:
        with self._calling(COLLECTOR, "collect_seconds") as group:
            (sent, refs), self._ahead = self._ahead, ((), {})
            if sent == args:
                return wait_for(refs, group.timeout)
            return group.execute_all_sync("run", "collect", *args)

    def collect_ahead(self, *args: Any) -> None:
        """Send the call that `collect` is going to make, if collectors have their own processes."""
        group = self._groups.get(COLLECTOR)
        if isinstance(group, RayWorkerGroup) and self._ahead[0] != args and EMBEDDED.reachable():
            self._ahead = args, _named(COLLECTOR, group, "run", "collect", *args)

    def catch_up(self) -> None:
        """Wait for the call that was sent early. Whoever takes its results gets the errors."""
        with contextlib.suppress(Exception):
            wait_for(self._ahead[1], self._config.faults.collect_seconds)

    def drop_ahead(self) -> None:
        self.catch_up()
        self._ahead = (), {}

    def first(self, role: str, deadline: str, method: str, *args: Any) -> Any:
        with self._calling(role, deadline) as group:
            return group.execute_rank_zero_sync("run", method, *args)

    def as_free(
        self, role: str, deadline: str, method: str, calls: Iterable[Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        with self._calling(role, deadline) as group:
            yield from group.execute_as_free("run", ((method, *args) for args in calls))

    def release(self, *, gently: bool = False) -> None:
        """End the workers and give up the cluster. `gently` lets environments close first."""
        try:
            if gently and (collectors := self._groups.get(COLLECTOR)):
                collectors.timeout = 5
                with contextlib.suppress(Error):
                    collectors.execute_all_sync("run", "close")
            self._dismiss()
        finally:
            provider, self._provider = self._provider, None
            if provider:
                provider.release()

    @contextlib.contextmanager
    def _calling(self, role: str, deadline: str) -> Iterator[RayWorkerGroup | LocalGroup]:
        self.provision()
        group = self._groups[role]
        group.timeout = getattr(self._config.faults, deadline)
        # If one of several learners fails, the others wait for it in their next exchange.
        with self._guard(deadline, rebuild=role == LEARNER and group.world_size > 1):
            yield group

    @contextlib.contextmanager
    def _guard(self, deadline: str, *, rebuild: bool) -> Iterator[None]:
        """Unwrap a worker's error, and drop the workers if they cannot be trusted after it."""
        try:
            yield
        except Exception as wrapped:
            cause = getattr(wrapped, "cause", None)
            error = cause if isinstance(cause, Error) else wrapped
            lost = isinstance(error, ClusterError) or not isinstance(error, Error)
            if rebuild or lost:
                self._dismiss()
            if isinstance(error, DeadlineError):
                seconds = getattr(self._config.faults, deadline)
                raise ClusterError(
                    f"{error} of {seconds:g} s. If it is only slow, raise faults.{deadline}"
                ) from None
            if isinstance(error, CapacityError):
                raise CapacityError(
                    f"{error}. Lower rollout.workers and learner.workers, or use a larger cluster"
                ) from None
            if error is wrapped:
                raise
            raise error from None

    def _dismiss(self) -> None:
        groups, self._groups, self._ahead = self._groups, {}, ((), {})
        for group in groups.values():
            group.close()


def _named(role: str, group: RayWorkerGroup, *call: Any) -> dict[str, Any]:
    """Send `call` to every worker, for `wait_for`."""
    return {f"{role} rank {rank}": ref for rank, ref in enumerate(group.execute_all_async(*call))}
