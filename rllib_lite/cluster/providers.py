"""Where a run's Ray comes from."""

from pathlib import Path
from typing import Protocol

from rllib_lite.cluster.attached import AttachedRay
from rllib_lite.cluster.connecting import is_connected
from rllib_lite.cluster.embedded import EMBEDDED, usable_cores
from rllib_lite.cluster.kuberay import KubeRay, manifest
from rllib_lite.config import Config
from rllib_lite.errors import InputError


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

    def __init__(self, owner: Provider) -> None:
        self._owner = owner

    def connect(self) -> None:
        self._owner.connect()


def choose_provider(config: Config, run_dir: Path, slots: int, gpu_slots: int) -> Provider:
    """`slots` is how many processes will each reserve a CPU, and `gpu_slots` could use a GPU."""
    cluster = config.cluster
    if is_connected():
        if cluster.kuberay or cluster.address not in (None, "auto", _connected_address()):
            raise InputError(
                "the config names a cluster, but this process is connected to another Ray "
                "already; call ray.shutdown() first, or leave the cluster out of the config"
            )
        return CallersRay()
    if cluster.address:
        return AttachedRay(cluster.address)
    if cluster.kuberay:
        gpus = cluster.gpus or gpu_slots * (config.learner.device == "cuda")
        body = manifest(cluster.kuberay, run_dir, cluster.cpus or slots, gpus)
        return KubeRay(cluster.kuberay, body, config.faults.provision_seconds)
    # Ray's CPUs are only a count: more workers than cores suit environments that mostly wait.
    return OwnRay(cluster.cpus or max(slots, usable_cores()), cluster.gpus)


def _connected_address() -> str:
    import ray

    return ray.get_runtime_context().gcs_address
