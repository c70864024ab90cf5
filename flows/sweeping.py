"""The sweep flow: a grid of runs, each a subflow, on one cluster."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefect import get_run_logger

from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config, load_config
from rllib_lite.errors import in_brief
from rllib_lite.flows.training import train_open_run
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.messages import warnings_shown
from rllib_lite.hosting.server import prefect_server
from rllib_lite.hosting.supervision import Cancellation, cancelled, in_subflow, obeying_cancel
from rllib_lite.jobs.sweeps import (
    Grid,
    Member,
    default_sweep_dir,
    members_of,
    own_report,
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
    `members`, the number that `failed`, the `winners`, and the path of the `report`.
    """
    return run_sweep(load_config(config), grid or {}, seeds, sweep_dir)


def run_sweep(
    config: Config, grid: Grid, seeds: tuple[int, ...], named: Path | None
) -> dict[str, Any]:
    """Sweeps with no folder `named` share their config's, and so their finished members."""
    folder = (named or default_sweep_dir(config)).absolute()
    members, results = members_of(config, grid, seeds, folder), []
    refuse_if_all_would_be(members)
    sharing = shared_cluster(folder, *(member.config for member in members))
    try:
        with owning_sweep_dir(folder), warnings_shown(), obeying_cancel(), sharing as cluster:
            for number, member in enumerate(members):
                publish("progress", 100 * number / len(members))
                note = f"{number + 1}/{len(members)}  {member.label}  seed {member.config.seed}"
                _log.info("%s", note, extra={"news": True})
                get_run_logger().info("member %s", note)
                results.append(_run_member(member, cluster))
            done = [Path(result["run_dir"]) for result in results if result["status"] != "failed"]
            out = folder / "report.html" if named else own_report(folder, members)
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
