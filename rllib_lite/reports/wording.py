"""Results as named lines of text, for the terminal and for a flow run's page alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.errors import counted
from rllib_lite.reports.estimates import estimate_lines
from rllib_lite.reports.games import game_lines, meaning_of_return, without_game_metrics
from rllib_lite.reports.verdicts import advice, verdict_sentence
from rllib_lite.storage.records import EvaluationSummary, Pin, Summary
from rllib_lite.storage.records.estimates import ESTIMATED_RETURN

Lines = dict[str, str | None]
"""Text by label, in the order in which it is shown. Lines that are None or empty are left out."""
_MOST_INFO_METRICS = 12
_MOST_RIVALS_NAMED = 3


def score(
    mean: float | None,
    interval: list[float] | None,
    success: float | None,
    info: Mapping[str, float] | None = None,
) -> str | None:
    """A mean return, with its 95% interval and the success rate if those are known.

    `info` has the evaluation's other means, which show whether there were several agents.
    """
    if mean is None:
        return None
    text = f"return {mean:.5g}"
    if interval:
        text += f" (95% interval {interval[0]:.5g} to {interval[1]:.5g})"
    text += meaning_of_return(info or {})
    if success is not None:
        text += f", {success:.0%} success"
    return text


def _info_metrics(info: Mapping[str, float]) -> str:
    """The means of the environment's own metrics. Success is shown beside the return instead."""
    reported = without_game_metrics(info)
    parts = [f"{name} {mean:.5g}" for name, mean in reported.items() if name != "info.success"]
    text = ", ".join(parts[:_MOST_INFO_METRICS])
    if len(parts) > _MOST_INFO_METRICS:
        text += f", and {len(parts) - _MOST_INFO_METRICS} more"
    return text


def run_lines(summary: Summary) -> Lines:
    """Where a run stands, and how it scored."""
    steps = summary["env_steps"]
    seconds = summary["train_seconds"]
    speed = f" in {seconds:.1f} s, {steps / seconds:,.0f} a second" if seconds else ""
    held_out_loss = summary["held_out_loss"]
    return {
        "status": summary["status"],
        "reason": summary["reason"],
        "iteration": f"{summary['iteration']} of {summary['iterations']}",
        "steps": f"{steps:,}{speed}",
        "evaluation": score(
            summary["eval_return"],
            summary["eval_interval"],
            summary["eval_success"],
            summary["eval_info"],
        ),
        **game_lines(summary["eval_info"]),
        "failed": _failed(summary["failed_episodes"]),
        "info": _info_metrics(summary["eval_info"]),
        **_verdict_lines(summary),
        "diagnosis": advice(summary["diagnosis"]),
        "held out": None if held_out_loss is None else f"loss {held_out_loss:.4g}",
        "columns": columns(summary["columns"]),
        "weights": (summary["weights_digest"] or "")[:16],
        "pinned": "; ".join(_pin(pin) for pin in summary["pinned"]),
    }


def _verdict_lines(summary: Summary | EvaluationSummary) -> Lines:
    if summary["estimate"]:
        return estimate_lines(summary["estimate"], summary["compared_with"])
    return {"verdict": verdict_sentence(summary["compared_with"], summary["compared_by"])}


def member_result(member: Mapping[str, Any]) -> str:
    """The score of a sweep's member, or why it has ended without one."""
    estimate = member.get("estimate")
    if not estimate:
        return member["reason"] or score(member["eval_return"], None, None) or ""
    if not estimate["trusted"]:
        return f"no estimate to trust. {estimate['reason']}"
    return f"{ESTIMATED_RETURN} {estimate['return']:.5g}"


def how_to_train_on(summary: Summary) -> str:
    """Advice for a user who asks to train a run that is over."""
    if summary["status"] == "stopped":
        return "It stopped early; to try again, change the filter or the task."
    if summary["iteration"] < summary["iterations"]:
        return "To train on, change `stop`."
    return "To train on, raise `iterations`."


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
    """The result of evaluating a stored run."""
    return {
        "checkpoint": f"iteration {evaluation['iteration']}",
        "episodes": None if evaluation["estimate"] else f"{evaluation['episodes']:,}",
        "mean": score(
            evaluation["mean_return"],
            evaluation["return_interval"],
            evaluation["success_rate"],
            evaluation["info"],
        ),
        **game_lines(evaluation["info"]),
        "failed": _failed(evaluation["failed_episodes"]),
        "info": _info_metrics(evaluation["info"]),
        **_verdict_lines(evaluation),
        "results": evaluation["results"],
        "video": evaluation["video"],
    }


def tick_lines(entry: Mapping[str, Any]) -> Lines:
    """How an entry in a retraining job's history came out, and why."""
    lines: Lines = {"outcome": entry["event"], "why": entry["reason"]}
    verdict = entry["verdict"]
    if not verdict:
        return lines
    if verdict["doubt"]:
        return lines | {"why": _doubt(verdict)}
    metric = verdict["figure"]
    lines["candidate"] = f"{metric} {verdict['candidate_return']:.5g}, from tick {entry['tick']}"
    if verdict["champion_return"] is None:
        return lines | {"why": "there was no champion to beat", "played on": _played(entry)}
    rival = verdict["against"]
    rival_score = f"{'return' if rival == 'log' else metric} {verdict['champion_return']:.5g}"
    if rival == "champion":
        rival_score += ", before this tick"
    return lines | {
        "why": _gain(verdict),
        rival: rival_score,
        "played on": f"the same {_played(entry)}",
    }


def comparison(entry: Mapping[str, Any]) -> str:
    """Why an entry in a retraining job's history came out as it did, in one line."""
    verdict = entry["verdict"]
    if not verdict:
        return entry["reason"] or ""
    if verdict["doubt"]:
        return _doubt(verdict)
    candidate = f"{verdict['figure']}: candidate {verdict['candidate_return']:.5g}"
    if verdict["champion_return"] is None:
        return f"{candidate} on {_played(entry)}, with no champion to beat"
    rival = f"{verdict['against']} {verdict['champion_return']:.5g}"
    return f"{candidate}, {rival} on {_played(entry)}; {_gain(verdict)}"


def _doubt(verdict: Mapping[str, Any]) -> str:
    return f"the estimates allow no decision. {verdict['doubt'].removesuffix('.')}"


def _played(entry: Mapping[str, Any]) -> str:
    noun = "held-out problem" if entry["data"] else "unseen episode"
    if entry["verdict"]["figure"] == ESTIMATED_RETURN:
        noun = "held-out start"
    return counted(entry["verdict"]["episodes"], noun)


def _gain(verdict: Mapping[str, Any]) -> str:
    bound = verdict["lower_bound"]
    level = f"{100 * verdict['confidence']:g}% confidence"
    if bound > 0:
        return f"the candidate is better by at least {bound:.3g}, at {level}"
    return f"the candidate is not surely better: at {level} its gain may be as low as {bound:.3g}"


def winner(best: Mapping[str, Any]) -> str:
    """An entry of `comparing.winners` as sentences: which setting is best, and how sure that is."""
    low, high = best["interval"]
    result = f"{best['figure']} {best['mean']:.5g} (95% interval {low:.5g} to {high:.5g})"
    seeds = counted(best["seeds"], "seed")
    if best["tied_with"]:
        return _tie(best, seeds)
    text = f"Best on {best['env']}: {best['label']}, with {result} over {seeds}. "
    if not best["judged_alike"]:
        text += "The environment differs between settings, which may be all that this shows. "
    if best["seeds"] < 2:
        return text + "One seed cannot tell its lead from noise; run more seeds."
    if not best["within_noise_of"]:
        return text + "Its lead over each other setting is beyond noise."
    return text + f"Its lead is within noise over {_named(best['within_noise_of'])}."


def _tie(best: Mapping[str, Any], seeds: str) -> str:
    tied = [best["label"], *best["tied_with"]]
    score = f"{best['figure']} {best['mean']:.5g}"
    text = f"A tie on {best['env']}: {_named(tied)}. Each has {score} over {seeds}."
    close_rivals = [name for name in best["within_noise_of"] if name not in tied]
    if close_rivals:
        text += f" Their lead is within noise over {_named(close_rivals)}."
    return text


def _named(settings: Sequence[str]) -> str:
    """The first few of `settings`, and how many more there are."""
    names = "; ".join(settings[:_MOST_RIVALS_NAMED])
    if len(settings) > _MOST_RIVALS_NAMED:
        names += f"; and {len(settings) - _MOST_RIVALS_NAMED:,} more"
    return names
