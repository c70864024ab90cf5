"""The report that compares runs. Each section is a generator of HTML fragments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rllib_lite.agents.chunks import INFO, MOST_INFO_KEYS
from rllib_lite.errors import counted
from rllib_lite.jobs.outputs import check_replaceable
from rllib_lite.jobs.transcripts import before_and_after, best_and_worst
from rllib_lite.reports import transcripts, wording
from rllib_lite.reports.comparing import (
    Setting,
    by_task,
    find_runs,
    gather,
    ranked,
    ranks_of,
    winners,
)
from rllib_lite.reports.estimates import estimate_lines
from rllib_lite.reports.games import without_game_metrics
from rllib_lite.reports.html import charts
from rllib_lite.reports.html.games import agents_and_games
from rllib_lite.reports.html.page import picture, table, tag, write_page
from rllib_lite.reports.verdicts import advice, verdict_sentence
from rllib_lite.storage.places import Place
from rllib_lite.storage.records.estimates import ESTIMATED_RETURN, Estimate

_CURVES = {
    "episode_return": "Return in training",
    "eval_return": "Return in evaluation",
    "success_rate": "Success in training",
    "entropy": "Entropy",
    "held_out_loss": "Loss on held-out episodes",
}
"""The metrics that get a learning curve, with their titles."""
_MOST_INFO_CURVES = 12
_PROBLEMS_SHOWN = 6


def write_report(folders: Sequence[Place], out: Place, force: bool = False) -> dict[str, object]:
    """Compare the runs in `folders` on the page `out`. `force` lets it replace a user's file."""
    check_replaceable(out, force)
    runs = find_runs(folders)
    settings, differing = gather(runs)
    write_report_on(settings, differing, out, force)
    return {
        "report": str(out.absolute()),
        "runs": len(runs),
        "settings": len(settings),
        "winners": winners(settings),
    }


def write_report_on(
    settings: Sequence[Setting], differing: Sequence[str], out: Place, force: bool = False
) -> None:
    """Write the page `out`, from the settings and the differing keys that `gather` has found."""
    repeats = sum(len(setting.repeats) for setting in settings)
    runs = sum(len(setting.runs) for setting in settings) + repeats
    parts = [tag("h1", f"{counted(runs, 'run')}, {counted(len(settings), 'setting')}")]
    if repeats:
        note = f"Left out of every figure: {counted(repeats, 'run')} with the settings and seed"
        parts.append(tag("p", f"{note} of another. The last table has them."))
    for task, task_settings in by_task(settings).items():
        parts += _results(task, task_settings)
    parts += _differences(settings, differing)
    parts += _time_per_stage(settings)
    parts += _filter_decisions(settings)
    for setting in settings:
        parts += _before_and_after(setting)
        parts += _last_batch(setting)
    parts += _runs(settings)
    write_page(parts, out, force)


def _results(task: str, settings: Sequence[Setting]) -> Iterator[str]:
    """The section on the settings that are evaluated in the environment `task`."""
    if settings[0].is_estimated:
        yield from _estimates(task, settings)
        return
    yield tag("h2", task if settings[0].judged_on.exists else "Logged steps")
    for best in winners(settings):
        yield tag("p", wording.winner(best))
    yield _ranking(settings)
    yield tag(
        "p",
        "The interval is a bootstrap over seeds and their evaluation episodes. With one seed it "
        "says nothing about other seeds, and with few it is too narrow. Below, a line is the mean "
        "of the seeds and its band their range.",
    )
    yield picture(charts.curves(settings, _CURVES), "Learning curves")
    yield from _verdicts(settings)
    yield from agents_and_games(settings)
    yield from _info_metrics(settings)


def _estimates(log: str, settings: Sequence[Setting]) -> Iterator[str]:
    """The section on the settings that have no environment, and are estimated from `log`."""
    yield tag("h2", f"Estimates from {log}")
    yield tag(
        "p", "No policy here has been played. Each return is an estimate, from a model of the log."
    )
    for best in winners(settings):
        yield tag("p", wording.winner(best))
    yield _ranking(settings)
    estimated = [
        (setting, run, run.estimate) for setting in settings for run in setting.runs if run.estimate
    ]
    rows = []
    for setting, run, estimate in estimated:
        lines = estimate_lines(estimate.summary(), estimate.compared_with)
        rows.append(
            (
                setting.label,
                run.config.seed,
                "\n".join(f"{name}: {text}" for name, text in lines.items() if text),
            )
        )
    if rows:
        yield tag("h3", "Is it better than the logging policy?")
        yield table(("setting", "seed", "estimate"), rows)
    by_label = {
        f"{setting.label}, seed {run.config.seed}": estimate
        for setting, run, estimate in estimated
        if estimate.results
    }
    if by_label:
        yield picture(charts.estimates(by_label), "Estimated and logged returns")
        yield from _details_of_estimate(by_label)
    yield tag("h3", "Training")
    yield picture(charts.curves(settings, _CURVES), "Learning curves")


def _details_of_estimate(by_label: Mapping[str, Estimate]) -> Iterator[str]:
    """The model's errors and the policy's actions, for the best estimate that can be trusted."""
    label = max(
        by_label, key=lambda label: (not by_label[label].doubt, by_label[label].mean_return)
    )
    estimate = by_label[label]
    yield tag("h3", f"Where the actions of {label} differ from the logged ones")
    yield picture(charts.action_differences(estimate.action_differences), "Mean actions")
    yield tag("h3", "The model's error in one step")
    yield tag(
        "p",
        "Root mean squared errors on held-out steps, in each column's own units. They include the "
        "noise that nothing could predict. The naive guess is no change, or else the mean.",
    )
    rows = []
    for column in estimate.column_errors:
        naive_error = column["naive_error"]
        share = f"{column['error'] / naive_error:.0%}" if naive_error else ""
        rows.append((column["column"], f"{column['error']:.3g}", f"{naive_error:.3g}", share))
    yield table(("column", "model's error", "naive guess's error", "ratio"), rows)


def _ranking(settings: Sequence[Setting]) -> str:
    """A table of the settings by final return, with those that have none at the end."""
    rows: list[Sequence[object]] = []
    metric = ESTIMATED_RETURN if settings[0].is_estimated else "return"
    best_first = ranked(settings)
    ranks = ranks_of([setting.score or 0 for setting in best_first])
    for rank, setting in zip(ranks, best_first, strict=True):
        low, high = setting.interval(metric)
        interval = f"{low:.5g} to {high:.5g}"
        seed_means = ", ".join(f"{returns.mean():.4g}" for returns in setting.returns)
        rows.append((rank, setting.label, f"{setting.score:.5g}", interval, seed_means))
    reason = "not finished" if settings[0].judged_on.exists else "no environment, so no return"
    if settings[0].is_estimated:
        reason = "no estimate to trust"
    for setting in settings:
        if not setting.returns:
            rows.append(("", setting.label, reason, "", ""))
    title = metric if settings[0].is_estimated else "final return"
    return table(("rank", "setting", title, "95% interval", "each seed"), rows)


def _verdicts(settings: Sequence[Setting]) -> Iterator[str]:
    rows = []
    for setting in settings:
        for run in setting.runs:
            verdict = run.verdict
            sentence = verdict_sentence(verdict.compared_with, verdict.figure)
            if sentence:
                text = f"{sentence} {advice(verdict.diagnosis)}".strip()
                failed = run.final_evaluation.failed_episodes if run.final_evaluation else 0
                if failed:
                    text += f" {counted(failed, 'episode')} of the final evaluation failed."
                rows.append((setting.label, run.config.seed, text))
    if rows:
        yield tag("h3", "Did it work?")
        yield table(("setting", "seed", "verdict"), rows)


def _info_metrics(settings: Sequence[Setting]) -> Iterator[str]:
    """The metrics that the environment reports in its `info`, as a table and as curves."""
    metrics: set[str] = set()
    for setting in settings:
        for run in setting.runs:
            for line in run.metrics():
                metrics.update(without_game_metrics(line))
            if run.final_evaluation:
                metrics.update(without_game_metrics(run.final_evaluation.info))
    metrics.discard("info.success")
    names = sorted(name for name in metrics if name.startswith(INFO))
    if not names:
        return
    if len(names) > MOST_INFO_KEYS:
        yield tag("p", f"Of {len(names):,} keys of info, the first {MOST_INFO_KEYS} are shown.")
        names = names[:MOST_INFO_KEYS]

    yield tag("h3", "The environment's own metrics")
    rows = []
    for name in names:
        means = [setting.info_mean(name) for setting in settings]
        cells = ["" if mean is None else f"{mean:.5g}" for mean in means]
        rows.append([name, *cells])
    labels = [setting.label for setting in settings]
    yield table(["in the final evaluation", *labels], rows)
    titles = {name: f"{name} in training" for name in names[:_MOST_INFO_CURVES]}
    yield picture(charts.curves(settings, titles), "The environment's own metrics")


def _differences(settings: Sequence[Setting], keys: Sequence[str]) -> Iterator[str]:
    yield tag("h2", "What differs")
    if not keys:
        yield tag("p", "Nothing that affects training, seeds aside.")
        return
    rows = []
    for key in keys:
        values = [setting.values.get(key, "null") for setting in settings]
        rows.append([key, *values])
    setting_numbers = range(1, len(settings) + 1)
    yield table(["setting", *setting_numbers], rows)


def _time_per_stage(settings: Sequence[Setting]) -> Iterator[str]:
    yield tag("h2", "Time per stage")
    stages = _timed_stages(settings)
    rows = []
    for setting in settings:
        total = setting.seconds("seconds")
        stage_seconds = [setting.seconds(f"{stage}_seconds") for stage in stages]
        between_stages = max(total - sum(stage_seconds), 0)
        parts = [*stage_seconds, between_stages]
        whole = sum(parts) or 1
        cells = [f"{part:.2f} ({part / whole:.0%})" for part in parts]
        rows.append([setting.label, *cells, f"{total:.2f}"])
    yield table(["seconds in a run", *stages, "between stages", "all"], rows)


def _timed_stages(settings: Sequence[Setting]) -> list[str]:
    """The stages with a STAGE_seconds metric, in the order of the run with the most metrics."""
    last_lines = []
    for setting in settings:
        for run in setting.runs:
            last_lines += run.metrics()[-1:]
    last_lines.sort(key=len, reverse=True)
    names = dict.fromkeys(name for line in last_lines for name in line)
    names.pop("work_seconds", None)  # It is no stage, but a part of the time of others.
    return [
        name.removesuffix("_seconds")
        for name in names
        if name.endswith("_seconds") and INFO not in name
    ]


def _filter_decisions(settings: Sequence[Setting]) -> Iterator[str]:
    filtered = [setting for setting in settings if setting.curve("groups_kept")]
    if filtered:
        yield tag("h2", "The filter's decisions")
        yield picture(charts.filter_decisions(filtered), "Groups kept and dropped")


def _last_batch(setting: Setting) -> Iterator[str]:
    """For a language model, the best and the worst episode of a group in the first run."""
    episodes = best_and_worst(setting.runs[0])
    if episodes:
        yield tag("h2", f"From the last batch of {setting.label}")
    for rank, episode in episodes.items():
        yield tag("p", transcripts.title(episode, rank))
        yield _conversation(episode["messages"])


def _runs(settings: Sequence[Setting]) -> Iterator[str]:
    """The table of all runs. A sweep finds its members' folders in it: see `report_path`."""
    yield tag("h2", "Runs")
    rows = []
    for setting in settings:
        for run in setting.runs + setting.repeats:
            status: str = run.summary()["status"]
            if run in setting.repeats:
                status += ", a repeat"
            iterations = len(run.metrics())
            rows.append((setting.label, run.config.seed, status, iterations, run.storage.root))
    yield table(("setting", "seed", "status", "iterations", "run directory"), rows)


def _before_and_after(setting: Setting) -> Iterator[str]:
    """For a language model, the first run's answers before and after training, side by side."""
    pairs = before_and_after(setting.runs[0], _PROBLEMS_SHOWN)
    if pairs:
        yield tag("h2", f"Before and after training: {setting.label}")
        yield tag("p", "Problems of the evaluation, spread from the largest gain to the least.")
    for before, after in pairs:
        shared = transcripts.shared_messages(before, after)
        yield tag("h3", f"Problem {after['problem_id']}")
        yield _conversation(after["messages"][:shared])
        sides = []
        for when, episode in (("Before", before), ("After", after)):
            caption = tag("p", f"{when}: {transcripts.outcome(episode)}")
            conversation = _conversation(episode["messages"][shared:])
            sides.append(f"<div>{caption}{conversation}</div>")
        yield f'<div class="pair">{"".join(sides)}</div>'


def _conversation(messages: Sequence[Mapping[str, Any]]) -> str:
    return tag("pre", "\n".join(transcripts.conversation(messages)))
