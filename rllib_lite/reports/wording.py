"""Results as named lines of text, for the terminal and for a flow run's page alike."""

from collections.abc import Mapping
from typing import Any

from rllib_lite.storage.records import EvaluationSummary, Summary

Lines = dict[str, str | None]


def score(mean: float | None, interval: list[float] | None, success: float | None) -> str | None:
    if mean is None:
        return None
    text = f"return {mean:.5g}"
    if interval:
        text += f" (95% interval {interval[0]:.5g} to {interval[1]:.5g})"
    return text + ("" if success is None else f", {success:.0%} success")


def run_lines(summary: Summary) -> Lines:
    steps, seconds = summary["env_steps"], summary["train_seconds"]
    speed = f" in {seconds:.1f} s, {steps / seconds:,.0f} a second" if seconds else ""
    return {
        "status": summary["status"],
        "reason": summary["reason"],
        "iteration": f"{summary['iteration']} of {summary['iterations']}",
        "steps": f"{steps:,}{speed}",
        "evaluation": score(
            summary["eval_return"], summary["eval_interval"], summary["eval_success"]
        ),
        "weights": (summary["weights_digest"] or "")[:16],
    }


def evaluation_lines(evaluation: EvaluationSummary) -> Lines:
    return {
        "checkpoint": f"iteration {evaluation['iteration']}",
        "episodes": f"{evaluation['episodes']:,}",
        "mean": score(
            evaluation["mean_return"], evaluation["return_interval"], evaluation["success_rate"]
        ),
        "results": evaluation["results"],
        "video": evaluation["video"],
    }


def comparison(entry: Mapping[str, Any]) -> str:
    """Why an entry of a champion's history came out as it did."""
    if not (verdict := entry["verdict"]):
        return entry["reason"] or ""
    if verdict["champion_return"] is None:
        return f"return {verdict['candidate_return']:.5g}, with no champion to beat"
    return (
        "return {candidate_return:.5g} against {champion_return:.5g} on {episodes:,} episodes; "
        "the gain is at least {lower_bound:.3g} at {percent:g}% confidence"
    ).format(**verdict, percent=100 * verdict["confidence"])


def conversation(episode: Mapping[str, Any]) -> list[str]:
    lines = []
    for message in episode["transcript"]:
        first, *rest = message["content"].split("\n")
        lines += [f"{message['role']:10}{first}", *(" " * 10 + line for line in rest)]
    return lines


def episode_title(name: str, episode: Mapping[str, Any]) -> str:
    problem = f", problem {episode['problem_id']}" if episode["problem_id"] else ""
    return f"{name} of group {episode['group_id']}{problem}: return {episode['episode_return']:.4g}"
