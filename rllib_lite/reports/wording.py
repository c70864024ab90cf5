"""Results as named lines of text, for the terminal and for a flow run's page alike."""

from collections.abc import Mapping
from typing import Any

from rllib_lite.errors import counted
from rllib_lite.reports.verdicts import advice, verdict_sentence
from rllib_lite.storage.records import EvaluationSummary, Pin, Summary

Lines = dict[str, str | None]
_MOST_FIGURES = 12


def score(mean: float | None, interval: list[float] | None, success: float | None) -> str | None:
    if mean is None:
        return None
    text = f"return {mean:.5g}"
    if interval:
        text += f" (95% interval {interval[0]:.5g} to {interval[1]:.5g})"
    return text + ("" if success is None else f", {success:.0%} success")


def figures(info: Mapping[str, float]) -> str:
    """The environment's own. Its success has a place beside the return."""
    parts = [f"{name} {mean:.5g}" for name, mean in info.items() if name != "info.success"]
    more = f", and {len(parts) - _MOST_FIGURES} more" * (len(parts) > _MOST_FIGURES)
    return ", ".join(parts[:_MOST_FIGURES]) + more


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
        "failed": _failed(summary["failed_episodes"]),
        "info": figures(summary["eval_info"]),
        "verdict": verdict_sentence(summary["compared_with"], summary["compared_by"]),
        "diagnosis": advice(summary["diagnosis"]),
        "held out": None if (loss := summary["held_out_loss"]) is None else f"loss {loss:.4g}",
        "columns": columns(summary["columns"]),
        "weights": (summary["weights_digest"] or "")[:16],
        "pinned": "; ".join(map(_pin, summary["pinned"])),
    }


def _failed(count: int) -> str | None:
    if not count:
        return None
    return f"the reward or the environment raised in {counted(count, 'evaluation episode')}"


def columns(by_role: Mapping[str, list[str]]) -> str:
    """The columns that a policy learned from, in the order in which it takes and gives them."""
    return "; ".join(f"{role}: {', '.join(names)}" for role, names in by_role.items())


def _pin(pin: Pin) -> str:
    return f"{pin['iteration']} ({', '.join(pin['reasons'])})"


def evaluation_lines(evaluation: EvaluationSummary) -> Lines:
    return {
        "checkpoint": f"iteration {evaluation['iteration']}",
        "episodes": f"{evaluation['episodes']:,}",
        "mean": score(
            evaluation["mean_return"], evaluation["return_interval"], evaluation["success_rate"]
        ),
        "failed": _failed(evaluation["failed_episodes"]),
        "info": figures(evaluation["info"]),
        "verdict": verdict_sentence(evaluation["compared_with"], evaluation["compared_by"]),
        "results": evaluation["results"],
        "video": evaluation["video"],
    }


def tick_lines(entry: Mapping[str, Any]) -> Lines:
    """How an entry of a champion's history came out, and why."""
    lines: Lines = {"outcome": entry["event"], "why": entry["reason"]}
    if not (verdict := entry["verdict"]):
        return lines
    lines["candidate"] = (
        f"{verdict['figure']} {verdict['candidate_return']:.5g}, from tick {entry['tick']}"
    )
    if verdict["champion_return"] is None:
        return lines | {"why": "there was no champion to beat", "played on": _played(entry)}
    rival = verdict["against"]
    rivals_score = f"{verdict['figure']} {verdict['champion_return']:.5g}"
    return lines | {
        "why": _gain(verdict),
        rival: rivals_score + ", before this tick" * (rival == "champion"),
        "played on": f"the same {_played(entry)}",
    }


def comparison(entry: Mapping[str, Any]) -> str:
    """The same in one line."""
    if not (verdict := entry["verdict"]):
        return entry["reason"] or ""
    ours = f"{verdict['figure']}: candidate {verdict['candidate_return']:.5g}"
    if verdict["champion_return"] is None:
        return f"{ours} on {_played(entry)}, with no champion to beat"
    theirs = f"{verdict['against']} {verdict['champion_return']:.5g}"
    return f"{ours}, {theirs} on {_played(entry)}; {_gain(verdict)}"


def _played(entry: Mapping[str, Any]) -> str:
    noun = "held-out problem" if entry["data"] else "unseen episode"
    return counted(entry["verdict"]["episodes"], noun)


def _gain(verdict: Mapping[str, Any]) -> str:
    bound, sure = verdict["lower_bound"], f"{100 * verdict['confidence']:g}% confidence"
    if bound > 0:
        return f"the candidate is better by at least {bound:.3g}, at {sure}"
    return f"the candidate is not surely better: at {sure} its gain may be as low as {bound:.3g}"


def winner(best: Mapping[str, Any]) -> str:
    """One of `comparing.winners` as sentences."""
    result = "{} {:.5g} (95% interval {:.5g} to {:.5g})".format(
        best["figure"], best["mean"], *best["interval"]
    )
    text = f"Best on {best['env']}: {best['label']}, with {result}"
    text += f" over {counted(best['seeds'], 'seed')}. "
    if not best["judged_alike"]:
        text += "The environment differs between settings, which may be all that this shows. "
    if best["seeds"] < 2:
        return text + "One seed cannot tell its lead from noise; run more seeds."
    if not (near := best["within_noise_of"]):
        return text + "Its lead over each other setting is beyond noise."
    more = f"; and {len(near) - 3:,} more" * (len(near) > 3)
    return text + f"Its lead is within noise over {'; '.join(near[:3])}{more}."
