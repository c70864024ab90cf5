"""Results as text for a person."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rllib_lite.config import Config
from rllib_lite.config.yaml_text import dump_yaml
from rllib_lite.runtime.files import CONFIG, CURVE
from rllib_lite.runtime.records import Summary


def _short(path: str | Path) -> str:
    path, here = Path(path), Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def _table(rows: Mapping[str, str | None]) -> str:
    return "\n".join(f"{name:12}{value}" for name, value in rows.items() if value)


def _score(mean: float | None, interval: list[float] | None, success: float | None) -> str | None:
    if mean is None:
        return None
    text = f"return {mean:.5g}"
    if interval:
        text += f" (95% interval {interval[0]:.5g} to {interval[1]:.5g})"
    return text + ("" if success is None else f", {success:.0%} success")


def summary_text(summary: Summary) -> str:
    root, seconds = Path(_short(summary["run_dir"])), summary["train_seconds"]
    run_dir = shlex.quote(str(root))
    resume = f"rllib-lite train {shlex.quote(str(root / CONFIG))} --run-dir {run_dir}"
    speed = (
        f" in {seconds:.1f} s, {summary['env_steps'] / seconds:,.0f} a second" if seconds else ""
    )
    ended = summary["status"] in ("finished", "stopped")
    return _table(
        {
            "status": summary["status"],
            "reason": summary["reason"],
            "iteration": f"{summary['iteration']} of {summary['iterations']}",
            "steps": f"{summary['env_steps']:,}{speed}",
            "evaluation": _score(
                summary["eval_return"], summary["eval_interval"], summary["eval_success"]
            ),
            "weights": (summary["weights_digest"] or "")[:16],
            "files": str(root),
            "curve": str(root / CURVE) if ended and (root / CURVE).exists() else None,
            "next": {"running": None, "interrupted": resume, "failed": resume}.get(
                summary["status"], f"rllib-lite evaluate {run_dir}"
            ),
        }
    )


def evaluation_text(evaluation: Mapping[str, Any]) -> str:
    return _table(
        {
            "checkpoint": f"iteration {evaluation['iteration']}",
            "episodes": f"{evaluation['episodes']:,}",
            "mean": _score(
                evaluation["mean_return"], evaluation["return_interval"], evaluation["success_rate"]
            ),
            "results": _short(evaluation["results"]),
            "video": evaluation["video"] and _short(evaluation["video"]),
        }
    )


def transcripts_text(episodes: Mapping[str, Mapping[str, Any]]) -> str:
    lines = []
    for name, episode in episodes.items():
        group = episode["group_id"]
        problem = f", problem {episode['problem_id']}" if episode["problem_id"] else ""
        lines += [
            "",
            f"{name} of group {group}{problem}: return {episode['episode_return']:.4g}",
        ]
        for message in episode["transcript"]:
            first, *rest = message["content"].split("\n")
            lines += [f"  {message['role']:10}{first}", *(" " * 12 + line for line in rest)]
    # What a model or an environment wrote must not steer the terminal.
    return "\n".join(
        "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines
    )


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
        }
    )


def plan_of(config: Config, run_dir: Path, problems: Mapping[str, int]) -> dict[str, Any]:
    """A count is None where it depends on how long the episodes turn out."""
    rollout, algorithm = config.rollout, config.algorithm
    steps = rollout.envs * rollout.steps if rollout.mode == "steps" else None
    lessons = steps
    if (dynamics := config.dynamics) and dynamics.train_policy_on != "real":
        lessons = dynamics.rollouts * dynamics.horizon * (dynamics.train_policy_on == "imagined")
    return {
        "config": config.model_dump(mode="json"),
        "run_dir": str(run_dir.absolute()),
        "problems": problems,
        "steps_per_iteration": steps,
        "episodes_per_iteration": None if steps else rollout.groups * rollout.group_size,
        "updates_per_iteration": lessons
        and algorithm.epochs * math.ceil(lessons / algorithm.minibatch_size),
    }


def plan_text(plan: Mapping[str, Any]) -> str:
    """The config, with the plan as comments, so that the output is a config file."""
    config = plan["config"]
    rollout, algorithm = config["rollout"], config["algorithm"]
    if steps := plan["steps_per_iteration"]:
        lines = [
            f"{steps:,} steps: {rollout['steps']} in each of {rollout['envs']} environments, "
            "however many episodes that makes",
            f"{plan['updates_per_iteration']:,} updates, in {algorithm['epochs']} epochs",
        ]
    else:
        unit = "sampled tokens" if config["language"] else "steps"
        rounds = (config["filter"] or {}).get("max_rounds", 1)
        lines = [
            f"{plan['episodes_per_iteration']:,} episodes: {rollout['groups']} groups of "
            f"{rollout['group_size']}" + (f", in each of up to {rounds} rounds" * (rounds > 1)),
            f"{algorithm['epochs']} updates for every {algorithm['minibatch_size']:,} {unit} kept",
        ]
    notes = [f"Each of {config['iterations']} iterations has", *(f"  {line}" for line in lines)]
    notes += [f"{key} holds {count:,} problems" for key, count in plan["problems"].items()]
    notes.append(f"The run directory is {_short(plan['run_dir'])!r}")
    return dump_yaml(config) + "\n" + "\n".join(f"# {note}" for note in notes)
