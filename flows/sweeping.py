"""The sweep flow: a grid of runs, each a subflow, on one cluster."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefect.exceptions import CancelledRun
from prefect.states import Cancelled

from rllib_lite.cluster.providers import shared_cluster
from rllib_lite.config import Config, load_config
from rllib_lite.errors import InputError
from rllib_lite.flows.hosting import hosted_flow
from rllib_lite.flows.server import prefect_server
from rllib_lite.flows.supervision import Cancellation, obeying_cancel
from rllib_lite.flows.training import train
from rllib_lite.reports.artifacts import sweep_summary
from rllib_lite.reports.html_report import write_report
from rllib_lite.runtime.champions import HISTORY
from rllib_lite.runtime.crew import slots_for
from rllib_lite.runtime.files import JOURNAL
from rllib_lite.runtime.grids import Grid, Member, members_of
from rllib_lite.runtime.identity import runs_folder
from rllib_lite.runtime.lock import hold_lock
from rllib_lite.tasks.page import publish
from rllib_lite.tasks.policy import in_brief

_log = logging.getLogger(__name__)


def default_sweep_dir(config: Config) -> Path:
    return runs_folder() / f"{config.name}-sweep"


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
    slots = slots_for(*(member.config for member in members))
    try:
        with _owning(folder), obeying_cancel(), shared_cluster(config, folder.absolute(), slots):
            for number, member in enumerate(members):
                publish("progress", 100 * number / len(members))
                note = f"{number + 1}/{len(members)}  {member.label}  seed {member.config.seed}"
                _log.info("%s", note, extra={"news": True})
                results.append(_run_member(member))
    except (Cancellation, CancelledRun):
        return Cancelled(message="Start it again to continue the sweep.")  # type: ignore[return-value]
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


@contextlib.contextmanager
def _owning(folder: Path) -> Iterator[None]:
    if (folder / JOURNAL).exists() or (folder / HISTORY).exists():
        raise InputError(f"{folder} holds a run or a job; give the sweep a folder of its own")
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold_lock(folder))
        except OSError as error:
            raise InputError(f"cannot use {folder} for a sweep: {error.strerror}") from None
        yield


def _run_member(member: Member) -> dict[str, Any]:
    try:
        if not member.is_done:
            # Prefect takes a name as a template, and a folder's has no braces.
            train.with_options(flow_run_name=member.run_dir.name)(member.config, member.run_dir)
    except CancelledRun:
        raise
    except Exception as error:
        _log.warning("%s failed, and the sweep goes on: %s", member.run_dir.name, in_brief(error))
        return member.result() | {"status": "failed", "reason": in_brief(error)}
    return member.result()
