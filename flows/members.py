"""Training the many runs of a sweep or a search as subflows, on one cluster.

Each such run is a member. `jobs/side_by_side.py` runs several at a time.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from prefect import get_run_logger

from rllib_lite.cluster.embedded import usable_cores
from rllib_lite.cluster.nodes import cpu_count, gpu_count
from rllib_lite.cluster.providers import SharedCluster
from rllib_lite.config import Config
from rllib_lite.errors import InputError, LeaseLostError
from rllib_lite.flows.training import train_open_run
from rllib_lite.hosting.messages import warnings_shown
from rllib_lite.hosting.server import is_our_server
from rllib_lite.hosting.supervision import in_subflow, obeying_the_ui
from rllib_lite.jobs.side_by_side import Room, side_by_side
from rllib_lite.jobs.sweeps import Member
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stopping import EarlyStopping
from rllib_lite.storage import Storage
from rllib_lite.storage.places import Place, inside, runs_folder
from rllib_lite.user_code.modules import Code
from rllib_lite.workers.hosts.forks import Fork, LoadedProcesses
from rllib_lite.workers.provisioning import reservation_of, shared_cluster

T = TypeVar("T")
_log = logging.getLogger(__name__)
_MOST_AT_ONCE = 256


class MemberTrainer:
    """Trains members, up to `parallel` at a time. `training_members` makes it."""

    def __init__(
        self, storage: Storage, cluster: SharedCluster, loaded: LoadedProcesses, parallel: int
    ) -> None:
        self._storage = storage
        self._cluster = cluster
        self._loaded = loaded
        self._parallel = parallel
        self._has_warned_of_room = False
        self._shared_results: dict[str, bytes] = {}
        self.has_trained = False
        """Whether any member had something left to do."""

    def run_all(self, jobs: Sequence[tuple[Callable[[], T], Config]]) -> list[T]:
        """Call the functions in `jobs`, and return their results in that order.

        They begin in that order too. Beside each is the config by which room is reserved for it.
        """
        if self._parallel == 1 or not jobs:
            return [job() for job, _ in jobs]
        room = self._room_for([config for _, config in jobs])
        sized_jobs = [(job, _needs(config, room)) for job, config in jobs]
        most_that_fit = room.cpus // min(needs.cpus for _, needs in sized_jobs)
        if most_that_fit < min(room.runs, len(jobs)) and not self._has_warned_of_room:
            self._has_warned_of_room = True
            _log.warning(
                "The %d CPUs hold %d runs at a time. For more, raise cluster.cpus.",
                room.cpus,
                most_that_fit,
            )
        return side_by_side(sized_jobs, room, self._cluster.stop_flag)

    def train(
        self,
        member: Member,
        name: str,
        *,
        apart: bool = False,
        early_stopping: EarlyStopping | None = None,
    ) -> None:
        """Train `member` as a subflow with the Run Name `name`, unless it has nothing left to do.

        `apart` places its workers as if it ran beside others, even if it does not.
        """
        self.check_stop()
        if member.is_done:
            return
        # Members in one process would share its random generators, so parallel ones stay out of it.
        apart = apart or self._parallel > 1
        opened = open_run(
            member.config,
            member.run_dir,
            cluster=self._cluster,
            apart=apart,
            launched=Fork(self._loaded),
        )
        with opened as run, in_subflow():
            if not run.is_over:
                self.has_trained = True
                run.early_stopping = early_stopping
                run.shared_results = self._shared_results
                train_open_run(run, name=name)

    def check_stop(self) -> None:
        """Raise if the flow has been interrupted, or another process has taken its folder over."""
        self._cluster.stop_flag.check()
        if self._storage.is_lost():
            root = self._storage.root
            raise LeaseLostError(f"another process has taken {root} over, so this one stops")

    def check_cluster(self, config: Config) -> None:
        """Raise if `config` needs Ray, and the cluster cannot be reached."""
        if _uses_ray(config):
            self._cluster.connect()

    def _room_for(self, configs: Sequence[Config]) -> Room:
        if not any(_uses_ray(config) for config in configs):
            return Room(self._parallel, configs[0].cluster.cpus or usable_cores(), 0)
        get_run_logger().info("Starting Ray, which the runs share.")
        self._cluster.connect()
        return Room(self._parallel, cpu_count(), gpu_count())


@contextlib.contextmanager
def training_members(
    storage: Storage, configs: Sequence[Config], code: Code, parallel: int
) -> Iterator[MemberTrainer]:
    """Hold the folder `storage`, obey the UI, and yield the trainer of the members in that folder.

    Args:
        storage: The folder of the sweep or the search.
        configs: The members' configs, which say how large a cluster they need.
        code: The user's modules, for nodes that lack them.
        parallel: The most members that run at a time.
    """
    with (
        storage.hold(),
        warnings_shown(),
        shared_cluster(storage, configs, code, parallel) as cluster,
        LoadedProcesses() as loaded,
        obeying_the_ui(cluster.stop_flag),
    ):
        yield MemberTrainer(storage, cluster, loaded, parallel)


def check_parallel(parallel: int) -> None:
    """Refuse a number of members at a time that is out of range."""
    if not 1 <= parallel <= _MOST_AT_ONCE:
        raise InputError(f"parallel is {parallel}; give 1 to {_MOST_AT_ONCE}")


def announce(news: str) -> None:
    """Say `news` in the terminal, and in the log of the current flow run."""
    _log.info("%s", news, extra={"news": True})
    get_run_logger().info("%s", news)


def is_served(folder: Place) -> bool:
    """Whether the Prefect server can show the reports in `folder`."""
    return is_our_server() and inside(folder.resolve(), runs_folder().resolve()) is not None


def _uses_ray(config: Config) -> bool:
    return reservation_of(config, apart=True).cpus > 0


def _needs(config: Config, room: Room) -> Room:
    """What one member takes of `room`. It takes no GPU unless there are enough for it."""
    cpus, gpus = reservation_of(config, apart=True)
    if config.learner.device == "cpu" or gpus > room.gpus:
        gpus = 0
    return Room(1, max(cpus, 1), gpus)
