"""The pictures of a comparison, as SVG."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_lite.reports.comparing import Setting
from rllib_lite.reports.verdicts import NAMES, REFERENCE_LINES

_DASHES = ("-", "--", ":", "-.")


def _grid(count: int, columns: int, height: float) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # Slow to import.

    rows = math.ceil(count / columns)
    figure = Figure((10, rows * height), layout="constrained")
    every = [figure.add_subplot(rows, columns, at + 1) for at in range(count)]
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, every


def _svg(figure: Any) -> bytes:
    # A user's text may hold dollar signs, and letters that the font lacks.
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_parse_math(False)
    with warnings.catch_warnings(action="ignore"):
        figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return picture.getvalue()


def curves(settings: Sequence[Setting], titles: Mapping[str, str]) -> bytes:
    """A panel for each metric that `titles` names and some run has."""
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    found = {metric: [setting.curve(metric) for setting in settings] for metric in titles}
    found = {metric: own for metric, own in found.items() if any(own)}
    columns = max(min(len(found), 2), 1)
    figure, panels = _grid(max(len(found), 1), columns, 3.6)
    styles: list[Any] = [
        {"color": f"C{at % 10}", "linestyle": _DASHES[at // 10 % 4]} for at in range(len(settings))
    ]
    for axes, (metric, own) in zip(panels, found.items(), strict=False):
        for curve, style in zip(own, styles, strict=True):
            if curve:
                axes.plot(curve.x, curve.mean, marker="o" if len(curve.x) == 1 else "", **style)
                axes.fill_between(
                    curve.x, curve.low, curve.high, color=style["color"], alpha=0.18, linewidth=0
                )
        if metric == "eval_return":
            _draw_references(axes, settings)
        axes.set(title=titles[metric], xlabel="steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.set_figheight(figure.get_figheight() + 0.22 * len(settings))
    lines, labels = [Line2D([], [], **style) for style in styles], [s.label for s in settings]
    figure.legend(lines, labels, loc="outside lower left", frameon=False)
    return _svg(figure)


def _draw_references(axes: Any, settings: Sequence[Setting]) -> None:
    """A line for each reference, at its mean return over the runs that were compared with it."""
    verdicts = [run.verdict for setting in settings for run in setting.runs]
    compared = [verdict.compared_with for verdict in verdicts if verdict.figure == "return"]
    for name, label in NAMES.items():
        scores = [own[name]["score"] for own in compared if name in own]
        if scores:
            axes.axhline(np.mean(scores), label=label, linewidth=1, **REFERENCE_LINES[name])
    if any(compared):
        axes.legend(edgecolor="none", framealpha=0.9)


def filter_decisions(settings: Sequence[Setting]) -> bytes:
    """For each setting, what became of an iteration's groups, as the mean of its seeds."""
    from matplotlib.ticker import MaxNLocator

    figure, panels = _grid(len(settings), min(len(settings), 2), 2.8)
    for axes, setting in zip(panels, settings, strict=True):
        total, kept, zero = (
            setting.curve(name, "iteration") for name in ("groups", "groups_kept", "groups_zero")
        )
        if total and kept and zero:
            rest = np.maximum(total.mean - kept.mean - zero.mean, 0)
            labels = "kept", "dropped", "zero score, such as a tie"
            edges = np.append(total.x - 0.5, total.x[-1] + 0.5)
            layers = [np.append(y, y[-1]) for y in (kept.mean, rest, zero.mean)]
            axes.stackplot(edges, layers, labels=labels, colors=["C2", "C1", "0.8"], step="post")
        axes.set(xlabel="iteration", ylabel="groups")
        axes.set_title(setting.label, fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower left", ncols=3, frameon=False)
    return _svg(figure)
