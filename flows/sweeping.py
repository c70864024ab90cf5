"""The sweep flow: a grid of runs on one cluster, and a report that compares them.

Each run is a member of the sweep, and a subflow. `jobs/sweeps.py` makes the members from the grid,
and `members.py` trains them.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prefect import get_run_logger

from rllib_lite.config import Config, load_config
from rllib_lite.errors import counted, in_brief
from rllib_lite.flows.members import (
    MemberTrainer,
    announce,
    check_parallel,
    is_served,
    training_members,
)
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.messages import warnings_shown
from rllib_lite.hosting.server import prefect_server
from rllib_lite.hosting.supervision import (
    STOPS,
    advice_after,
    completed,
)
from rllib_lite.jobs.sweeps import (
    Grid,
    Member,
    check_any_can_train,
    default_sweep_dir,
    members_of,
    points_of,
    report_path,
    sweep_storage,
)
from rllib_lite.pipeline.dependencies import code_for
from rllib_lite.reports import artifacts, headlines
from rllib_lite.reports.comparing import Setting, find_runs, gather, winners
from rllib_lite.reports.html.comparison import write_report_on
from rllib_lite.reports.labels import without_sections
from rllib_lite.storage.places import Location, Place, place
from rllib_lite.tasks.page import conclude, progress_shown

_log = logging.getLogger(__name__)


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
    check_parallel(parallel)
    folder = place(named or default_sweep_dir(config)).absolute()
    storage = sweep_storage(folder)
    with warnings_shown():
        members = members_of(config, grid, seeds, folder)
    configs = [member.sized_config for member in members]
    first_seed = configs[0].seed  # One seed stands for all.
    of_first_seed = [member.config for member in members if member.config.seed == first_seed]
    check_any_can_train(of_first_seed)
    code = code_for(of_first_seed)
    at_once = min(parallel, len(members))
    get_run_logger().info("Sweeping %s in %s", counted(len(members), "member"), folder)
    try:
        with training_members(storage, configs, code, at_once) as trainer:
            results = _train_all(members, trainer)
            trainer.check_stop()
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
    summary_card = artifacts.sweep_summary(summary, headline, settings, is_served(folder))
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


def _train_all(members: Sequence[Member], trainer: MemberTrainer) -> list[dict[str, Any]]:
    """Train every member that is not done, and return each member's result."""
    numbers_left = [number for number, member in enumerate(members) if not member.is_done]
    ended = set(range(len(members))).difference(numbers_left)
    failures = {}

    def train(number: int) -> None:
        member = members[number]
        trainer.check_stop()
        announce(f"{number + 1}/{len(members)}  {member.label}  seed {member.config.seed}")
        try:
            trainer.train(member, _name_of(member))
        except Exception as error:
            trainer.check_stop()
            _log.warning("%s failed, and the sweep goes on: %s", _name_of(member), in_brief(error))
            failures[number] = {"status": "failed", "reason": in_brief(error)}
        ended.add(number)

    with progress_shown(lambda: len(ended) / len(members)):
        trainer.run_all([(partial(train, n), members[n].sized_config) for n in numbers_left])
    return [member.result() | failures.get(number, {}) for number, member in enumerate(members)]


def _name_of(member: Member) -> str:
    """The Run Name of a member, such as "learning_rate=0.001 seed=2"."""
    return f"{without_sections(member.label)} seed={member.config.seed}"
