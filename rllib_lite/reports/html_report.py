"""One self-contained HTML page that compares runs. It has no script and loads nothing."""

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
    find_runs,
    gather,
    ranked,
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
_MOST_CURVES = 12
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
    parts = [_tag("h1", f"{counted(len(runs), 'run')}, {counted(len(settings), 'setting')}")]
    if repeats := sum(len(setting.repeats) for setting in settings):
        note = f"Left out of every figure: {counted(repeats, 'run')} with the settings and seed"
        parts.append(_tag("p", f"{note} of another. The last table has them."))
    for task in dict.fromkeys(setting.task for setting in settings):
        parts += _results(task, [setting for setting in settings if setting.task == task])
    for section in (_differences(settings, differing), _time(settings), _rest(settings)):
        parts += section
    with replacing(out.absolute(), force) as draft:
        draft.write_text(
            _HEAD + REPORT_TITLE + _STYLE + "\n".join(parts) + "\n", "utf-8", "replace"
        )
    counts = {"runs": len(runs), "settings": len(settings)}
    return {"report": str(out.absolute()), **counts, "winners": winners(settings)}


def _results(task: str, settings: Sequence[Setting]) -> Iterator[str]:
    yield _tag("h2", task if settings[0].judged_on.exists else "Logged steps")
    yield from (_tag("p", wording.winner(best)) for best in winners(settings))
    rows: list[Sequence[object]] = [
        (
            rank,
            setting.label,
            f"{setting.score:.5g}",
            "{:.5g} to {:.5g}".format(*bootstrap_interval(setting.returns)),
            ", ".join(f"{own.mean():.4g}" for own in setting.returns),
        )
        for rank, setting in enumerate(ranked(settings), 1)
    ]
    why = "not finished" if settings[0].judged_on.exists else "no environment, so no return"
    rows += [("", one.label, why, "", "") for one in settings if not one.returns]
    yield _table(("rank", "setting", "final return", "95% interval", "each seed"), rows)
    yield _tag(
        "p",
        "The interval is a bootstrap over seeds and their evaluation episodes. With one seed it "
        "says nothing about other seeds, and with few it is too narrow. Below, a line is the mean "
        "of the seeds and its band their range.",
    )
    yield _picture(charts.curves(settings, _CURVES), "Learning curves")
    yield from _verdicts(settings)
    yield from _own_figures(settings)


def _verdicts(settings: Sequence[Setting]) -> Iterator[str]:
    rows = []
    for setting in settings:
        for run in setting.runs:
            verdict = run.verdict
            sentence = verdict_sentence(verdict.compared_with, verdict.figure)
            if sentence:
                text = f"{sentence} {advice(verdict.diagnosis)}".strip()
                rows.append((setting.label, run.config.seed, text))
    if rows:
        yield _tag("h3", "Did it work?")
        yield _table(("setting", "seed", "verdict"), rows)


def _own_figures(settings: Sequence[Setting]) -> Iterator[str]:
    runs = [run for setting in settings for run in setting.runs]
    keys = {name for run in runs for line in run.metrics() for name in line}
    keys |= {name for run in runs if run.final_evaluation for name in run.final_evaluation.info}
    names = sorted(name for name in keys - {"info.success"} if name.startswith(INFO))
    if len(names) > MOST_INFO_KEYS:
        yield _tag("p", f"Of {len(names):,} keys of info, the first {MOST_INFO_KEYS} are shown.")
        names = names[:MOST_INFO_KEYS]
    if names:
        yield _tag("h3", "The environment's own figures")
        means = {name: [setting.figure(name) for setting in settings] for name in names}
        rows = [[name] + ["" if x is None else f"{x:.5g}" for x in means[name]] for name in names]
        yield _table(("in the final evaluation", *(setting.label for setting in settings)), rows)
        titles = {name: f"{name} in training" for name in names[:_MOST_CURVES]}
        yield _picture(charts.curves(settings, titles), "The environment's own figures")


def _differences(settings: Sequence[Setting], keys: Sequence[str]) -> Iterator[str]:
    yield _tag("h2", "What differs")
    rows = [(key, *(setting.values.get(key, "null") for setting in settings)) for key in keys]
    if rows:
        yield _table(("setting", *range(1, len(settings) + 1)), rows)
    else:
        yield _tag("p", "Nothing that affects training, seeds aside.")


def _time(settings: Sequence[Setting]) -> Iterator[str]:
    yield _tag("h2", "Time per stage")
    lines = [line for setting in settings for run in setting.runs for line in run.metrics()[-1:]]
    timed = {name: None for line in sorted(lines, key=len, reverse=True) for name in line}
    ran = [
        name.removesuffix("_seconds")
        for name in timed
        if name.endswith("_seconds") and INFO not in name
    ]
    ran = [stage for stage in ran if stage != "work"]
    rows = []
    for setting in settings:
        total, own = setting.seconds("seconds"), [setting.seconds(f"{s}_seconds") for s in ran]
        parts = [*own, max(total - sum(own), 0)]
        shares = (f"{part:.2f} ({part / (sum(parts) or 1):.0%})" for part in parts)
        rows.append((setting.label, *shares, f"{total:.2f}"))
    yield _table(("seconds in a run", *ran, "between stages", "all"), rows)


def _rest(settings: Sequence[Setting]) -> Iterator[str]:
    if filtered := [setting for setting in settings if setting.curve("groups_kept")]:
        yield _tag("h2", "The filter's decisions")
        yield _picture(charts.filter_decisions(filtered), "Groups kept and dropped")
    for setting in settings:
        yield from _before_and_after(setting)
        episodes = best_and_worst(setting.runs[0])
        if episodes:
            yield _tag("h2", f"From the last batch of {setting.label}")
        for rank, episode in episodes.items():
            yield _tag("p", transcripts.title(episode, rank))
            yield _conversation(episode["messages"])
    yield _tag("h2", "Runs")
    yield _table(
        ("setting", "seed", "status", "iterations", "run directory"),
        (
            (
                one.label,
                run.config.seed,
                run.summary()["status"] + ", a repeat" * (run in one.repeats),
                len(run.metrics()),
                run.storage.root,
            )
            for one in settings
            for run in (*one.runs, *one.repeats)
        ),
    )


def _before_and_after(setting: Setting) -> Iterator[str]:
    pairs = before_and_after(setting.runs[0], _PROBLEMS_SHOWN)
    if pairs:
        yield _tag("h2", f"Before and after training: {setting.label}")
        yield _tag("p", "Problems of the evaluation, spread from the largest gain to the least.")
    for before, after in pairs:
        shared = transcripts.shared_messages(before, after)
        yield _tag("h3", f"Problem {after['problem_id']}")
        yield _conversation(after["messages"][:shared])
        sides = [
            _tag("p", f"{when}: {transcripts.outcome(episode)}")
            + _conversation(episode["messages"][shared:])
            for when, episode in (("Before", before), ("After", after))
        ]
        yield '<div class="pair">' + "".join(f"<div>{side}</div>" for side in sides) + "</div>"


def _conversation(messages: Sequence[Mapping[str, Any]]) -> str:
    return _tag("pre", "\n".join(transcripts.conversation(messages)))


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(redacted(str(text)))}</{name}>"


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(_tag("th", cell) for cell in header)]
    lines += ["".join(_tag("td", cell) for cell in row) for row in rows]
    return "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _picture(svg: bytes, description: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img alt="{description}" src="{source}">'
