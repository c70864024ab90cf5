"""Where a run's Ray comes from."""

from typing import Protocol

from rllib_lite.cluster.connecting import is_connected
from rllib_lite.cluster.embedded import EMBEDDED, usable_cores
from rllib_lite.config.schema import ClusterConfig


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


def choose_provider(config: ClusterConfig, slots: int) -> Provider:
    """`slots` is how many processes will each reserve a CPU."""
    if is_connected():
        return CallersRay()
    # Ray's CPUs are only a count: more workers than cores suit environments that mostly wait.
    return OwnRay(config.cpus or max(slots, usable_cores()), config.gpus)


def gpu_count() -> int:
    import ray

    return int(ray.cluster_resources().get("GPU", 0))
