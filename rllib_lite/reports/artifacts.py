"""The contents of the artifacts on a flow run's page in the Prefect UI: Markdown and tables.

`tasks/page.py` publishes them. Run as a program with a run directory as its argument, this module
prints that run's artifacts as JSON.
"""

import base64
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rllib_lite.jobs.transcripts import best_and_worst
from rllib_lite.reports import markdown, transcripts, wording
from rllib_lite.reports.curve import draw_curve
from rllib_lite.storage import layout
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Place
from rllib_lite.storage.records import EvaluationSummary

_MOST_ROWS = 200
"""The table of groups shows this many of the latest iterations."""
_BAR_CELLS = 20
_DESCRIPTIONS = {
    "summary": "How it stands, and where the files are.",
    "learning-curve": "Return against environment steps.",
    "groups": "What the filter kept and dropped in each iteration.",
    "transcripts": "The best and the worst episode of one group.",
    "evaluation": "The score, and where each episode's is.",
}


def describe(key: str, data: Any) -> str:
    """The description of the artifact `key`, for its card.

    A card shows nothing of the artifact's data, so for "progress" the description draws the bar.
    """
    if key != "progress":
        return _DESCRIPTIONS[key]
    done = int(data / 100 * _BAR_CELLS)
    return f"`{'█' * done}{'░' * (_BAR_CELLS - done)}` {int(data)}%"


def of_run(
    history: History, reword: Callable[[str], str] = str, *, brief: bool = False
) -> dict[str, Any]:
    """The artifacts of a training run by key. Each is Markdown, or the rows of a table.

    Args:
        history: The run.
        reword: Applied to the reason why the run ended, before it is shown.
        brief: Return only the summary, since the other artifacts take time.
    """
    artifacts: dict[str, Any] = {"summary": _summary(history, reword)}
    if brief or not history.metrics():
        return artifacts
    artifacts["learning-curve"] = _learning_curve(history)
    if history.config.filter:
        artifacts["groups"] = [_groups_row(line) for line in history.metrics()[-_MOST_ROWS:]]
    episodes = []
    for rank, episode in best_and_worst(history).items():
        title = markdown.plain(transcripts.title(episode, rank))
        conversation = markdown.block("\n".join(transcripts.conversation(episode["messages"])))
        episodes.append(f"**{title}**\n\n{conversation}")
    if episodes:
        artifacts["transcripts"] = "\n\n".join(episodes)
    return artifacts


def evaluation_summary(evaluation: EvaluationSummary) -> str:
    """The result of an evaluation as a Markdown table."""
    return _named_values("Evaluation", wording.evaluation_lines(evaluation))


def tick_summary(tick: Mapping[str, Any]) -> str:
    """The outcome of a retraining tick, from `Job.describe`, as a Markdown table."""
    paths = {"candidate's run": tick["run"], "champion now": tick["champion_path"]}
    return _named_values("Retraining", wording.tick_lines(tick) | paths)


def sweep_summary(sweep: Mapping[str, Any]) -> str:
    """The result of a sweep in Markdown: its winners, its files and a row for each member."""
    rows = []
    for member in sweep["members"]:
        result = member["reason"] or wording.score(member["eval_return"], None, None)
        rows.append((member["label"], member["seed"], member["status"], result))
    paths = _named_values("Sweep", {"files": sweep["sweep_dir"], "report": sweep["report"]})
    verdicts = [markdown.plain(wording.winner(best)) for best in sweep["winners"]]
    members = markdown.table(("settings", "seed", "status", "result"), rows)
    return "\n\n".join([*verdicts, paths, members])


def summary_under_way(name: str, root: Place) -> str:
    """The summary to show while the run `name` is still training in `root`."""
    lines: wording.Lines = {
        "status": "running",
        "progress": "see the Logs tab",
        "run directory": str(root),
    }
    return _named_values(name, lines)


def _summary(history: History, reword: Callable[[str], str]) -> str:
    summary = history.summary()
    if summary["reason"]:
        summary["reason"] = reword(summary["reason"])
    contents = f"{layout.CONFIG}, {layout.METRICS}, {layout.ROLLOUTS}/, {layout.CHECKPOINTS}/"
    paths = {"run directory": str(history.storage.root), "inside it": contents}
    return _named_values(history.config.name, wording.run_lines(summary) | paths)


def _learning_curve(history: History) -> str:
    """The curve as an image in Markdown. An image artifact would print its data URL as well."""
    stored_curve = history.storage.root / layout.CURVE
    if history.status.get("evaluation") and stored_curve.exists():  # The final curve is drawn.
        png = stored_curve.read_bytes()
    else:
        png = draw_curve(history)
    return f"![Return against steps](data:image/png;base64,{base64.b64encode(png).decode()})"


def _named_values(title: str, lines: wording.Lines) -> str:
    """A table of two columns, without the lines that have no value."""
    rows = [(name, value) for name, value in lines.items() if value]
    return markdown.table((title, ""), rows)


def _groups_row(line: Mapping[str, Any]) -> dict[str, Any]:
    """What the filter did in one iteration, from that iteration's metrics."""
    return {
        "iteration": line["iteration"],
        "collected": line["groups"],
        "kept": line["groups_kept"],
        "dropped": line["groups"] - line["groups_kept"],
        "dropped for a zero score": line["groups_zero"],
        "mean score of the kept": float(f"{line['kept_score_mean']:.4g}"),
    }


if __name__ == "__main__":
    print(json.dumps(of_run(History.of(sys.argv[1]))))
