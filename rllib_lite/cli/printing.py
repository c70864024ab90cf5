"""Results as text for a person."""

import shlex
import textwrap
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from rllib_lite.config import load_config
from rllib_lite.config.schedules import Schedule
from rllib_lite.config.yaml_text import dump_yaml
from rllib_lite.reports import wording
from rllib_lite.storage.layout import CONFIG, CURVE
from rllib_lite.storage.places import inside, place
from rllib_lite.storage.records import EvaluationSummary, Summary

_PROSE = ("verdict", "diagnosis", "columns")
"""The rows that are broken into lines. Others may be copied whole."""


def _short(path: str | Path) -> str:
    return "." if place(path) == Path.cwd() else inside(place(path), Path.cwd()) or str(place(path))


def _table(rows: Mapping[str, str | None]) -> str:
    lines = []
    for name, value in rows.items():
        if value and name in _PROSE:
            value = ("\n" + " " * 12).join(
                textwrap.wrap(value, 88, break_on_hyphens=False, break_long_words=False)
            )
        if value:
            lines.append(f"{name:12}{value}")
    return "\n".join(lines)


def summary_text(summary: Summary) -> str:
    root = place(_short(summary["run_dir"]))
    run_dir = shlex.quote(str(root))
    resume = f"rllib-lite train {shlex.quote(str(root / CONFIG))} --run-dir {run_dir}"
    use = (
        f"export {run_dir} policy.pt2" if summary["eval_return"] is None else f"evaluate {run_dir}"
    )
    ended = summary["status"] in ("finished", "stopped")
    return _table(
        {
            **wording.run_lines(summary),
            "files": str(root),
            "curve": str(root / CURVE) if ended and (root / CURVE).exists() else None,
            "next": {"running": None, "interrupted": resume, "failed": resume}.get(
                summary["status"], f"rllib-lite {use}"
            ),
        }
    )


def evaluation_text(evaluation: EvaluationSummary) -> str:
    video = evaluation["video"]
    paths = {"results": _short(evaluation["results"]), "video": video and _short(video)}
    return _table(wording.evaluation_lines(evaluation) | paths)


def tick_text(tick: Mapping[str, Any]) -> str:
    paths = {"files": tick["run"], "in use": tick["champion_path"]}
    return _table(
        wording.tick_lines(tick) | {name: path and _short(path) for name, path in paths.items()}
    )


def history_text(job: Mapping[str, Any]) -> str:
    lines = [f"{'when':18}{'tick':>4}  {'event':13}{'data':10}why"]
    for entry in job["history"]:
        when = f"{datetime.fromisoformat(entry['time']).astimezone():%Y-%m-%d %H:%M}"
        data = next(iter(entry["data"].values()), "")[:8]
        why = wording.comparison(entry)
        lines.append(f"{when:18}{entry['tick']:4}  {entry['event']:13}{data:10}{why}")
    champion = job["champion"] and f"tick {job['champion']}, at {_short(job['champion_path'])}"
    return "\n".join([*lines, "", _table({"champion": champion or "none yet"})])


def schedule_text(schedule: Schedule) -> str:
    clock = (
        f"{schedule.cron} in {schedule.timezone}" if schedule.cron else f"every {schedule.interval}"
    )
    return f"{schedule.name}: {_short(schedule.config)}, {clock}"


def sweep_text(sweep: Mapping[str, Any]) -> str:
    width = max(len(member["label"]) for member in sweep["members"])
    lines = [
        f"{member['label']:{width}}  seed {member['seed']}  {member['status']:9}"
        + (member["reason"] or wording.score(member["eval_return"], None, None) or "")
        for member in sweep["members"]
    ]
    report = sweep["report"] and _short(sweep["report"])
    where = _table({"files": _short(sweep["sweep_dir"]), "report": report})
    return "\n".join([*lines, "", *map(wording.winner, sweep["winners"]), where])


def export_text(exported: Mapping[str, Any]) -> str:
    def tensors(side: str) -> str:
        return ("\n" + " " * 12).join(
            f"{one['name']}: {one['dtype']} [{', '.join(map(str, ['batch', *one['shape']]))}]"
            for one in exported.get(side, ())
        )

    return _table(
        {
            "checkpoint": f"iteration {exported['iteration']}",
            "file": _short(exported["path"]),
            "inputs": tensors("inputs"),
            "outputs": tensors("outputs"),
            "columns": wording.columns(exported.get("columns", {})),
        }
    )


def unpinned_text(unpinned: Mapping[str, Any]) -> str:
    checkpoint = f"The checkpoint of iteration {unpinned['iteration']}"
    if unpinned["deleted"]:
        return f"{checkpoint} is deleted."
    return f"{checkpoint} is no longer pinned. It stays while it is one of the latest."


def minari_text(exported: Mapping[str, Any]) -> str:
    counts = {name: f"{exported[name]:,}" for name in ("episodes", "steps")}
    return _table({"data set": exported["id"], **counts, "files": _short(exported["path"])})


def plan_text(plan: Mapping[str, Any]) -> str:
    """The config, with the plan as comments, so that the output is a config file."""
    # Imported late, so that commands which only print start quickly.
    from rllib_lite.pipeline.sources import source_for
    from rllib_lite.workers.agents import agent_for

    config = load_config(plan["config"])
    algorithm = config.algorithm
    step_name = agent_for(config).step_name
    lines = [source_for(config).plan().text]
    if plan["updates_per_iteration"] is not None:
        lines.append(f"{plan['updates_per_iteration']:,} updates")
    elif size := algorithm.steps_per_update:
        lines.append(f"{algorithm.count_updates(size)} updates for every {size:,} {step_name} kept")
    notes = [f"Each of {config.iterations} iterations has", *(f"  {line}" for line in lines)]
    notes += [f"{key} holds {count:,} problems" for key, count in plan["problems"].items()]
    for work, path in plan["paths"].items():
        notes.append(f"For {work} it uses {path['method']}, because {path['reason']}")
    if memory := plan["memory"]:
        where = "the CPU" if config.learner.device == "cpu" else "a GPU"
        notes.append(f"On {where} it takes at most about {sum(memory.values()) / 2**30:.1f} GiB:")
        notes += [f"  {size / 2**30:.1f} for {what}" for what, size in memory.items()]
    notes.append(f"The run directory is {_short(plan['run_dir'])!r}")
    return dump_yaml(plan["config"]) + "\n" + "\n".join(f"# {note}" for note in notes)
