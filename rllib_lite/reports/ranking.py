"""The table that ranks the finished training runs of each environment, in Markdown.

A run leaves a small `Entry` when it ends, so the table is made without reading any run directory.
`hosting/pages/ranking.py` stores the entries, and publishes the table.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import NamedTuple, TypedDict

import numpy as np

from rllib_lite.base.intervals import mean_interval
from rllib_lite.errors import counted
from rllib_lite.pipeline.verdict.pairing import read_scores
from rllib_lite.reports import links, markdown
from rllib_lite.reports.comparing import log_of, ranks_of, values_of
from rllib_lite.reports.estimates import short_result
from rllib_lite.reports.headlines import short_verdict
from rllib_lite.reports.labels import labels_of, without_sections
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Evaluation
from rllib_lite.storage.records.estimates import ESTIMATED_RETURN

VERSION = 1
"""The version of `Entry`. docs/formats.md describes it."""
_BEST_SHOWN = 50
_LATEST_SHOWN = 10
"""An environment's table has its best runs, and also its latest, wherever those rank."""
_EMPTY = (
    "No run has finished yet. To start one, open the deployment `train` under "
    f"[Deployments]({links.DEPLOYMENTS}), and press Run."
)


class Entry(TypedDict):
    """What the ranking knows of one finished training run."""

    version: int
    flow_run_id: str
    summary_id: str
    """The id of the summary artifact, which has the commands that export the policy."""
    run_name: str
    run_dir: str
    iteration: int
    time: float
    """When the run finished, as Unix time."""
    task: str
    """The environment in which the run was scored, with its data set if it has one."""
    metric: str
    lower_is_better: bool
    score: float
    interval: list[float] | None
    verdict: str | None
    config_name: str
    seed: int
    settings: dict[str, str]
    """What the run was trained with, as JSON text by dotted key, with credentials masked."""


def entry_of(history: History, flow_run_id: str, run_name: str, summary_id: str) -> Entry | None:
    """The entry of a run that the named flow run has finished. None if the run has no score."""
    config = history.config
    scored = _scored(history)
    if not scored or not np.isfinite(scored.score):
        return None
    return Entry(
        version=VERSION,
        flow_run_id=flow_run_id,
        summary_id=summary_id,
        run_name=run_name,
        run_dir=str(history.storage.root),
        iteration=history.checkpoint().iteration,
        time=history.status["time"],
        task=scored.task,
        metric=scored.metric,
        lower_is_better=scored.lower_is_better,
        score=scored.score,
        interval=list(scored.interval) if scored.interval else None,
        verdict=scored.verdict,
        config_name=config.name,
        seed=config.seed,
        settings=values_of(history),
    )


class _Scored(NamedTuple):
    """The fields of an `Entry` that say how a run did."""

    task: str
    metric: str
    lower_is_better: bool
    score: float
    interval: Sequence[float] | None
    verdict: str | None


def _scored(history: History) -> _Scored | None:
    """How a run did in its final evaluation, or in an estimate that can be trusted."""
    estimate = history.estimate
    if estimate and estimate.mean_return is not None and not estimate.doubt:
        return _Scored(
            task=f"Estimates from {log_of(history)}",
            metric=ESTIMATED_RETURN,
            lower_is_better=False,
            score=estimate.mean_return,
            interval=estimate.return_interval,
            verdict=short_result(estimate.summary()),
        )
    if not history.final_evaluation:
        return None
    settings = history.config.evaluation
    score, interval = _score(history, history.final_evaluation, settings.best_by)
    verdict = short_verdict(history.verdict.compared_with)
    return _Scored(
        _task(history), settings.best_by, settings.lower_is_better, score, interval, verdict
    )


def _score(
    history: History, evaluation: Evaluation, metric: str
) -> tuple[float, Sequence[float] | None]:
    """The mean of `metric` in the final evaluation, and its 95% interval."""
    if metric == "return":
        return evaluation.mean_return, evaluation.return_interval
    scores = read_scores(history.storage.fetch(evaluation.results), metric)
    scores = scores[np.isfinite(scores)]
    if not len(scores):
        return np.nan, None
    return float(scores.mean()), mean_interval(scores)


def _task(history: History) -> str:
    """The environment's id. Prompts from two data sets are two tasks, though they share an id."""
    config = history.config
    env = config.evaluation.env.applied_to(config.env)
    problems = config.evaluation.problems or env.problems
    return f"{env.id} on {PurePosixPath(problems).name}" if problems else env.id


def ranking_page(entries: Sequence[Entry]) -> str:
    """A table for each environment, the one with the latest run first.

    A later entry replaces an earlier one of the same checkpoint, or with the same summary.
    """
    oldest_first = sorted(entries, key=lambda entry: entry["time"])
    by_summary = {entry["summary_id"]: entry for entry in oldest_first}
    by_checkpoint = {}
    for entry in oldest_first:
        if by_summary[entry["summary_id"]] is entry:
            by_checkpoint[entry["run_dir"], entry["iteration"]] = entry

    groups: dict[tuple[str, str, bool], list[Entry]] = defaultdict(list)
    for entry in sorted(by_checkpoint.values(), key=lambda entry: -entry["time"]):
        groups[entry["task"], entry["metric"], entry["lower_is_better"]].append(entry)
    sections = [_section(group) for group in groups.values()]
    return "\n\n".join(sections) or _EMPTY


def _section(latest_first: Sequence[Entry]) -> str:
    """The heading and the table of runs that were all scored alike."""
    first = latest_first[0]
    sign = -1 if first["lower_is_better"] else 1
    ranks = ranks_of([sign * entry["score"] for entry in latest_first])
    best_first = sorted(range(len(latest_first)), key=lambda index: ranks[index].place)
    shown = best_first[:_BEST_SHOWN]
    shown += [index for index in best_first[_BEST_SHOWN:] if index < _LATEST_SHOWN]

    entries = [latest_first[index] for index in shown]
    rows = []
    for index, entry, label in zip(shown, entries, _labels(entries), strict=True):
        rows.append(_row(str(ranks[index]), entry, label))

    direction = "lowest" if first["lower_is_better"] else "highest"
    note = f"{counted(len(latest_first), 'run')}, the {direction} {first['metric']} first."
    if len(shown) < len(latest_first):
        note += f" Shown are the best {_BEST_SHOWN} and the latest {_LATEST_SHOWN}."
    heading = f"### {markdown.plain(first['task'])}"
    header = ("rank", "run, and the settings that differ", f"{first['metric']} (95% interval)")
    return "\n\n".join([heading, markdown.plain(note), markdown.table(header, rows)])


def _labels(entries: Sequence[Entry]) -> list[str]:
    """For each entry, the settings in which it differs from the others."""
    names = [entry["config_name"] for entry in entries]
    labels = labels_of([entry["settings"] for entry in entries], names, in_full=True)
    seeds_differ = len({entry["seed"] for entry in entries}) > 1
    if seeds_differ:
        labels = [
            f"{label} seed={entry['seed']}" for label, entry in zip(labels, entries, strict=True)
        ]
    return [without_sections(label) for label in labels]


def _row(rank: str, entry: Entry, label: str) -> tuple[object, ...]:
    """Three cells of several lines each, since Prefect gives an artifact only a narrow column."""
    date = f"{datetime.fromtimestamp(entry['time'], UTC):%Y-%m-%d %H:%M} UTC"
    run = [markdown.link(entry["run_name"], links.flow_run(entry["flow_run_id"]))]
    if label != entry["run_name"]:  # A sweep's members are named by their settings.
        run.append(markdown.plain(label))
    run.append(markdown.plain(date))
    score = f"**{markdown.plain(format(entry['score'], '.5g'))}**"
    if entry["interval"]:
        low, high = entry["interval"]
        score += markdown.plain(f" ({low:.4g} to {high:.4g})")
    result = [score]
    if entry["verdict"]:
        result.append(markdown.plain(entry["verdict"]))
    result.append(markdown.link("use this policy", links.artifact(entry["summary_id"])))
    return rank, markdown.Formatted("<br>".join(run)), markdown.Formatted("<br>".join(result))
