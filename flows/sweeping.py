"""The sweep flow: a grid of runs, each a subflow, on one cluster."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config, load_config
from rllib_lite.errors import in_brief
from rllib_lite.flows.training import train_open_run
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.server import prefect_server
from rllib_lite.hosting.supervision import Cancellation, cancelled, in_subflow, obeying_cancel
from rllib_lite.jobs.sweeps import (
    Grid,
    Member,
    default_sweep_dir,
    members_of,
    owning_sweep_dir,
    refuse_if_all_would_be,
)
from rllib_lite.pipeline.opening import open_run
from rllib_lite.reports.artifacts import sweep_summary
from rllib_lite.reports.html_report import write_report
from rllib_lite.tasks.page import publish
from rllib_lite.workers.provisioning import shared_cluster

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _prepared(
    config: Config | str, grid: Grid | None, seeds: list[int], sweep_dir: Path | None
) -> Iterator[None]:
    members_of(load_config(config), grid or {}, seeds, Path())
    with prefect_server():
        yield


@hosted_flow(_prepared, lambda parameters: f"sweep-{load_config(parameters['config']).name}")
def sweep(
    config: Config | str,
    grid: dict[str, list[Any]] | None = None,
    seeds: tuple[int, ...] = (0, 1, 2),
    sweep_dir: Path | None = None,
) -> dict[str, Any]:
    """Train every combination of `grid`'s values with every seed, one after another.

    Finished members are not redone, and one that fails does not stop the others. Returns
    `members`, the number that `failed`, and the path of the `report`.
    """
    config = load_config(config)
    return run_sweep(config, grid or {}, seeds, sweep_dir or default_sweep_dir(config))


def run_sweep(config: Config, grid: Grid, seeds: tuple[int, ...], folder: Path) -> dict[str, Any]:
    members, results = members_of(config, grid, seeds, folder), []
    refuse_if_all_would_be(members)
    sharing = shared_cluster(folder.absolute(), *(member.config for member in members))
    try:
        with owning_sweep_dir(folder), obeying_cancel(), sharing as cluster:
            for number, member in enumerate(members):
                publish("progress", 100 * number / len(members))
                note = f"{number + 1}/{len(members)}  {member.label}  seed {member.config.seed}"
                _log.info("%s", note, extra={"news": True})
                results.append(_run_member(member, cluster))
    except Cancellation:
        return cancelled("Start it again to continue the sweep.")
    report = folder.absolute() / "report.html"
    done = [Path(result["run_dir"]) for result in results if result["status"] != "failed"]
    if done:
        write_report(done, report)
    summary = {
        "sweep_dir": str(folder.absolute()),
        "report": str(report) if done else None,
        "failed": len(results) - len(done),
        "members": results,
    }
    publish("progress", 100.0)
    publish("summary", sweep_summary(summary))
    return summary


def _run_member(member: Member, cluster: Provider) -> dict[str, Any]:
    try:
        if member.is_done:
            member.warn_if_from_older_code()
        else:
            with open_run(member.config, member.run_dir, cluster=cluster) as run, in_subflow():
                train_open_run(run, name=member.run_dir.name)
    except Exception as error:
        _log.warning("%s failed, and the sweep goes on: %s", member.run_dir.name, in_brief(error))
        return member.result() | {"status": "failed", "reason": in_brief(error)}
    return member.result()
