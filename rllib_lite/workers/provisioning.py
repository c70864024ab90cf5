"""A run's cluster and workers, built when first needed and again after any loss."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rllib_lite.arguments.placeholders import read_secret, secret_names
from rllib_lite.cluster import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.nodes import gpu_count
from rllib_lite.cluster.providers import Lent, Needs, Provider, choose_provider
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.cluster.waiting import wait_for
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import Error, InputError
from rllib_lite.storage import Storage
from rllib_lite.storage.records import Resolved
from rllib_lite.user_code.modules import Code
from rllib_lite.user_code.named_files import NamedPath
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.groups import CLOSE_SECONDS, LocalGroup, RemoteGroup, RoleGroup
from rllib_lite.workers.handles import Handle, guarding
from rllib_lite.workers.preflight import check_nodes
from rllib_lite.workers.roles import Caller, RoleT, RoleWorker, make_collector, make_learner

if TYPE_CHECKING:
    from rllib_lite.workers.collector import CollectorRole
    from rllib_lite.workers.learner import LearnerRole

_PLACEMENT_SECONDS = 10


def slots_of(config: Config, *, apart: bool) -> tuple[int, int]:
    """`apart` keeps every role out of the flow's process."""
    return _slots(
        config, *(max(role.workers, int(apart)) for role in (config.rollout, config.learner))
    )


def _slots(config: Config, collectors: int, learners: int) -> tuple[int, int]:
    """The CPUs that a run reserves, and the GPUs that it could use. Its two roles share them."""
    return max(collectors, learners), max(collectors * agent_for(config).is_large, learners)


@contextlib.contextmanager
def shared_cluster(
    owner: Storage, configs: Sequence[Config], code: Code, at_once: int = 1
) -> Iterator[Lent]:
    """One cluster for all of these runs, which starts when the first of them needs it."""
    cpus, gpus = map(max, zip(*(slots_of(own, apart=at_once > 1) for own in configs), strict=True))
    needs = Needs(str(owner.root), max(cpus, 1), gpus, code, owner.is_lost, at_once)
    provider = choose_provider(configs[0], needs)
    try:
        yield Lent(provider, needs.stop_flag)
    finally:
        provider.release()


class Workers:
    """`cluster` is one that is shared with other runs. By default the config chooses.

    With a number of `evaluators`, there are that many collectors and no learner.
    """

    def __init__(
        self,
        config: Config,
        storage: Storage,
        factory: EnvFactory,
        cluster: Provider | None = None,
        *,
        code: Code,
        watched: Sequence[NamedPath] = (),
        evaluators: int | None = None,
        apart: bool = False,
    ) -> None:
        self._config, self._storage, self.factory = config, storage, factory
        self.faults, self._learns = config.faults, evaluators is None
        self._size = max(config.rollout.workers, int(apart)) if evaluators is None else evaluators
        self._learner_count, self._caller = (
            max(config.learner.workers, int(apart)),
            Caller.here(code),
        )
        self._cpus, self._gpus = _slots(config, self._size, self._learner_count * self._learns)
        self._is_apart = apart
        self._watched = watched
        self.resolved: Resolved = {}
        self._shared, self._provider = cluster, cluster
        self.stop_flag = cluster.stop_flag if isinstance(cluster, Lent) else StopFlag()
        self._collectors: RoleGroup[CollectorRole] | None = None
        self._learners: RoleGroup[LearnerRole] | None = None
        self.collectors = Handle(self, self._collector_group, "collect_seconds")
        self.evaluators = Handle(self, self._collector_group, "evaluate_seconds")
        self.learners = Handle(self, self._learner_group, "train_seconds")

    def provision(self) -> None:
        if self._collectors:
            return
        with guarding(self, "provision_seconds", always_dismiss=True):
            if self._cpus:  # Otherwise every role runs in this process.
                storage, caller = self._storage, self._caller
                needs = Needs(
                    str(storage.root), self._cpus, self._gpus, caller.code, storage.is_lost
                )
                self._provider = self._provider or choose_provider(self._config, needs)
                self._provider.connect()
                if not EMBEDDED.running:  # Its one node is this machine.
                    check_nodes(
                        storage, self.factory, caller, self.faults.provision_seconds, self.stop_flag
                    )
            self._build()

    def dismiss(self) -> None:
        groups, self._collectors, self._learners = (self._collectors, self._learners), None, None
        self.collectors.forget_early()
        for group in groups:
            if group:
                group.close()

    def reconfigure(self, config: Config) -> None:
        """The next call builds workers with other steering settings."""
        self.collectors.wait_for_early()
        self.dismiss()
        self._config = config

    def release(self, *, gently: bool = False) -> None:
        """End the workers and give up the cluster. `gently` lets environments close first."""
        try:
            if gently and self._collectors:
                with contextlib.suppress(Error):
                    self._collectors.all(lambda collector: collector.close(), CLOSE_SECONDS)
            self.dismiss()
        finally:
            provider, self._provider = self._provider, self._shared
            if provider:
                provider.release()

    def _collector_group(self) -> RoleGroup[CollectorRole]:
        self.provision()
        assert self._collectors
        return self._collectors

    def _learner_group(self) -> RoleGroup[LearnerRole]:
        self.provision()
        assert self._learners
        return self._learners

    def _build(self) -> None:
        config, use_gpu = self._config, self._wants_gpus()
        # The two roles take turns, so they share slots. One on a GPU reserves that alone.
        cpus = fast = RayResourcePool([1] * max(self._cpus, 1), timeout=_PLACEMENT_SECONDS)
        if use_gpu:
            fast = RayResourcePool(
                [1] * self._gpus, True, cpus_per_process=0, timeout=_PLACEMENT_SECONDS
            )
        cpus.stop_flag = fast.stop_flag = self.stop_flag
        may_use_gpu = use_gpu or (not self._gpus and config.learner.device != "cpu")
        given = Assignment(
            config,
            self._storage,
            self.factory,
            may_use_gpu,
            secrets.token_hex(32),
            self.resolved,
            self._watched,
        )
        pool = fast if agent_for(config).is_large else cpus
        # Beside other runs, a second process would import torch on a core that is not this run's.
        is_shared = self._is_apart and self._cpus == 1 and not (use_gpu or config.rollout.overlap)
        shared = self._processes("member", cpus, 1) if is_shared else None
        # Not waited for until both have begun, so that all workers import torch at the same time.
        self._collectors = self._group("collector", pool, self._size, shared)
        starting = {**self._collectors.begin(make_collector, given)}
        if self._learns:
            self._learners = self._group("learner", fast, self._learner_count, shared)
            starting |= self._learners.begin(make_learner, given)
        wait_for(starting, self.faults.provision_seconds, self.stop_flag)

    def _group(
        self, name: str, pool: RayResourcePool, size: int, shared: RayWorkerGroup | None
    ) -> RoleGroup[RoleT]:
        if not size:
            return LocalGroup(name)
        return RemoteGroup(name, shared or self._processes(name, pool, size), self.stop_flag)

    def _processes(self, name: str, pool: RayResourcePool, size: int) -> RayWorkerGroup:
        caller = self._caller
        if EMBEDDED.running:
            # Our own Ray may have started before a secret was set. Other clusters are sent none.
            variables = secret_names(self._config.model_dump(mode="json"))
            values = {variable: read_secret(variable) for variable in variables}
            caller = dataclasses.replace(caller, variables=values)
        worker = RayClassWithInitArgs(RoleWorker, caller)
        timeout = self.faults.provision_seconds
        return RayWorkerGroup(pool, worker, name, world_size=size, timeout=timeout)

    def _wants_gpus(self) -> bool:
        device, needed = self._config.learner.device, self._gpus
        if not needed or device == "cpu":
            return False
        available = gpu_count()
        if available < needed and device == "cuda":
            raise InputError(
                f"learner.device is cuda, which needs a GPU for each of {needed} workers, but "
                f"the cluster has {available}; set learner.device=cpu or use a cluster with GPUs"
            )
        return available >= needed
