"""The contents of the artifacts on a flow run's page in the Prefect UI: Markdown and tables.

`hosting/pages/` publishes them. Run as a program with a run directory as its argument, this module
prints that run's artifacts as JSON.
"""

import base64
import json
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rllib_lite.agents.game_metrics import policies_in
from rllib_lite.jobs.transcripts import best_and_worst
from rllib_lite.reports import headlines, links, markdown, transcripts, wording
from rllib_lite.reports.comparing import Setting, Standing, by_task, standings
from rllib_lite.reports.curve import draw_curve
from rllib_lite.reports.headlines import Headline
from rllib_lite.reports.html import charts
from rllib_lite.reports.labels import without_sections
from rllib_lite.storage import layout
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Place
from rllib_lite.storage.records import EvaluationSummary
from rllib_lite.workers.agents import agent_for

_MOST_ROWS = 200
"""A table shows this many of the latest iterations, or of a sweep's settings or members."""
_MOST_CURVES = 10
"""A sweep's page draws this many of its best settings. The report has them all."""
_BAR_CELLS = 20


class Card(NamedTuple):
    """One artifact. On the Artifacts tab only its description shows, so that holds the result."""

    data: Any
    """A percentage for a progress bar, a list of rows for a table, or else Markdown."""
    description: str
    """In Markdown."""


Cards = dict[str, Card]
"""Artifacts by their key."""


def progress_bar(share: float) -> Card:
    """A bar that is filled to `share`, from 0 to 1."""
    done = int(share * _BAR_CELLS)
    bar = "█" * done + "░" * (_BAR_CELLS - done)
    return Card(100 * share, f"`{bar}` {int(100 * share)}%")


def summary_card(headline: Headline, *sections: str) -> Card:
    """The headline, followed by `sections` of Markdown. A card's page shows its description too."""
    return Card("\n\n".join(sections), markdown.plain(headline.sentence))


def run_under_way(name: str, root: Place) -> Card:
    """The first summary of the run `name`, which is training in `root`."""
    lines: wording.Lines = {"status": "running", "run directory": str(root)}
    return summary_card(Headline("Training. The Logs tab follows it."), named_values(name, lines))


def run_summary(history: History, headline: Headline, reword: Callable[[str], str] = str) -> Card:
    """Where a training run stands, and how to use its policy.

    `reword` is applied to the reason why the run ended, before it is shown.
    """
    summary = history.summary()
    if summary["reason"]:
        summary["reason"] = reword(summary["reason"])
    lines = wording.run_lines(summary)
    lines["run directory"] = str(history.storage.root)
    lines["inside it"] = (
        f"{layout.CONFIG}, {layout.METRICS}, {layout.ROLLOUTS}/, {layout.CHECKPOINTS}/"
    )
    sections = [named_values(history.config.name, lines)]
    # The checkpoint of a running run would be pruned before anyone could use it.
    if summary["iteration"] and summary["status"] != "running":
        sections.insert(0, policy_section(history))
    return summary_card(headline, *sections)


def policy_section(history: History) -> str:
    """The file of a run's last policy, and the commands that export it and load it.

    The commands name the checkpoint if it is a result, which is kept when the run trains on.
    """
    run_dir = str(history.storage.root)
    checkpoint = history.checkpoint()
    out = agent_for(history.config).checks.export_example()
    command = ["rllib-lite", "export", run_dir, out]
    arguments = json.dumps(run_dir, ensure_ascii=False)
    policies = policies_in(name for line in history.metrics()[-1:] for name in line)
    if policies:
        command += ["--policy", policies[0]]
        arguments += f", {json.dumps(policies[0], ensure_ascii=False)}"
    if history.ending:
        command += ["--checkpoint", str(checkpoint.iteration)]
        arguments += f", checkpoint={checkpoint.iteration}"
    parts = [
        "The policy's file:",
        markdown.block(str(history.storage.root / checkpoint.weights.path)),
        "To export it:",
        markdown.block(shlex.join(command)),
        "To load it in Python:",
        markdown.block(f"import rllib_lite\n\npolicy = rllib_lite.load_policy({arguments})"),
    ]
    if policies:
        parts.append(markdown.plain(f"The run has trained the policies {', '.join(policies)}."))
    return "\n\n".join(parts)


def run_details(history: History) -> Cards:
    """A training run's artifacts beside its summary. They take about a second to make."""
    metrics = history.metrics()
    if not metrics:
        return {}
    cards = {"learning-curve": _learning_curve(history)}
    if history.config.filter:
        cards["groups"] = _groups(metrics[-_MOST_ROWS:])
    episodes = []
    for rank, episode in best_and_worst(history).items():
        title = markdown.plain(transcripts.title(episode, rank))
        conversation = markdown.block("\n".join(transcripts.conversation(episode["messages"])))
        episodes.append(f"**{title}**\n\n{conversation}")
    if episodes:
        description = f"The best and the worst episode of a group in iteration {len(metrics):,}."
        cards["transcripts"] = Card("\n\n".join(episodes), description)
    return cards


def _learning_curve(history: History) -> Card:
    stored_curve = history.storage.root / layout.CURVE
    if history.status.get("evaluation") and stored_curve.exists():  # The final curve is drawn.
        png = stored_curve.read_bytes()
    else:
        png = draw_curve(history)
    last = history.metrics()[-1]
    description = f"Up to iteration {last['iteration']:,} and {last['env_steps']:,} steps."
    returns = history.points("episode_return")
    if returns:
        description += f" The return in training went from {returns[0][1]:.4g} to "
        description += f"{returns[-1][1]:.4g}."
    return Card(picture("Return against steps", "png", png), description)


def _groups(metrics: Sequence[Mapping[str, Any]]) -> Card:
    """What the filter did in each iteration of `metrics`."""
    rows = []
    for line in metrics:
        row = {
            "iteration": line["iteration"],
            "collected": line["groups"],
            "kept": line["groups_kept"],
            "dropped": line["groups"] - line["groups_kept"],
            "dropped for a zero score": line["groups_zero"],
            "mean score of the kept": float(f"{line['kept_score_mean']:.4g}"),
        }
        rows.append(row)
    kept = sum(row["kept"] for row in rows)
    collected = sum(row["collected"] for row in rows)
    iterations = f"iterations {rows[0]['iteration']:,} to {rows[-1]['iteration']:,}"
    return Card(rows, f"The filter kept {kept:,} of {collected:,} groups in {iterations}.")


def evaluation_summary(evaluation: EvaluationSummary, owner: str) -> Card:
    """The result of an evaluation. `owner` says whose policy played."""
    lines: wording.Lines = {"policy of": owner, **wording.evaluation_lines(evaluation)}
    headline = headlines.of_evaluation(evaluation, owner)
    return summary_card(headline, named_values("Evaluation", lines))


def tick_summary(tick: Mapping[str, Any]) -> Card:
    """The outcome of a retraining tick, from `Job.describe`, and how to use the champion."""
    champion = tick["champion_path"]
    paths = {"candidate's run": tick["run"], "link to the job's latest champion": champion}
    sections = [named_values("Retraining", wording.tick_lines(tick) | paths)]
    if champion:
        sections.append(f"### The champion, from tick {tick['champion']}")
        sections.append(policy_section(History.of(champion)))
    return summary_card(headlines.of_tick(tick), *sections)


def sweep_summary(
    sweep: Mapping[str, Any], headline: Headline, settings: Sequence[Setting], links_report: bool
) -> Card:
    """A sweep's ranking, its files and a row for each member.

    Args:
        sweep: What the sweep's flow returns.
        headline: Its winners, or how far it came.
        settings: Its finished members, grouped. Empty if it was interrupted.
        links_report: Whether the Prefect server can show the report.
    """
    sections = []
    if sweep["report"] and links_report:
        sections.append(markdown.link("Open the whole report", links.report(sweep["report"])))
    for task, task_settings in by_task(settings).items():
        best_first = standings(task_settings)[:_MOST_ROWS]
        if best_first:
            sections.append(f"### {markdown.plain(task)}")
            sections.append(_sweep_ranking(best_first))

    rows = []
    for member in sweep["members"][:_MOST_ROWS]:
        result = wording.member_result(member)
        if member["status"] == "interrupted":
            result = f"at iteration {member['iteration']:,} of {member['iterations']:,}"
        rows.append((without_sections(member["label"]), member["seed"], member["status"], result))
    sections.append("### Members")
    sections.append(markdown.table(("settings", "seed", "status", "result"), rows))
    if len(sweep["members"]) > _MOST_ROWS:
        sections.append(f"These are the first {_MOST_ROWS} of {len(sweep['members']):,}.")
    paths = {"files": sweep["sweep_dir"], "report": sweep["report"]}
    sections.append(named_values("Sweep", paths))
    return summary_card(headline, *sections)


def _sweep_ranking(best_first: Sequence[Standing]) -> str:
    rows = []
    for standing in best_first:
        low, high = standing.interval()
        name = without_sections(standing.setting.name)
        interval = f"{low:.5g} to {high:.5g}"
        rows.append((standing.rank, name, f"{standing.mean:.5g}", interval, len(standing.by_seed)))
    return markdown.table(("rank", "setting", best_first[0].metric, "95% interval", "seeds"), rows)


def sweep_curves(settings: Sequence[Setting]) -> Cards:
    """The learning curves of a sweep's best settings, with a picture for each environment."""
    titles = {"episode_return": "Return in training", "eval_return": "Return in evaluation"}
    sections = []
    for task, task_settings in by_task(settings).items():
        best = [standing.setting for standing in standings(task_settings)[:_MOST_CURVES]]
        if best:
            sections.append(f"### {markdown.plain(task)}")
            sections.append(picture("Learning curves", "svg+xml", charts.curves(best, titles)))
    if not sections:
        return {}
    which = "each setting" if len(settings) <= _MOST_CURVES else f"the best {_MOST_CURVES} settings"
    description = f"The return of {which}. A line is the mean of the seeds, and a band their range."
    return {"learning-curve": Card("\n\n".join(sections), description)}


def picture(title: str, image_type: str, content: bytes) -> str:
    """An image in Markdown. An image artifact would print its data URL as well."""
    return f"![{title}](data:image/{image_type};base64,{base64.b64encode(content).decode()})"


def named_values(title: str, lines: wording.Lines) -> str:
    """A table of two columns, without the lines that have no value."""
    rows = [(name, value) for name, value in lines.items() if value]
    return markdown.table((title, ""), rows)


def _print_cards(run_dir: str) -> None:
    history = History.of(run_dir)
    headline = headlines.of_unfinished_run(history.summary(), advice="")
    print(json.dumps({"summary": run_summary(history, headline)} | run_details(history)))


if __name__ == "__main__":
    _print_cards(sys.argv[1])
