"""A Ray cluster of this process's own: on loopback, behind a token, and silent to the outside."""

import atexit
import contextlib
import math
import os
import secrets
import shutil
import site
import tempfile
from pathlib import Path

from rllib_lite.cluster.connecting import environment, init, is_connected, shutdown
from rllib_lite.errors import ClusterError

# Only references pass through the object store; its default is 30% of the machine's memory.
_OBJECT_STORE_BYTES = 512 * 2**20
# Socket paths are capped at 107 bytes, and Ray adds up to 64 to its folder's.
_LONGEST_TEMP_ROOT = 22


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of its host's cores, and is held to a quota of their time."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (
                int(word) for own in files for word in (cgroup / own).read_text().split()
            )
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


class EmbeddedRay:
    """A process has one connection to Ray, so there is one of these: `EMBEDDED`."""

    def __init__(self) -> None:
        self._undo: contextlib.ExitStack | None = None
        # Ray keeps the first token that it sees for the life of the process.
        self._token = secrets.token_hex(32)

    @property
    def running(self) -> bool:
        return self._undo is not None

    def start(self, cpus: int | None = None, gpus: int | None = None) -> None:
        """Start the cluster unless it is up. One that was lost is replaced."""
        if self.running and not self._lost():
            return
        self.stop()
        self._undo = undo = contextlib.ExitStack()
        try:
            root = tempfile.gettempdir()
            folder = tempfile.mkdtemp(
                "", "rl-", root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp"
            )
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            token = os.environ.get("RAY_AUTH_TOKEN", self._token)
            undo.enter_context(environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}))
            self._init(Path(folder), cpus, gpus, undo)
        except BaseException:
            self.stop()
            raise

    def _init(
        self, folder: Path, cpus: int | None, gpus: int | None, undo: contextlib.ExitStack
    ) -> None:
        import ray  # noqa: F401

        undo.callback(shutdown)
        # After importing Ray, so that this runs before Ray's own exit handler.
        atexit.register(self.stop)
        undo.callback(atexit.unregister, self.stop)
        # Ray's head asks cloud metadata addresses who it is, even with usage statistics off,
        # unless this file is in its home. So it gets a home of its own, and workers the real one.
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        for_daemons = {
            "HOME": str(folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "AUTOSCALER_UPDATE_INTERVAL_S": "3600",  # This cluster never grows.
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
        }
        for_workers = {"env_vars": {"HOME": str(Path.home())}}
        with environment(for_daemons):
            init(
                "local",
                loopback=True,
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                runtime_env=for_workers,
                _temp_dir=str(folder),
            )

    def check(self) -> None:
        """Raise if the cluster died. Calls on a dead one would wait for their deadline."""
        if self.running and (lost := self._lost()):
            raise ClusterError(f"the embedded Ray was lost: its {lost} ended")

    def reachable(self) -> bool:
        """Whether a call to Ray, embedded or not, can be expected to return."""
        return is_connected() and not (self.running and self._lost())

    def _lost(self) -> str | None:
        from ray._private import worker

        if not is_connected() or worker._global_node is None:
            return "connection"
        dead = {name for name, _ in worker._global_node.dead_processes()}
        return next((name for name in ("gcs_server", "raylet") if name in dead), None)

    def stop(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo.close()


EMBEDDED = EmbeddedRay()
