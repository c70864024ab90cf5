"""One self-contained HTML page that compares runs. It has no script and loads nothing.

Each section is a generator of HTML fragments. All text from a run must go through `_tag`, directly
or by way of `_table`, since that masks secrets and escapes HTML.
"""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from rllib_lite.agents.chunks import INFO, MOST_INFO_KEYS
from rllib_lite.errors import counted
from rllib_lite.errors.redaction import redacted
from rllib_lite.jobs.outputs import REPORT_TITLE, check_replaceable, replacing
from rllib_lite.jobs.transcripts import before_and_after, best_and_worst
from rllib_lite.reports import charts, transcripts, wording
from rllib_lite.reports.comparing import (
    Setting,
    bootstrap_interval,
    by_task,
    find_runs,
    gather,
    ranked,
    ranks_of,
    winners,
)
from rllib_lite.reports.verdicts import advice, verdict_sentence
from rllib_lite.storage.places import Place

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
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""
_STYLE = """
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c1c1c; background: white }
h2 { margin-top: 2.2rem } p { color: #555 } img { width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #ddd }
pre { background: #f5f5f5; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem } .pair p { margin: 0 }
.pair pre { margin: .3rem 0; max-height: 24rem; overflow-y: auto }
</style>
"""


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
    parts = [_tag("h1", f"{counted(runs, 'run')}, {counted(len(settings), 'setting')}")]
    if repeats:
        note = f"Left out of every figure: {counted(repeats, 'run')} with the settings and seed"
        parts.append(_tag("p", f"{note} of another. The last table has them."))
    for task, task_settings in by_task(settings).items():
        parts += _results(task, task_settings)
    parts += _differences(settings, differing)
    parts += _time_per_stage(settings)
    parts += _filter_decisions(settings)
    for setting in settings:
        parts += _before_and_after(setting)
        parts += _last_batch(setting)
    parts += _runs(settings)

    page = _HEAD + REPORT_TITLE + _STYLE + "\n".join(parts) + "\n"
    with replacing(out.absolute(), force) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _results(task: str, settings: Sequence[Setting]) -> Iterator[str]:
    """The section on the settings that are evaluated in the environment `task`."""
    yield _tag("h2", task if settings[0].judged_on.exists else "Logged steps")
    for best in winners(settings):
        yield _tag("p", wording.winner(best))
    yield _ranking(settings)
    yield _tag(
        "p",
        "The interval is a bootstrap over seeds and their evaluation episodes. With one seed it "
        "says nothing about other seeds, and with few it is too narrow. Below, a line is the mean "
        "of the seeds and its band their range.",
    )
    yield _picture(charts.curves(settings, _CURVES), "Learning curves")
    yield from _verdicts(settings)
    yield from _info_metrics(settings)


def _ranking(settings: Sequence[Setting]) -> str:
    """A table of the settings by final return, with those that have none at the end."""
    rows: list[Sequence[object]] = []
    best_first = ranked(settings)
    ranks = ranks_of([setting.score or 0 for setting in best_first])
    for rank, setting in zip(ranks, best_first, strict=True):
        low, high = bootstrap_interval(setting.returns)
        interval = f"{low:.5g} to {high:.5g}"
        seed_means = ", ".join(f"{returns.mean():.4g}" for returns in setting.returns)
        rows.append((rank, setting.label, f"{setting.score:.5g}", interval, seed_means))
    reason = "not finished" if settings[0].judged_on.exists else "no environment, so no return"
    for setting in settings:
        if not setting.returns:
            rows.append(("", setting.label, reason, "", ""))
    return _table(("rank", "setting", "final return", "95% interval", "each seed"), rows)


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
        yield _tag("h3", "Did it work?")
        yield _table(("setting", "seed", "verdict"), rows)


def _info_metrics(settings: Sequence[Setting]) -> Iterator[str]:
    """The metrics that the environment reports in its `info`, as a table and as curves."""
    metrics: set[str] = set()
    for setting in settings:
        for run in setting.runs:
            for line in run.metrics():
                metrics.update(line)
            if run.final_evaluation:
                metrics.update(run.final_evaluation.info)
    metrics.discard("info.success")
    names = sorted(name for name in metrics if name.startswith(INFO))
    if not names:
        return
    if len(names) > MOST_INFO_KEYS:
        yield _tag("p", f"Of {len(names):,} keys of info, the first {MOST_INFO_KEYS} are shown.")
        names = names[:MOST_INFO_KEYS]

    yield _tag("h3", "The environment's own metrics")
    rows = []
    for name in names:
        means = [setting.info_mean(name) for setting in settings]
        cells = ["" if mean is None else f"{mean:.5g}" for mean in means]
        rows.append([name, *cells])
    labels = [setting.label for setting in settings]
    yield _table(["in the final evaluation", *labels], rows)
    titles = {name: f"{name} in training" for name in names[:_MOST_INFO_CURVES]}
    yield _picture(charts.curves(settings, titles), "The environment's own metrics")


def _differences(settings: Sequence[Setting], keys: Sequence[str]) -> Iterator[str]:
    yield _tag("h2", "What differs")
    if not keys:
        yield _tag("p", "Nothing that affects training, seeds aside.")
        return
    rows = []
    for key in keys:
        values = [setting.values.get(key, "null") for setting in settings]
        rows.append([key, *values])
    setting_numbers = range(1, len(settings) + 1)
    yield _table(["setting", *setting_numbers], rows)


def _time_per_stage(settings: Sequence[Setting]) -> Iterator[str]:
    yield _tag("h2", "Time per stage")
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
    yield _table(["seconds in a run", *stages, "between stages", "all"], rows)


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
        yield _tag("h2", "The filter's decisions")
        yield _picture(charts.filter_decisions(filtered), "Groups kept and dropped")


def _last_batch(setting: Setting) -> Iterator[str]:
    """For a language model, the best and the worst episode of a group in the first run."""
    episodes = best_and_worst(setting.runs[0])
    if episodes:
        yield _tag("h2", f"From the last batch of {setting.label}")
    for rank, episode in episodes.items():
        yield _tag("p", transcripts.title(episode, rank))
        yield _conversation(episode["messages"])


def _runs(settings: Sequence[Setting]) -> Iterator[str]:
    """The table of all runs. A sweep finds its members' folders in it: see `report_path`."""
    yield _tag("h2", "Runs")
    rows = []
    for setting in settings:
        for run in setting.runs + setting.repeats:
            status: str = run.summary()["status"]
            if run in setting.repeats:
                status += ", a repeat"
            iterations = len(run.metrics())
            rows.append((setting.label, run.config.seed, status, iterations, run.storage.root))
    yield _table(("setting", "seed", "status", "iterations", "run directory"), rows)


def _before_and_after(setting: Setting) -> Iterator[str]:
    """For a language model, the first run's answers before and after training, side by side."""
    pairs = before_and_after(setting.runs[0], _PROBLEMS_SHOWN)
    if pairs:
        yield _tag("h2", f"Before and after training: {setting.label}")
        yield _tag("p", "Problems of the evaluation, spread from the largest gain to the least.")
    for before, after in pairs:
        shared = transcripts.shared_messages(before, after)
        yield _tag("h3", f"Problem {after['problem_id']}")
        yield _conversation(after["messages"][:shared])
        sides = []
        for when, episode in (("Before", before), ("After", after)):
            caption = _tag("p", f"{when}: {transcripts.outcome(episode)}")
            conversation = _conversation(episode["messages"][shared:])
            sides.append(f"<div>{caption}{conversation}</div>")
        yield f'<div class="pair">{"".join(sides)}</div>'


def _conversation(messages: Sequence[Mapping[str, Any]]) -> str:
    return _tag("pre", "\n".join(transcripts.conversation(messages)))


def _tag(name: str, text: object) -> str:
    """The element `name` around `text`, with secrets masked and HTML escaped."""
    return f"<{name}>{escape(redacted(str(text)))}</{name}>"


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(_tag("th", cell) for cell in header)]
    lines += ["".join(_tag("td", cell) for cell in row) for row in rows]
    return "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _picture(svg: bytes, description: str) -> str:
    """An inline image. `description` is not escaped, so it must never be a user's text."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img alt="{description}" src="{source}">'
