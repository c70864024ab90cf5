"""A Ray cluster of this process's own: on loopback, behind a token, and silent to the outside.

A run uses it when its config names no other cluster, and the process is not already connected to
Ray. The whole of it runs on this machine, and it ends with the process that started it.
"""

import atexit
import contextlib
import math
import os
import secrets
import shutil
import site
import tempfile
from pathlib import Path

import psutil

from rllib_lite.cluster.connecting import environment, init, is_connected, shutdown
from rllib_lite.errors import ClusterError

# A run's calls do not pass through the object store; its default is 30% of the machine's memory.
_OBJECT_STORE_BYTES = 512 * 2**20
_INLINE_BYTES = 128 * 2**20
"""Arguments and results up to this size travel inside the call, and not only up to 100 KiB. Larger
ones go through the object store, and Ray ends a process that touches that of a dead raylet."""
# Socket paths are capped at 107 bytes, and Ray adds up to 64 to its folder's.
_LONGEST_TEMP_ROOT = 22
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
"""The files that hold a container's memory limit, under cgroup v2 and v1."""


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """How many cores this process can keep busy.

    A container sees all of its host's cores, but is held to a quota of their time, which is read
    from the folder `cgroup`.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # cgroup v2 has the quota and its period in one file, and v1 in two.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def machine_memory() -> int:
    """Return this machine's memory in bytes, or its container's limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _processes_of(home: Path) -> list[psutil.Process]:
    """The daemons that were started with the temporary folder `home` as HOME, and their workers.

    They are not looked for among our descendants alone, since Ray's agents outlive their parent.
    """
    family = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == str(home):
                family += [process, *process.children()]
    return family


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _shut_down(home: Path) -> None:
    """End the cluster whose daemons were started with the temporary folder `home` as HOME.

    After an interrupted start, Ray's agents would outlive its shutdown by up to a minute.
    """
    family = _processes_of(home)
    shutdown()
    _kill(family)


class EmbeddedRay:
    """The embedded cluster. A process has one connection to Ray, so use `EMBEDDED`."""

    def __init__(self) -> None:
        self._undo: contextlib.ExitStack | None = None
        """The steps that stop the cluster, or None if it is not started."""
        self._folder: Path | None = None
        """The temporary folder of the cluster that was started last."""
        # Ray keeps the first token that it sees for the life of the process.
        self._token = secrets.token_hex(32)

    @property
    def running(self) -> bool:
        """Whether the cluster has been started and not stopped. It may have died since."""
        return self._undo is not None

    def start(self, cpus: int | None = None, gpus: int | None = None) -> None:
        """Start the cluster unless it is up. One that was lost is replaced.

        `cpus` and `gpus` are the numbers that Ray offers. By default it counts the machine's.
        """
        if self.running and not self._lost_part():
            return
        self.stop()
        undo = contextlib.ExitStack()
        self._undo = undo
        try:
            temp_root = tempfile.gettempdir()
            if len(temp_root) > _LONGEST_TEMP_ROOT:
                temp_root = "/tmp"
            folder = Path(tempfile.mkdtemp(prefix="rl-", dir=temp_root))
            self._folder = folder
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            token = os.environ.get("RAY_AUTH_TOKEN", self._token)
            undo.enter_context(environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}))
            self._init(folder, cpus, gpus, undo)
        except BaseException:
            self.stop()
            raise

    def _init(
        self, folder: Path, cpus: int | None, gpus: int | None, undo: contextlib.ExitStack
    ) -> None:
        import ray  # noqa: F401

        undo.callback(_shut_down, folder)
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
            "RAY_worker_niceness": "0",  # Ray would run our workers at a lower priority.
            # Spare workers, metrics and task events cost CPU time, and nothing here uses them.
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
                _system_config={
                    "max_direct_call_object_size": _INLINE_BYTES,
                    "task_rpc_inlined_bytes_limit": _INLINE_BYTES,
                },
            )

    def check(self) -> None:
        """Raise if the cluster died. Calls on a dead one would wait for their deadline."""
        if not self.running:
            return
        lost_part = self._lost_part()
        if lost_part:
            raise ClusterError(f"the embedded Ray was lost: its {lost_part} ended")

    def reachable(self) -> bool:
        """Whether a call to Ray, embedded or not, can be expected to return."""
        return is_connected() and not (self.running and self._lost_part())

    def stop(self) -> None:
        """End the cluster, if it is started, and remove its temporary folder."""
        undo = self._undo
        self._undo = None
        if undo:
            undo.close()

    def kill(self) -> None:
        """Kill the cluster's processes and remove its folder, just before this process exits.

        Unlike `stop`, it asks nothing of Ray, so it works while another thread is stuck in there.
        """
        if self._folder:
            _kill(_processes_of(self._folder))
            shutil.rmtree(self._folder, ignore_errors=True)

    def _lost_part(self) -> str | None:
        """The name of a vital part of the cluster that has ended, if any has."""
        from ray._private import worker

        if not is_connected() or worker._global_node is None:
            return "connection"
        dead = {name for name, _ in worker._global_node.dead_processes()}
        for name in ("gcs_server", "raylet"):
            if name in dead:
                return name
        return None


EMBEDDED = EmbeddedRay()
