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
from rllib_lite.errors import InputError, LeaseLostError, counted, in_brief
from rllib_lite.flows.training import train_open_run
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.messages import warnings_shown
from rllib_lite.hosting.server import is_our_server, prefect_server
from rllib_lite.hosting.supervision import (
    STOPS,
    advice_after,
    completed,
    in_subflow,
    obeying_the_ui,
)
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
from rllib_lite.reports import artifacts, headlines
from rllib_lite.reports.comparing import Setting, find_runs, gather, winners
from rllib_lite.reports.html_report import write_report_on
from rllib_lite.reports.labels import without_sections
from rllib_lite.storage import Storage
from rllib_lite.storage.places import Location, Place, place
from rllib_lite.tasks.page import conclude, progress_shown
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
) -> Any:
    """The body of `sweep`, in the current flow run. Returns the state Completed with its result.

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
    get_run_logger().info("Sweeping %s in %s", counted(len(members), "member"), folder)
    sharing = shared_cluster(storage, configs, code, at_once)
    try:
        with (
            storage.hold(),
            warnings_shown(),
            sharing as cluster,
            obeying_the_ui(cluster.stop_flag),
        ):
            trainer = _Members(members, storage, cluster, at_once)
            results = trainer.run()
            _stop_if_lost(storage)
            report_file = report_path(folder, members, is_shared=not named)
            settings = _write_report(results, report_file)
    except STOPS as stop:
        _show_how_far(folder, members, advice_after(stop))
        raise

    summary = {
        "sweep_dir": str(folder),
        "report": str(report_file) if settings else None,
        "failed": sum(result["status"] == "failed" for result in results),
        "winners": winners(settings),
        "members": results,
    }
    headline = headlines.of_sweep(summary)
    if not (trainer.has_trained or summary["failed"]):
        headline = headlines.with_nothing_trained(headline, "To train more, add values or seeds.")
    summary_card = artifacts.sweep_summary(summary, headline, settings, is_our_server())
    conclude(headline, {"summary": summary_card} | artifacts.sweep_curves(settings))
    return completed(summary, headline)


def _write_report(results: Sequence[dict[str, Any]], out: Place) -> list[Setting]:
    """Compare the members that have not failed on the page `out`, and return their settings."""
    run_dirs = [place(result["run_dir"]) for result in results if result["status"] != "failed"]
    if not run_dirs:
        return []
    settings, differing = gather(find_runs(run_dirs))
    write_report_on(settings, differing, out)
    return settings


def _show_how_far(folder: Place, members: Sequence[Member], advice: str) -> None:
    """Give an interrupted sweep its summary. `advice` says how to continue it."""
    results = [member.result() for member in members]
    finished = sum(result["status"] in ("finished", "stopped") for result in results)
    headline = headlines.of_unfinished_sweep(finished, len(members), advice)
    sweep = {"sweep_dir": str(folder), "report": None, "members": results}
    conclude(headline, {"summary": artifacts.sweep_summary(sweep, headline, [], False)})


class _Members:
    """Trains a sweep's members, up to `parallel` at a time. `storage` is the sweep's folder."""

    def __init__(
        self, members: Sequence[Member], storage: Storage, cluster: SharedCluster, parallel: int
    ) -> None:
        self._members = members
        self._storage = storage
        self._cluster = cluster
        self._parallel = parallel
        self.has_trained = False
        """Whether any member had something left to do."""
        self._ended: set[int] = set()
        """The numbers of the members that have finished or failed."""

    def run(self) -> list[dict[str, Any]]:
        """Train every member that is not done, and return each member's result."""
        with progress_shown(lambda: len(self._ended) / len(self._members)):
            return self._run_all()

    def _run_all(self) -> list[dict[str, Any]]:
        jobs = [
            partial(self._run_member, number, member)
            for number, member in enumerate(self._members, 1)
        ]
        if self._parallel == 1 or all(member.is_done for member in self._members):
            return [job() for job in jobs]
        get_run_logger().info("Starting Ray, which the members share.")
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
        note = f"{number}/{len(self._members)}  {member.label}  seed {member.config.seed}"
        _log.info("%s", note, extra={"news": True})
        get_run_logger().info("member %s", note)
        try:
            if not member.is_done:
                self._train(member)
        except Exception as error:
            _stop_if_lost(self._storage)
            _log.warning("%s failed, and the sweep goes on: %s", _name_of(member), in_brief(error))
            result = member.result() | {"status": "failed", "reason": in_brief(error)}
        else:
            result = member.result()
        self._ended.add(number)
        return result

    def _train(self, member: Member) -> None:
        # Members in one process would share its random generators, so parallel ones stay out of it.
        apart = self._parallel > 1
        with (
            open_run(member.config, member.run_dir, cluster=self._cluster, apart=apart) as run,
            in_subflow(),
        ):
            if not run.is_over:
                self.has_trained = True
                train_open_run(run, name=_name_of(member))


def _name_of(member: Member) -> str:
    """The Run Name of a member, such as "learning_rate=0.001 seed=2"."""
    return f"{without_sections(member.label)} seed={member.config.seed}"


def _stop_if_lost(storage: Storage) -> None:
    if storage.is_lost():
        raise LeaseLostError(f"another process has taken {storage.root} over, so this one stops")


def _needs(config: Config, room: Room) -> Room:
    """What one member takes of `room`. It takes no GPU unless there are enough for it."""
    cpus, gpus = reservation_of(config, apart=True)
    if config.learner.device == "cpu" or gpus > room.gpus:
        gpus = 0
    return Room(1, cpus, gpus)
