"""The sweep flow: a grid of runs, each a subflow, on one cluster."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prefect import get_run_logger

from rllib_lite.cluster.nodes import cpu_count, gpu_count
from rllib_lite.cluster.providers import Lent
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
    default_sweep_dir,
    members_of,
    points_of,
    refuse_if_all_would_be,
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
from rllib_lite.workers.provisioning import shared_cluster, slots_of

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
    """Sweeps with no folder `named` share their config's, and so their finished members."""
    if not 1 <= parallel <= _MOST_AT_ONCE:
        raise InputError(f"parallel is {parallel}; give 1 to {_MOST_AT_ONCE}")
    folder = place(named or default_sweep_dir(config)).absolute()
    storage = sweep_storage(folder)
    with warnings_shown():
        members = members_of(config, grid, seeds, folder)
    refuse_if_all_would_be(members)
    configs = [member.config for member in members]
    code = code_for(own for own in configs if own.seed == configs[0].seed)
    sharing = shared_cluster(storage, configs, code, at_once := min(parallel, len(members)))
    try:
        with storage.hold(), warnings_shown(), obeying_cancel(), sharing as cluster:
            results = _Members(members, storage, cluster, at_once).run()
            _stop_if_lost(storage)
            done = [place(result["run_dir"]) for result in results if result["status"] != "failed"]
            out = report_path(folder, members, is_shared=not named)
            report = write_report(done, out) if done else {}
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
    def __init__(
        self, members: Sequence[Member], storage: Storage, cluster: Lent, parallel: int
    ) -> None:
        self._members, self._cluster, self._parallel = members, cluster, parallel
        self._storage, self._ended = storage, 0

    def run(self) -> list[dict[str, Any]]:
        jobs = [partial(self._one, at, member) for at, member in enumerate(self._members, 1)]
        if self._parallel == 1 or all(member.is_done for member in self._members):
            return [job() for job in jobs]
        self._cluster.connect()
        room = Room(self._parallel, cpu_count(), gpu_count())
        needs = [_needs(member.config, room) for member in self._members]
        if (fit := room.cpus // min(own.cpus for own in needs)) < min(room.runs, len(jobs)):
            _log.warning(
                "The cluster's %d CPUs hold %d members at a time. For more, raise cluster.cpus.",
                *(room.cpus, fit),
            )
        return side_by_side([*zip(jobs, needs, strict=True)], room, self._cluster.stop_flag)

    def _one(self, number: int, member: Member) -> dict[str, Any]:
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
        """Members in one process would share its random generators, so each role gets its own."""
        with (
            open_run(
                member.config, member.run_dir, cluster=self._cluster, apart=self._parallel > 1
            ) as run,
            in_subflow(),
        ):
            train_open_run(run, name=member.run_dir.name)


def _stop_if_lost(storage: Storage) -> None:
    if storage.is_lost():
        raise LeaseLostError(f"another process has taken {storage.root} over, so this one stops")


def _needs(config: Config, room: Room) -> Room:
    cpus, gpus = slots_of(config, apart=True)
    return Room(1, cpus, gpus * (config.learner.device != "cpu" and gpus <= room.gpus))
