"""How a training run, an evaluation, a retraining tick or a sweep came out, in very few words.

A `Headline` is what a person sees without opening the flow run: the tags in Prefect's list of runs,
and a sentence for the state's message, the summary's card and the last line of the log.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from rllib_lite.errors import counted
from rllib_lite.reports import estimates, wording
from rllib_lite.reports.labels import without_sections
from rllib_lite.reports.verdicts import verdict_sentence
from rllib_lite.storage.records import Compared, EstimateSummary, EvaluationSummary, Summary

_REFERENCES = {"baseline": "baseline", "random": "random", "start": "its start"}
"""What a tag calls each reference. A tag has room for about 22 characters."""
_RESULTS = {"better": "beats", "worse": "worse than", "unclear": "unclear vs"}


class Headline(NamedTuple):
    """The outcome of a flow run, as plain text."""

    sentence: str
    tags: tuple[str, ...] = ()


def short_verdict(compared_with: Mapping[str, Compared]) -> str | None:
    """A verdict in two or three words, such as "beats baseline". None if there was no reference.

    The user's baseline decides alone. Without one, the least flattering comparison is named.
    """
    if "baseline" in compared_with:
        compared_with = {"baseline": compared_with["baseline"]}
    for result in ("worse", "unclear", "better"):
        for name, reference in _REFERENCES.items():
            if name in compared_with and compared_with[name]["result"] == result:
                return f"{_RESULTS[result]} {reference}"
    return None


def of_ended_run(summary: Summary) -> Headline:
    """The score and the verdict of a training run that has come to its end."""
    sentences = []
    tags = []
    if summary["status"] == "stopped":
        sentences.append(f"Stopped early, at iteration {summary['iteration']:,}.")
        tags.append("stopped early")

    if summary["estimate"]:
        return _of_estimate(summary["estimate"], summary["compared_with"], "From the log alone")

    mean = summary["eval_return"]
    loss = summary["held_out_loss"]
    if mean is not None:
        score = wording.score(
            mean, summary["eval_interval"], summary["eval_success"], summary["eval_info"]
        )
        sentences.append(f"Final {score}.")
        tags.append(f"return {mean:.5g}")
    elif loss is not None:
        sentences.append(f"Held-out loss {loss:.4g}. There is no environment to score it on.")
        tags.append(f"held-out loss {loss:.3g}")
    else:
        sentences.append("Trained, but there is no environment to score it on.")
        tags.append("no score")
    headline = Headline(" ".join(sentences), tuple(tags))
    return _with_verdict(headline, summary["compared_with"], summary["compared_by"])


def _of_estimate(
    estimate: EstimateSummary, compared_with: Mapping[str, Compared], opening: str
) -> Headline:
    sentences = [
        f"{opening}: {estimates.estimated_return(estimate) or 'no estimate'}.",
        estimates.result_sentence(estimate),
        estimates.baseline_sentence(estimate, compared_with),
    ]
    tags = [estimates.short_result(estimate)]
    if estimate["trusted"]:
        tags.insert(0, f"estimate {estimate['return']:.5g}")
    return Headline(" ".join(filter(None, sentences)), tuple(tags))


def of_unfinished_run(summary: Summary, advice: str) -> Headline:
    """How far a training run has come. `advice` says how to continue it, if it is not running."""
    position = f"iteration {summary['iteration']:,} of {summary['iterations']:,}"
    if summary["status"] == "running":
        sentence = f"Training, at {position}."
        if summary["eval_return"] is not None:
            sentence += f" The latest evaluation has a return of {summary['eval_return']:.5g}."
        return Headline(sentence)
    sentence = f"{summary['status'].capitalize()} after {position}. {advice}".strip()
    return Headline(sentence, (f"{summary['iteration']:,} of {summary['iterations']:,} done",))


def with_nothing_trained(headline: Headline, way_on: str) -> Headline:
    """`headline`, for a flow run that found its work done. `way_on` says how to train more."""
    sentence = f"Nothing was trained, since this was finished already. {headline.sentence} {way_on}"
    return Headline(sentence, ("nothing trained", *headline.tags))


def of_evaluation(evaluation: EvaluationSummary, owner: str) -> Headline:
    """The score and the verdict of an evaluation. `owner` says whose policy played."""
    if evaluation["estimate"]:
        opening = f"For {owner}, at iteration {evaluation['iteration']:,}, from the log alone"
        return _of_estimate(evaluation["estimate"], evaluation["compared_with"], opening)
    mean = evaluation["mean_return"]
    score = wording.score(
        mean, evaluation["return_interval"], evaluation["success_rate"], evaluation["info"]
    )
    episodes = counted(evaluation["episodes"], "episode")
    sentence = (
        f"Score of {owner}, at iteration {evaluation['iteration']:,}, on {episodes}: {score}."
    )
    headline = Headline(sentence, (f"return {mean:.5g}",))
    return _with_verdict(headline, evaluation["compared_with"], evaluation["compared_by"])


def _with_verdict(
    headline: Headline, compared_with: Mapping[str, Compared], metric: str
) -> Headline:
    tag = short_verdict(compared_with)
    if not tag:
        return headline
    sentence = f"{headline.sentence} {verdict_sentence(compared_with, metric)}"
    return Headline(sentence, (*headline.tags, tag))


def of_tick(entry: Mapping[str, Any]) -> Headline:
    """Whether the candidate of a retraining tick was promoted. `entry` is from `Job.describe`."""
    if entry["event"] == "skipped":  # Its number is that of the tick which it would repeat.
        return Headline(f"Nothing was trained: {entry['reason']}.", ("nothing trained",))
    outcome = f"tick {entry['tick']} {entry['event']}"
    why = wording.comparison(entry)
    if entry["verdict"] and entry["verdict"]["doubt"]:
        return Headline(f"{outcome.capitalize()}, since {why}.", (outcome,))
    return Headline(f"{outcome.capitalize()}. In {why}.", (outcome,))


def of_sweep(sweep: Mapping[str, Any]) -> Headline:
    """The winners of a sweep that has come to its end, and how many of its members failed."""
    sentences = []
    tags = []
    members = counted(len(sweep["members"]), "member")
    if sweep["failed"]:
        sentences.append(f"{sweep['failed']:,} of {members} failed.")
        tags.append(f"{sweep['failed']:,} failed")
    for best in sweep["winners"]:
        sentences.append(wording.winner(best))
        tags += _winner_tags(best)
    scored = [member for member in sweep["members"] if _score(member) is not None]
    if len({member["label"] for member in scored}) == 1:
        mean = fmean(_score(member) or 0 for member in scored)
        metric = scored[0]["compared_by"] if scored[0]["estimate"] else "return"
        seeds = counted(len(scored), "seed")
        label = scored[0]["label"]
        sentences.append(f"Only {label} has a score: a mean {metric} of {mean:.5g} over {seeds}.")
        tags.append(f"{metric} {mean:.5g}")
    elif not sweep["winners"]:
        sentences.append(
            "There is no winner, since no two settings have a score in one environment."
        )
        tags.append("no winner")
    return Headline(" ".join(sentences), tuple(dict.fromkeys(tags)))


def _score(member: Mapping[str, Any]) -> float | None:
    """A member's mean return, or its estimate if that can be trusted."""
    if member["status"] == "failed":
        return None
    estimate = member.get("estimate")
    return estimate["return"] if estimate and estimate["trusted"] else member["eval_return"]


def _winner_tags(best: Mapping[str, Any]) -> list[str]:
    score = f"{best['figure']} {best['mean']:.5g}"
    if best["tied_with"]:
        return [f"tie of {len(best['tied_with']) + 1:,} settings", score]
    certainty = "wins within noise" if best["within_noise_of"] else "wins clearly"
    return [without_sections(best["label"]), certainty, score]


def of_unfinished_sweep(finished: int, members: int, advice: str) -> Headline:
    """How far a sweep came before it was interrupted. `advice` says how to continue it."""
    sentence = f"Interrupted with {finished:,} of {counted(members, 'member')} done. {advice}"
    return Headline(sentence, (f"{finished:,} of {members:,} done",))
