"""What a flow run's page shows. As a program, prints that for a run directory as JSON."""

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

_MOST_ROWS, _BAR_CELLS = 200, 20
_DESCRIPTIONS = {
    "summary": "How it stands, and where the files are.",
    "learning-curve": "Return against environment steps.",
    "groups": "What the filter kept and dropped in each iteration.",
    "transcripts": "The best and the worst episode of one group.",
    "evaluation": "The score, and where each episode's is.",
}


def describe(key: str, data: Any) -> str:
    """For an artifact's card, which shows nothing of its data: not even a progress bar."""
    if key != "progress":
        return _DESCRIPTIONS[key]
    done = int(data / 100 * _BAR_CELLS)
    return f"`{'█' * done}{'░' * (_BAR_CELLS - done)}` {int(data)}%"


def of_run(
    history: History, reword: Callable[[str], str] = str, *, brief: bool = False
) -> dict[str, Any]:
    """By key: Markdown, or the rows of a table. `brief` leaves out what takes time."""
    found: dict[str, Any] = {"summary": _summary(history, reword)}
    if brief or not history.metrics():
        return found
    drawn = history.storage.root / layout.CURVE
    is_final = history.status.get("evaluation") and drawn.exists()
    picture = base64.b64encode(drawn.read_bytes() if is_final else draw_curve(history)).decode()
    # An image artifact would print its data URL as well.
    found["learning-curve"] = f"![Return against steps](data:image/png;base64,{picture})"
    if history.config.filter:
        found["groups"] = [_groups(line) for line in history.metrics()[-_MOST_ROWS:]]
    episodes = [
        f"**{markdown.plain(transcripts.title(episode, rank))}**\n\n"
        + markdown.block("\n".join(transcripts.conversation(episode["messages"])))
        for rank, episode in best_and_worst(history).items()
    ]
    if episodes:
        found["transcripts"] = "\n\n".join(episodes)
    return found


def evaluation_summary(evaluation: EvaluationSummary) -> str:
    return _facts("Evaluation", wording.evaluation_lines(evaluation))


def tick_summary(tick: Mapping[str, Any]) -> str:
    where = {"candidate's run": tick["run"], "champion now": tick["champion_path"]}
    return _facts("Retraining", wording.tick_lines(tick) | where)


def sweep_summary(sweep: Mapping[str, Any]) -> str:
    rows = [
        (
            member["label"],
            member["seed"],
            member["status"],
            member["reason"] or wording.score(member["eval_return"], None, None),
        )
        for member in sweep["members"]
    ]
    where = _facts("Sweep", {"files": sweep["sweep_dir"], "report": sweep["report"]})
    verdicts = [markdown.plain(wording.winner(one)) for one in sweep["winners"]]
    members = markdown.table(("settings", "seed", "status", "result"), rows)
    return "\n\n".join([*verdicts, where, members])


def summary_under_way(name: str, root: Place) -> str:
    lines = {"status": "running", "progress": "see the Logs tab", "run directory": str(root)}
    return _facts(name, dict(lines))


def _summary(history: History, reword: Callable[[str], str]) -> str:
    summary = history.summary()
    summary["reason"] = summary["reason"] and reword(summary["reason"])
    inside = f"{layout.CONFIG}, {layout.METRICS}, {layout.ROLLOUTS}/, {layout.CHECKPOINTS}/"
    where = {"run directory": str(history.storage.root), "inside it": inside}
    return _facts(history.config.name, wording.run_lines(summary) | where)


def _facts(title: str, lines: wording.Lines) -> str:
    return markdown.table((title, ""), ((name, value) for name, value in lines.items() if value))


def _groups(line: Mapping[str, Any]) -> dict[str, Any]:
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
