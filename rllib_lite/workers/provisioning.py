"""Building a run's collectors and learners, and the Ray cluster that they run on.

`Workers` builds them when a stage first needs them, and again after any loss. `placement.py` says
where. Ray is started only if a role runs on it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rllib_lite.arguments.placeholders import read_secret, secret_names
from rllib_lite.cluster import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.nodes import cpu_count, free_cpu_count, gpu_count
from rllib_lite.cluster.providers import Needs, Provider, SharedCluster, choose_provider
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import Error, InputError
from rllib_lite.storage import Storage
from rllib_lite.storage.records import Resolved
from rllib_lite.user_code.modules import Code
from rllib_lite.user_code.named_files import NamedPath
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.handles import Handle, guarding
from rllib_lite.workers.hosts.base import CLOSE_SECONDS, Pending, RoleGroup, WorkerProcess
from rllib_lite.workers.hosts.child_process import ChildProcess
from rllib_lite.workers.hosts.flow_process import LocalGroup
from rllib_lite.workers.hosts.ray_actors import RemoteGroup
from rllib_lite.workers.hosts.worker_process import ProcessGroup, begin_roles
from rllib_lite.workers.placement import Placement, choose_placement
from rllib_lite.workers.preflight import check_nodes
from rllib_lite.workers.roles import (
    Caller,
    MakeRole,
    RoleT,
    RoleWorker,
    make_collector,
    make_learner,
)

if TYPE_CHECKING:
    from rllib_lite.workers.collector import CollectorRole
    from rllib_lite.workers.learner import LearnerRole

_Group = LocalGroup[RoleT] | RemoteGroup[RoleT]
_PLACEMENT_SECONDS = 10
"""How long to wait for the cluster to have CPUs and GPUs free."""


class Reservation(NamedTuple):
    """What one run takes from the cluster. Its two roles take turns, and by default share it."""

    cpus: int
    """The CPUs that the run reserves."""
    gpus: int
    """The GPUs that the run could use, if the cluster has them."""


def reservation_of(config: Config, *, apart: bool) -> Reservation:
    """The least that a training run takes. `apart` keeps every role out of the flow's process."""
    placement = choose_placement(config, apart=apart)
    return _reservation(config, placement)


def _reservation(config: Config, placement: Placement) -> Reservation:
    cpus = max(placement.collectors, placement.learners)
    if not agent_for(config).is_large:  # Only a large model's collectors use a GPU.
        return Reservation(cpus, gpus=placement.learners)
    if config.rollout.gpus == "own":
        return Reservation(cpus, gpus=placement.collectors + placement.learners)
    return Reservation(cpus, gpus=cpus)


@contextlib.contextmanager
def shared_cluster(
    owner: Storage, configs: Sequence[Config], code: Code, at_once: int = 1
) -> Iterator[SharedCluster]:
    """One cluster for several runs, which starts when the first of them needs it.

    Args:
        owner: The folder of the sweep or the job that the runs belong to.
        configs: The runs' configs. The first says where the cluster comes from.
        code: The user's modules, for nodes that lack them.
        at_once: How many of the runs may go on at the same time.
    """
    reservations = [reservation_of(config, apart=at_once > 1) for config in configs]
    cpus = max(reservation.cpus for reservation in reservations)
    gpus = max(reservation.gpus for reservation in reservations)
    needs = Needs(str(owner.root), max(cpus, 1), gpus, code, owner.is_lost, at_once)
    provider = choose_provider(configs[0], needs)
    try:
        yield SharedCluster(provider, needs.stop_flag)
    finally:
        provider.release()


class Workers:
    """A run's workers, which stages call through `collectors`, `evaluators` and `learners`.

    The evaluators are the collectors under another deadline. Nothing starts before the first call.

    Args:
        config: The run's settings.
        storage: The run directory.
        factory: Makes the environments.
        placement: Where the roles run.
        cluster: A cluster that is shared with other runs. By default the config chooses one.
        code: The user's modules, for nodes that lack them.
        watched: The paths among the user's arguments, which are watched for writes.
        has_learner: False for a job that only evaluates.
        apart: Whether other runs go on beside this one, which then keeps to its own cores.
        launched: A process that the caller has launched already, to be the worker process.
    """

    def __init__(
        self,
        config: Config,
        storage: Storage,
        factory: EnvFactory,
        placement: Placement,
        cluster: Provider | None = None,
        *,
        code: Code,
        watched: Sequence[NamedPath] = (),
        has_learner: bool = True,
        apart: bool = False,
        launched: WorkerProcess | None = None,
    ) -> None:
        self._config = config
        self._storage = storage
        self._caller = Caller.here(code)
        self._watched = watched
        self._is_apart = apart
        self.factory = factory
        self.faults = config.faults
        self.resolved: Resolved = {}
        """What the run's earlier workers chose, such as thread counts. The run keeps it current."""

        self.placement = placement
        self._has_learner = has_learner
        self._launched = launched
        if launched and not placement.in_worker_process:
            launched.close()

        self._shared_cluster = cluster
        self._provider = cluster
        self.stop_flag = cluster.stop_flag if isinstance(cluster, SharedCluster) else StopFlag()
        """Ends every wait for the workers. A parallel sweep sets it on Ctrl-C or Cancel."""

        self._collectors: RoleGroup[CollectorRole] | None = None
        self._learners: RoleGroup[LearnerRole] | None = None
        self._starting: list[Pending] = []
        """What waits for the roles that are still being built."""
        self.collectors = Handle(self, self._collector_group, "collect_seconds")
        self.evaluators = Handle(self, self._collector_group, "evaluate_seconds")
        self.learners = Handle(self, self._learner_group, "train_seconds")

    @property
    def collector_count(self) -> int:
        """The number of collectors that share out each round, wherever they run."""
        return max(self.placement.collectors, 1)

    @property
    def have_started(self) -> bool:
        """Whether there are workers, ready or not."""
        return self._collectors is not None

    def start(self) -> None:
        """Connect to the cluster and have the workers start, unless they are there."""
        if self.have_started:
            return
        with guarding(self, "provision_seconds", always_dismiss=True):
            if self.placement.in_worker_process:
                self._start_worker_process()
                return
            if self.placement.uses_ray:
                self._connect()
            self._start_groups()

    def provision(self) -> None:
        """Like `start`, but also wait until the workers are ready."""
        self.start()
        while self._starting:
            wait = self._starting.pop(0)
            with guarding(self, "provision_seconds", always_dismiss=True):
                wait()

    def dismiss(self) -> None:
        """End all workers, but keep the cluster. The next call builds new ones."""
        groups = (self._collectors, self._learners)
        self._collectors = None
        self._learners = None
        self._starting = []
        self.collectors.forget_early()
        for group in groups:
            if group:
                group.close()

    def reconfigure(self, config: Config) -> None:
        """End the workers, so that the next call builds them with `config`'s steering settings."""
        self.collectors.wait_for_early()
        self.dismiss()
        self._config = config

    def release(self, *, gently: bool = False) -> None:
        """End the workers and give up the cluster. `gently` lets environments close first."""
        try:
            if gently and self._collectors:
                with contextlib.suppress(Error):
                    self._collectors.run(lambda collector: collector.close(), CLOSE_SECONDS)
            self.dismiss()
        finally:
            provider = self._provider
            self._provider = self._shared_cluster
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

    def _connect(self) -> None:
        storage = self._storage
        if not self._provider:
            cpus, gpus = _reservation(self._config, self.placement)
            needs = Needs(str(storage.root), cpus, gpus, self._caller.code, storage.is_lost)
            self._provider = choose_provider(self._config, needs)
        self._provider.connect()
        if not EMBEDDED.running:  # The embedded cluster's one node is this machine.
            timeout = self.faults.provision_seconds
            check_nodes(storage, self.factory, self._caller, timeout, self.stop_flag)
        if self.placement.is_estimate:
            room = cpu_count() if EMBEDDED.running else free_cpu_count()
            collectors = min(self.placement.collectors, max(room, 1))
            self.placement = self.placement._replace(collectors=collectors, is_estimate=False)

    def _assignment(self, may_use_gpu: bool) -> Assignment:
        """What the roles are given. In its config, `rollout.workers` is a number."""
        config = self._config
        rollout = config.rollout.model_copy(update={"workers": self.collector_count})
        return Assignment(
            config=config.model_copy(update={"rollout": rollout}),
            storage=self._storage,
            factory=self.factory,
            may_use_gpu=may_use_gpu,
            key=secrets.token_hex(32),
            resolved=self.resolved,
            watched=self._watched,
            # By the settings, since auto may as well put all environments into one process.
            has_single_env=config.rollout.envs == config.rollout.collectors,
        )

    def _start_worker_process(self) -> None:
        process = self._launched or ChildProcess()
        self._launched = None
        roles: dict[str, MakeRole[Any]] = {"collector": make_collector}
        self._collectors = ProcessGroup("collector", process)
        if self._has_learner:
            roles["learner"] = make_learner
            self._learners = ProcessGroup("learner", process)
        # The process may have been launched before the user's code set a variable.
        caller = dataclasses.replace(self._caller, variables=dict(os.environ))
        # In case torch finds a GPU that `choose_placement` could not see.
        may_use_gpu = self._config.learner.device != "cpu" and self._config.cluster.gpus != 0
        assignment = self._assignment(may_use_gpu)
        self._starting = [begin_roles(process, roles, caller, assignment, self.stop_flag)]

    def _start_groups(self) -> None:
        """Start each role on Ray or in this process, as the placement has it."""
        config = self._config
        reserved = _reservation(config, self.placement)
        reserves_gpus = self._can_reserve_gpus(reserved.gpus)
        cpu_pool = self._pool(reserved.cpus, use_gpu=False)
        collector_pool = cpu_pool
        learner_pool = cpu_pool
        if reserves_gpus:
            collector_pool, learner_pool = self._pools_with_gpus(reserved, cpu_pool)

        # A role in this process needs no reservation to use a GPU.
        may_use_local_gpu = not reserved.gpus and config.learner.device != "cpu"
        assignment = self._assignment(may_use_gpu=reserves_gpus or may_use_local_gpu)

        # Each further process takes seconds to import torch, and beside other runs it does so on
        # a core that is not this run's. So the learner joins the first collector, where it may.
        shared_processes = None
        has_one_core = self._is_apart and reserved.cpus == 1
        may_join = has_one_core or self.placement.learner_joins_collector
        if may_join and not reserves_gpus and not config.rollout.overlap:
            name = "member" if self._is_apart else "collector"
            shared_processes = self._start_processes(name, cpu_pool, self.placement.collectors)

        # Not waited for until both have begun, so that all workers import torch at the same time.
        collectors: _Group[CollectorRole] = self._group(
            "collector", collector_pool, self.placement.collectors, shared_processes
        )
        self._collectors = collectors
        self._starting = [collectors.begin(make_collector, assignment)]
        if self._has_learner:
            learners: _Group[LearnerRole] = self._group(
                "learner", learner_pool, self.placement.learners, shared_processes
            )
            self._learners = learners
            self._starting.append(learners.begin(make_learner, assignment))

    def _pools_with_gpus(
        self, reserved: Reservation, cpu_pool: RayResourcePool
    ) -> tuple[RayResourcePool, RayResourcePool]:
        """The pool of the collectors and that of the learners, if there are GPUs for all."""
        if not agent_for(self._config).is_large:
            return cpu_pool, self._pool(reserved.gpus, use_gpu=True)
        if self._config.rollout.gpus == "own":
            collector_pool = self._pool(self.placement.collectors, use_gpu=True)
            return collector_pool, self._pool(self.placement.learners, use_gpu=True)
        shared_pool = self._pool(reserved.gpus, use_gpu=True)
        return shared_pool, shared_pool

    def _pool(self, processes: int, *, use_gpu: bool) -> RayResourcePool:
        """A GPU or a CPU for each process, on any nodes. It is reserved when a group uses it."""
        pool = RayResourcePool(
            [1] * max(processes, 1),
            use_gpu,
            cpus_per_process=0 if use_gpu else 1,
            timeout=_PLACEMENT_SECONDS,
        )
        pool.stop_flag = self.stop_flag
        return pool

    def _group(
        self, name: str, pool: RayResourcePool, size: int, shared_processes: RayWorkerGroup | None
    ) -> _Group[RoleT]:
        if not size:
            return LocalGroup(name)
        processes = shared_processes or self._start_processes(name, pool, size)
        return RemoteGroup(name, processes, size, self.stop_flag)

    def _start_processes(self, name: str, pool: RayResourcePool, size: int) -> RayWorkerGroup:
        caller = self._caller
        if EMBEDDED.running:
            # Our own Ray may have started before a secret was set. Other clusters are sent none.
            variables = secret_names(self._config.model_dump(mode="json"))
            values = {variable: read_secret(variable) for variable in variables}
            caller = dataclasses.replace(caller, variables=values)
        worker = RayClassWithInitArgs(RoleWorker, caller)
        timeout = self.faults.provision_seconds
        return RayWorkerGroup(pool, worker, name, world_size=size, timeout=timeout)

    def _can_reserve_gpus(self, needed: int) -> bool:
        """Whether the `needed` GPUs are wanted and there. Raises if they are demanded, and not."""
        device = self._config.learner.device
        if not needed or device == "cpu":
            return False
        available = gpu_count()
        if available < needed and device == "cuda":
            raise InputError(
                f"learner.device is cuda, which needs a GPU for each of {needed} workers, but "
                f"the cluster has {available}; set learner.device=cpu or use a cluster with GPUs"
            )
        return available >= needed
