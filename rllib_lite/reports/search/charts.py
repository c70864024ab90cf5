"""The charts of a hyperparameter search, as SVG. `search` is what the flow `tune` returns."""

import json
from collections.abc import Mapping
from typing import Any

from rllib_lite.reports.html.charts import panel_grid, svg
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.places import place

_STYLES: dict[str, dict[str, Any]] = {
    "stopped early": {"color": "0.65", "zorder": 2},
    "finished": {"color": "C0", "zorder": 3},
    "your own": {"color": "black", "zorder": 4},
    "winner": {"color": "C1", "zorder": 5},
    "no score": {"color": "C3", "zorder": 2},
}
"""How each kind of trial is drawn, by its name in the legend."""
_LONGEST_TICK = 16


def scores_by_setting(search: Mapping[str, Any]) -> bytes:
    """Draw a panel for each setting, with a point for each trial. No score is a cross below."""
    figure, panels = panel_grid(len(search["space"]), row_inches=2.9)
    for axes, (key, range_text) in zip(panels, search["space"].items(), strict=True):
        values = [trial["settings"][key] for trial in search["trials"]]
        positions = _place_on_axis(axes, values, range_text)
        for trial, position in zip(search["trials"], positions, strict=True):
            kind = _kind_of(search, trial)
            style = {"label": kind, **_STYLES[kind]}
            if position is None:
                continue
            if trial["score"] is None:
                axes.plot(position, 0.03, "x", transform=axes.get_xaxis_transform(), **style)
            else:
                axes.plot(position, trial["score"], "o", **style)
        axes.set(xlabel=key, ylabel=search["metric"])
    _add_legend(figure, panels)
    return svg(figure)


def trial_curves(search: Mapping[str, Any]) -> bytes:
    """Draw the curve of every trial: in evaluation, and in training."""
    from matplotlib.ticker import EngFormatter

    metric = search["metric"]
    titles = {
        f"eval_{metric}": f"{metric} in evaluation",
        "episode_return": "return in training",
        "held_out_loss": "loss on held-out episodes",
    }
    curves: dict[str, list[tuple[str, list[tuple[float, float]]]]] = {}
    against = "env_steps" if any(trial["env_steps"] for trial in search["trials"]) else "iteration"
    for trial in search["trials"]:
        run = History(storage_at(place(trial["run_dir"])))
        for name in titles:
            points = run.points(name, against)
            if name == f"eval_{metric}" and points and trial["score"] is not None:
                points = [point for point in points if point[0] < trial[against]]
                points.append((trial[against], trial["score"]))
            if points:
                curves.setdefault(name, []).append((_kind_of(search, trial), points))

    figure, panels = panel_grid(max(len(curves), 1), row_inches=4)
    for axes, name in zip(panels, curves, strict=False):
        for kind, points in curves[name]:
            x, y = zip(*points, strict=True)
            axes.plot(x, y, label=kind, linewidth=1, marker=".", markevery=[-1], **_STYLES[kind])
        axes.set(title=titles[name], xlabel="steps" if against == "env_steps" else against)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _add_legend(figure, panels)
    return svg(figure)


def _kind_of(search: Mapping[str, Any], trial: Mapping[str, Any]) -> str:
    winner = search["confirmed"]["winner"]
    if trial["number"] == 0:
        return "your own"
    if winner and trial["number"] == winner["trial"]:
        return "winner"
    if trial["score"] is None:
        return "no score"
    return "finished" if trial["status"] == "finished" else "stopped early"


def _place_on_axis(axes: Any, values: list[Any], range_text: str) -> list[float | None]:
    """Set the x axis up for a setting, and return where each of its `values` lies, if anywhere."""
    from matplotlib.ticker import LogFormatter

    if range_text.startswith("["):
        choices = [json.dumps(each, ensure_ascii=False) for each in json.loads(range_text)]
        labels = [json.dumps(value, ensure_ascii=False) for value in values]
        ticks = list(dict.fromkeys(choices + labels))
        axes.set_xticks(range(len(ticks)), [tick[-_LONGEST_TICK:] for tick in ticks])
        axes.set_xlim(-0.5, len(ticks) - 0.5)
        return [ticks.index(label) for label in labels]
    # The user's own value may be null, or 0 on a log scale.
    if range_text.startswith("log"):
        axes.set_xscale("log")
        # The default labels are formulas, which `svg` does not render.
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(LogFormatter())
        return [value if isinstance(value, int | float) and value > 0 else None for value in values]
    return [value if isinstance(value, int | float) else None for value in values]


def _add_legend(figure: Any, panels: list[Any]) -> None:
    handles_by_label: dict[str, Any] = {}
    for axes in panels:
        handles, labels = axes.get_legend_handles_labels()
        handles_by_label.update(zip(labels, handles, strict=True))
    labels = [label for label in _STYLES if label in handles_by_label]
    handles = [handles_by_label[label] for label in labels]
    figure.legend(handles, labels, loc="outside lower left", ncols=len(_STYLES), frameon=False)
