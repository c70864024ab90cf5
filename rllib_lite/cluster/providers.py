"""Choosing where a run's Ray cluster comes from.

It is the one that the calling program is connected to, the one at `cluster.address`, a new one on
Kubernetes, or else an embedded one on this machine. Each kind is a `Provider`.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rllib_lite.cluster.attached import AttachedRay
from rllib_lite.cluster.connecting import is_connected
from rllib_lite.cluster.embedded import EMBEDDED, usable_cores
from rllib_lite.cluster.kuberay import KubeRay
from rllib_lite.cluster.manifests import manifest
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.config import Config
from rllib_lite.errors import InputError
from rllib_lite.user_code.modules import Code


@dataclass(frozen=True)
class Needs:
    """What a run, a job or a sweep needs of its cluster."""

    folder: str
    """The folder of the run, job or sweep that the cluster is for."""
    cpus: int
    """How many processes of one run reserve a CPU."""
    gpus: int
    """How many processes of one run could use a GPU."""
    code: Code
    """The user's modules, for nodes that lack them."""
    is_lost: Callable[[], bool]
    """Whether another process has taken the folder over, and with it the cluster."""
    at_once: int = 1
    """How many runs use the cluster at the same time."""
    stop_flag: StopFlag = field(default_factory=StopFlag)
    """Interrupts the wait for the cluster to be ready."""


class Provider(Protocol):
    """A source of a Ray cluster for this process."""

    def connect(self) -> None:
        """Make the cluster ready. Called again, it finds the same one, or replaces a lost one."""

    def release(self) -> None:
        """Undo what `connect` did, and nothing else."""


class CallersRay:
    """A Ray that the calling program is connected to already."""

    def connect(self) -> None:
        """Do nothing: the caller has connected."""

    def release(self) -> None:
        """Do nothing: the connection is the caller's."""


class OwnRay:
    """The embedded Ray, offering `cpus` and `gpus`. With None, Ray counts the machine's GPUs."""

    def __init__(self, cpus: int, gpus: int | None) -> None:
        self._cpus = cpus
        self._gpus = gpus

    def connect(self) -> None:
        """Start the embedded cluster, unless it is up."""
        EMBEDDED.start(self._cpus, self._gpus)

    def release(self) -> None:
        """Stop the embedded cluster."""
        EMBEDDED.stop()


class SharedCluster:
    """The cluster of a sweep or a job, as each of its runs sees it.

    A run may bring it up or replace it through `owner`, but does not release it. Setting
    `stop_flag` interrupts all the runs, wherever they wait for the cluster or for their workers.
    """

    def __init__(self, owner: Provider, stop_flag: StopFlag) -> None:
        self._owner = owner
        self._connecting = threading.Lock()
        self.stop_flag = stop_flag

    def connect(self) -> None:
        """Have the owner connect, for one run at a time."""
        with self._connecting:
            self.stop_flag.check()
            self._owner.connect()

    def release(self) -> None:
        """Do nothing: other runs may still need the cluster."""


def is_on_a_cluster(config: Config) -> bool:
    """Whether the run has another Ray than an embedded one, which may be on other machines."""
    is_callers = is_connected() and not EMBEDDED.running
    return bool(config.cluster.address or config.cluster.kuberay or is_callers)


def choose_provider(config: Config, needs: Needs) -> Provider:
    """The provider that `config.cluster` asks for. Nothing is started yet."""
    cluster = config.cluster
    if is_connected():
        if cluster.kuberay or cluster.address not in (None, "auto", _connected_address()):
            raise InputError(
                "the config names a cluster, but this process is connected to another Ray "
                "already; call ray.shutdown() first, or leave the cluster out of the config"
            )
        return CallersRay()
    if cluster.address:
        return AttachedRay(cluster.address, needs.code)
    if cluster.kuberay:
        cpus = cluster.cpus or needs.cpus * needs.at_once
        gpus = cluster.gpus or 0
        if not gpus and config.learner.device == "cuda":
            gpus = needs.gpus * needs.at_once
        body = manifest(cluster.kuberay, needs.folder, cpus, gpus)
        timeout = config.faults.provision_seconds
        return KubeRay(cluster.kuberay, body, timeout, needs.code, needs.is_lost, needs.stop_flag)
    # Ray's CPUs are only a count: more workers than cores suit environments that mostly wait.
    return OwnRay(cluster.cpus or max(needs.cpus, usable_cores()), cluster.gpus)


def _connected_address() -> str:
    import ray

    return ray.get_runtime_context().gcs_address
