"""Where a run's Ray comes from."""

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
    folder: str
    """Of the run, job or sweep that the cluster is for."""
    cpus: int
    gpus: int
    """How many processes of one run reserve a CPU, and how many could use a GPU."""
    code: Code
    is_lost: Callable[[], bool]
    """Whether another process has taken the folder over, and with it the cluster."""
    at_once: int = 1
    stop_flag: StopFlag = field(default_factory=StopFlag)


class Provider(Protocol):
    def connect(self) -> None:
        """Make the cluster ready. Called again, it finds the same one, or replaces a lost one."""

    def release(self) -> None:
        """Undo what `connect` did, and nothing else."""


class CallersRay:
    """A Ray that the calling program is connected to already."""

    def connect(self) -> None:
        pass

    def release(self) -> None:
        pass


class OwnRay:
    def __init__(self, cpus: int, gpus: int | None) -> None:
        self._cpus, self._gpus = cpus, gpus

    def connect(self) -> None:
        EMBEDDED.start(self._cpus, self._gpus)

    def release(self) -> None:
        EMBEDDED.stop()


class Lent(CallersRay):
    """Another's cluster, which a run may bring up or replace but does not release."""

    def __init__(self, owner: Provider, stop_flag: StopFlag) -> None:
        self.stop_flag = stop_flag
        self._owner, self._connecting = owner, threading.Lock()

    def connect(self) -> None:
        with self._connecting:
            self.stop_flag.check()
            self._owner.connect()


def choose_provider(config: Config, needs: Needs) -> Provider:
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
        gpus = cluster.gpus or needs.gpus * needs.at_once * (config.learner.device == "cuda")
        body = manifest(
            cluster.kuberay, needs.folder, cluster.cpus or needs.cpus * needs.at_once, gpus
        )
        return KubeRay(
            cluster.kuberay,
            body,
            config.faults.provision_seconds,
            needs.code,
            needs.is_lost,
            needs.stop_flag,
        )
    # Ray's CPUs are only a count: more workers than cores suit environments that mostly wait.
    return OwnRay(cluster.cpus or max(needs.cpus, usable_cores()), cluster.gpus)


def _connected_address() -> str:
    import ray

    return ray.get_runtime_context().gcs_address
