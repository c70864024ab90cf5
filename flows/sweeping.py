"""The sweep flow: a grid of runs on one cluster, and a report that compares them.

Each run is a member of the sweep, and a subflow. `jobs/sweeps.py` makes the members from the grid,
and `jobs/side_by_side.py` runs several at a time.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prefect import get_run_logger

from rllib_lite.cluster.nodes import cpu_count, gpu_count
from rllib_lite.cluster.providers import SharedCluster
from rllib_lite.config import Config, load_config
from rllib_lite.errors import InputError, LeaseLostError, in_brief
from rllib_lite.flows.training import train_open_run
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.messages import warnings_shown
from rllib_lite.hosting.server import prefect_server
from rllib_lite.hosting.supervision import Cancellation, cancelled, in_subflow, obeying_cancel
from rllib_lite.jobs.side_by_side import Room, side_by_side
from rllib_lite.jobs.sweeps import (
    Grid,
    Member,
    check_any_member_can_train,
    default_sweep_dir,
    members_of,
    points_of,
    report_path,
    sweep_storage,
)
from rllib_lite.pipeline.dependencies import code_for
from rllib_lite.pipeline.opening import open_run
from rllib_lite.reports.artifacts import sweep_summary
from rllib_lite.reports.html_report import write_report
from rllib_lite.storage import Storage
from rllib_lite.storage.places import Location, place
from rllib_lite.tasks.page import publish
from rllib_lite.workers.provisioning import reservation_of, shared_cluster

_log = logging.getLogger(__name__)
_MOST_AT_ONCE = 256


@contextlib.contextmanager
def _prepared(
    config: Config | str,
    grid: Grid | None,
    seeds: list[int],
    sweep_dir: Location | None,
    parallel: int,
) -> Iterator[None]:
    """Refuse a bad folder or grid before a server is started."""
    place(sweep_dir or "")
    points_of(load_config(config), grid or {}, seeds)
    with prefect_server():
        yield


@hosted_flow(_prepared, lambda parameters: f"sweep-{load_config(parameters['config']).name}")
def sweep(
    config: Config | str,
    grid: dict[str, list[Any]] | None = None,
    seeds: tuple[int, ...] = (0, 1, 2),
    sweep_dir: Path | str | None = None,
    parallel: int = 1,
) -> dict[str, Any]:
    """Train every combination of `grid`'s values with every seed, up to `parallel` at a time.

    Finished members are not redone, and one that fails does not stop the others. Returns
    `members`, the number that `failed`, the `winners`, and the path of the `report`.
    """
    return run_sweep(load_config(config), grid or {}, seeds, sweep_dir, parallel)


def run_sweep(
    config: Config, grid: Grid, seeds: tuple[int, ...], named: Location | None, parallel: int = 1
) -> dict[str, Any]:
    """The body of `sweep`, in the current flow run.

    `named` is the folder that the user gave. Sweeps without one share their config's default
    folder, and so their finished members.
    """
    if not 1 <= parallel <= _MOST_AT_ONCE:
        raise InputError(f"parallel is {parallel}; give 1 to {_MOST_AT_ONCE}")
    folder = place(named or default_sweep_dir(config)).absolute()
    storage = sweep_storage(folder)
    with warnings_shown():
        members = members_of(config, grid, seeds, folder)
    check_any_member_can_train(members)
    configs = [member.sized_config for member in members]
    first_seed = configs[0].seed  # The other seeds need the same code.
    code = code_for(member.config for member in members if member.config.seed == first_seed)
    at_once = min(parallel, len(members))
    sharing = shared_cluster(storage, configs, code, at_once)
    try:
        with storage.hold(), warnings_shown(), obeying_cancel(), sharing as cluster:
            results = _Members(members, storage, cluster, at_once).run()
            _stop_if_lost(storage)
            done = [place(result["run_dir"]) for result in results if result["status"] != "failed"]
            report_file = report_path(folder, members, is_shared=not named)
            report = write_report(done, report_file) if done else {}
    except Cancellation:
        return cancelled("Start it again to continue the sweep.")
    summary = {
        "sweep_dir": str(folder),
        "report": report.get("report"),
        "failed": len(results) - len(done),
        "winners": report.get("winners", []),
        "members": results,
    }
    publish("progress", 100.0)
    publish("summary", sweep_summary(summary))
    return summary


class _Members:
    """Trains a sweep's members, up to `parallel` at a time. `storage` is the sweep's folder."""

    def __init__(
        self, members: Sequence[Member], storage: Storage, cluster: SharedCluster, parallel: int
    ) -> None:
        self._members = members
        self._storage = storage
        self._cluster = cluster
        self._parallel = parallel
        self._ended = 0

    def run(self) -> list[dict[str, Any]]:
        """Train every member that is not done, and return each member's result."""
        jobs = [
            partial(self._run_member, number, member)
            for number, member in enumerate(self._members, 1)
        ]
        if self._parallel == 1 or all(member.is_done for member in self._members):
            return [job() for job in jobs]
        self._cluster.connect()
        room = Room(self._parallel, cpu_count(), gpu_count())
        needs = [_needs(member.sized_config, room) for member in self._members]
        most_that_fit = room.cpus // min(need.cpus for need in needs)
        if most_that_fit < min(room.runs, len(jobs)):
            _log.warning(
                "The cluster's %d CPUs hold %d members at a time. For more, raise cluster.cpus.",
                room.cpus,
                most_that_fit,
            )
        return side_by_side(list(zip(jobs, needs, strict=True)), room, self._cluster.stop_flag)

    def _run_member(self, number: int, member: Member) -> dict[str, Any]:
        """Train one member and return its result. Its failure is a result too."""
        self._cluster.stop_flag.check()
        _stop_if_lost(self._storage)
        publish("progress", 100 * self._ended / len(self._members))
        note = f"{number}/{len(self._members)}  {member.label}  seed {member.config.seed}"
        _log.info("%s", note, extra={"news": True})
        get_run_logger().info("member %s", note)
        try:
            if not member.is_done:
                self._train(member)
        except Exception as error:
            _stop_if_lost(self._storage)
            _log.warning(
                "%s failed, and the sweep goes on: %s", member.run_dir.name, in_brief(error)
            )
            return member.result() | {"status": "failed", "reason": in_brief(error)}
        finally:
            self._ended += 1
        return member.result()

    def _train(self, member: Member) -> None:
        # Members in one process would share its random generators, so parallel ones stay out of it.
        apart = self._parallel > 1
        with (
            open_run(member.config, member.run_dir, cluster=self._cluster, apart=apart) as run,
            in_subflow(),
        ):
            train_open_run(run, name=member.run_dir.name)


def _stop_if_lost(storage: Storage) -> None:
    if storage.is_lost():
        raise LeaseLostError(f"another process has taken {storage.root} over, so this one stops")


def _needs(config: Config, room: Room) -> Room:
    """What one member takes of `room`. It takes no GPU unless there are enough for it."""
    cpus, gpus = reservation_of(config, apart=True)
    if config.learner.device == "cpu" or gpus > room.gpus:
        gpus = 0
    return Room(1, cpus, gpus)
