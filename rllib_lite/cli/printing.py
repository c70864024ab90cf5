"""The commands' results as text for a person.

Most functions here take what a command prints under --json, and return what it prints without.
"""

import shlex
import textwrap
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from rllib_lite.agents.memory_plan import plan_lines
from rllib_lite.config import Config, load_config
from rllib_lite.config.schedules import Schedule
from rllib_lite.config.yaml_text import dump_yaml
from rllib_lite.errors import counted
from rllib_lite.reports import wording
from rllib_lite.reports.games import GAME_LABELS
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CONFIG, CURVE
from rllib_lite.storage.places import Place, inside, place
from rllib_lite.storage.records import EvaluationSummary, Summary
from rllib_lite.workers.agents import agent_for

_PROSE = ("verdict", "baseline", "why", "result", "trials", "diagnosis", "columns", *GAME_LABELS)
"""The rows that are wrapped. Others stay on one line, so that they can be copied whole."""
_LABEL_WIDTH = 12
_PROSE_WIDTH = 88
_NEXT_LINE = "\n" + " " * _LABEL_WIDTH
"""Joins the lines of one row's value."""


def _short(path: str | Path) -> str:
    """`path` relative to the working directory, if it lies there."""
    location = place(path)
    if location == Path.cwd():
        return "."
    return inside(location, Path.cwd()) or str(location)


def _short_if_any(path: str | None) -> str | None:
    return _short(path) if path else None


def _table(rows: Mapping[str, str | None]) -> str:
    """Labels and values in two columns, without the rows that have no value."""
    lines = []
    for name, value in rows.items():
        if value and name in _PROSE:
            wrapped = textwrap.wrap(
                value, _PROSE_WIDTH, break_on_hyphens=False, break_long_words=False
            )
            value = _NEXT_LINE.join(wrapped)
        if value:
            lines.append(f"{name:{_LABEL_WIDTH}}{value}")
    return "\n".join(lines)


def summary_text(summary: Summary) -> str:
    """Where a run stands, where its files are, and the command to type next."""
    root = place(_short(summary["run_dir"]))
    rows = wording.run_lines(summary)
    rows["files"] = str(root)
    if summary["status"] in ("finished", "stopped") and (root / CURVE).exists():
        rows["curve"] = str(root / CURVE)
    rows["next"] = _next_command(summary, root)
    return _table(rows)


def _next_command(summary: Summary, root: Place) -> str | None:
    run_dir = shlex.quote(str(root))
    if summary["status"] == "running":
        return None
    if summary["status"] in ("interrupted", "failed"):
        return f"rllib-lite train {shlex.quote(str(root / CONFIG))} --run-dir {run_dir}"
    if summary["eval_return"] is None:
        out = agent_for(History.of(root).config).checks.export_example()
        return f"rllib-lite export {run_dir} {out}"
    return f"rllib-lite evaluate {run_dir}"


def evaluation_text(evaluation: EvaluationSummary) -> str:
    """The result of `evaluate`."""
    paths = {
        "results": _short_if_any(evaluation["results"]),
        "video": _short_if_any(evaluation["video"]),
    }
    return _table(wording.evaluation_lines(evaluation) | paths)


def tick_text(tick: Mapping[str, Any]) -> str:
    """The result of `retrain`."""
    paths = {"files": _short_if_any(tick["run"]), "in use": _short_if_any(tick["champion_path"])}
    return _table(wording.tick_lines(tick) | paths)


def history_text(job: Mapping[str, Any]) -> str:
    """A retraining job's history as a table, followed by its champion."""
    lines = [f"{'when':18}{'tick':>4}  {'event':13}{'data':10}why"]
    for entry in job["history"]:
        local_time = datetime.fromisoformat(entry["time"]).astimezone()
        when = f"{local_time:%Y-%m-%d %H:%M}"
        first_digest = next(iter(entry["data"].values()), "")[:8]
        why = wording.comparison(entry)
        lines.append(f"{when:18}{entry['tick']:4}  {entry['event']:13}{first_digest:10}{why}")
    if job["champion"]:
        champion = f"tick {job['champion']}, at {_short(job['champion_path'])}"
    else:
        champion = "none yet"
    return "\n".join([*lines, "", _table({"champion": champion})])


def schedule_text(schedule: Schedule) -> str:
    """One line on a schedule: its name, its config and when it runs."""
    if schedule.cron:
        when = f"{schedule.cron} in {schedule.timezone}"
    else:
        when = f"every {schedule.interval}"
    return f"{schedule.name}: {_short(schedule.config)}, {when}"


def sweep_text(sweep: Mapping[str, Any]) -> str:
    """The result of `sweep`: a line for each member, the winners, and where the files are."""
    width = max(len(member["label"]) for member in sweep["members"])
    lines = []
    for member in sweep["members"]:
        label = member["label"].ljust(width)
        result = wording.member_result(member)
        lines.append(f"{label}  seed {member['seed']}  {member['status']:9}{result}")
    lines.append("")
    lines += [wording.winner(best) for best in sweep["winners"]]
    paths = {"files": _short(sweep["sweep_dir"]), "report": _short_if_any(sweep["report"])}
    lines.append(_table(paths))
    return "\n".join(lines)


def search_text(search: Mapping[str, Any]) -> str:
    """The result of `tune`: what the confirmation has shown, the best settings, and their files."""
    # Imported late, so that commands which only print start quickly.
    from rllib_lite.jobs.sweeps import overrides_of
    from rllib_lite.reports.search import words

    best = search["best"]
    config = _short(best["config"])
    return _table(
        {
            "trials": words.trials_line(search),
            "result": words.result_sentence(search),
            "best": _NEXT_LINE.join(overrides_of(best["settings"])),
            "config": config,
            "best run": _short_if_any(best["run_dir"]),
            "report": _short(search["report"]),
            "next": shlex.join(["rllib-lite", "train", config]),
        }
    )


def export_text(exported: Mapping[str, Any]) -> str:
    """The result of `export`: the file, and the tensors that the policy takes and returns."""
    return _table(
        {
            "checkpoint": f"iteration {exported['iteration']}",
            "file": _short(exported["path"]),
            "inputs": _tensors_text(exported.get("inputs", ())),
            "outputs": _tensors_text(exported.get("outputs", ())),
            "columns": wording.columns(exported.get("columns", {})),
        }
    )


def _tensors_text(tensors: Iterable[Mapping[str, Any]]) -> str:
    lines = []
    for tensor in tensors:
        shape = ", ".join(str(size) for size in ["batch", *tensor["shape"]])
        lines.append(f"{tensor['name']}: {tensor['dtype']} [{shape}]")
    return _NEXT_LINE.join(lines)


def unpinned_text(unpinned: Mapping[str, Any]) -> str:
    """The result of `unpin`."""
    checkpoint = f"The checkpoint of iteration {unpinned['iteration']}"
    if unpinned["deleted"]:
        return f"{checkpoint} is deleted."
    return f"{checkpoint} is no longer pinned. It stays while it is one of the latest."


def minari_text(exported: Mapping[str, Any]) -> str:
    """The result of `export --minari`."""
    return _table(
        {
            "data set": exported["id"],
            "episodes": f"{exported['episodes']:,}",
            "steps": f"{exported['steps']:,}",
            "files": _short(exported["path"]),
        }
    )


def plan_text(plan: Mapping[str, Any]) -> str:
    """The result of `train --dry-run`. The plan is in comments, so the output is a config file."""
    config = load_config(plan["config"])
    notes = [f"Each of {config.iterations} iterations has"]
    notes += [f"  {line}" for line in _iteration_lines(config, plan["updates_per_iteration"])]
    for key, count in plan["problems"].items():
        notes.append(f"{key} holds {count:,} problems")
    notes.append(f"It uses {plan['workers']['where']}, because {plan['workers']['reason']}")
    for work, path in plan["paths"].items():
        notes.append(f"For {work} it uses {path['method']}, because {path['reason']}")
    if plan["memory_plan"]:
        notes += plan_lines(plan["memory_plan"], config.learner.device)
    notes.append(f"The run directory is {_short(plan['run_dir'])!r}")
    comments = "\n".join(f"# {note}" for note in notes)
    return f"{dump_yaml(plan['config'])}\n{comments}"


def _iteration_lines(config: Config, updates: int | None) -> list[str]:
    """The data of one iteration, and its updates. `updates` is None if their number varies."""
    # Imported late, so that commands which only print start quickly.
    from rllib_lite.pipeline.sources import source_for
    from rllib_lite.workers.agents import agent_for

    step_name = agent_for(config).step_name
    lines = [source_for(config).plan().text]
    if updates is not None:
        lines.append(counted(updates, "update"))
        return lines
    steps = config.algorithm.steps_per_update
    if steps:
        updates = config.algorithm.count_updates(steps)
        lines.append(f"{updates} updates for every {steps:,} {step_name} kept")
    return lines
