"""The charts of the HTML report, as SVG. They compare settings, each averaged over its seeds.

A `Setting` stands for the runs that differ only in their seed.

matplotlib is slow to import, so each function imports what it needs.
"""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_lite.reports.comparing import Curve, Setting
from rllib_lite.reports.verdicts import REFERENCE_LINES, REFERENCE_NAMES, short_number
from rllib_lite.storage.records.estimates import ActionDifference, Estimate

_COLORS = 10
"""matplotlib's default cycle has this many. Further settings repeat them with other dashes."""
_DASHES = ("-", "--", ":", "-.")
_LEGEND_LINE_INCHES = 0.22


def curves(settings: Sequence[Setting], titles: Mapping[str, str]) -> bytes:
    """Draw a panel for each metric in `titles` that some run has, with a curve for each setting."""
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    curves_by_metric = {}
    for metric in titles:
        metric_curves = [setting.curve(metric) for setting in settings]
        if any(metric_curves):
            curves_by_metric[metric] = metric_curves
    figure, panels = panel_grid(max(len(curves_by_metric), 1), row_inches=3.6)
    styles = [_line_style(index) for index in range(len(settings))]
    for axes, metric in zip(panels, curves_by_metric, strict=False):
        for curve, style in zip(curves_by_metric[metric], styles, strict=True):
            if curve:
                _draw_mean_and_range(axes, curve, style)
        if metric == "eval_return":
            _draw_mean_reference_returns(axes, settings)
        axes.set(title=titles[metric], xlabel="steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    figure.set_figheight(figure.get_figheight() + _LEGEND_LINE_INCHES * len(settings))
    handles = [Line2D([], [], **style) for style in styles]
    labels = [setting.label for setting in settings]
    figure.legend(handles, labels, loc="outside lower left", frameon=False)
    return svg(figure)


def filter_decisions(settings: Sequence[Setting]) -> bytes:
    """Draw, for each setting, how many groups the filter kept and dropped in each iteration."""
    from matplotlib.ticker import MaxNLocator

    figure, panels = panel_grid(len(settings), row_inches=2.8)
    for axes, setting in zip(panels, settings, strict=True):
        _draw_group_counts(axes, setting)
        axes.set(xlabel="iteration", ylabel="groups")
        axes.set_title(setting.label, fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower left", ncols=3, frameon=False)
    return svg(figure)


def estimates(by_label: Mapping[str, Estimate]) -> bytes:
    """Draw each estimated return with its interval, beside the logged return and the baseline's."""
    figure, (axes,) = panel_grid(1, row_inches=1.4 + 0.35 * len(by_label))
    for row, estimate in enumerate(by_label.values()):
        color = "0.6" if estimate.doubt else "C0"
        label = "estimate, not to be trusted" if estimate.doubt else "estimate, with 95% interval"
        axes.plot(estimate.return_interval, [row, row], color=color)
        axes.plot(estimate.mean_return, row, "o", color=color, label=label)
        axes.plot(estimate.fitted.logged_return, row, "|k", markersize=16, label="logged return")
        if estimate.baseline:
            axes.plot(estimate.baseline["score"], row, "xC2", label="the baseline's estimate")
    axes.set_yticks(range(len(by_label)), list(by_label))
    axes.set(xlabel="return", ylim=(len(by_label) - 0.5, -0.5))
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower left", ncols=4, frameon=False)
    return svg(figure)


def action_differences(differences: Sequence[ActionDifference]) -> bytes:
    """Draw the mean action of the log and of the policy, along the column that sets them apart."""
    figure, panels = panel_grid(len(differences), row_inches=3.2)
    for axes, difference in zip(panels, differences, strict=True):
        stretches = difference["stretches"]
        ranges = []
        for stretch in stretches:
            ends = dict.fromkeys(short_number(end) for end in (stretch["low"], stretch["high"]))
            ranges.append("\nto ".join(ends))
        axes.plot([stretch["logged"] for stretch in stretches], "s-k", label="logged")
        axes.plot([stretch["policy"] for stretch in stretches], "o-C0", label="policy")
        axes.set_xticks(range(len(ranges)), ranges, fontsize=8)
        axes.set(xlabel=difference["column"], ylabel=f"mean {difference['action']}")
        share = f"{difference['share']:.0%} of the held-out steps"
        axes.set_title(f"{difference['action']} differs in {share}", fontsize=10)
        axes.legend(frameon=False)
    return svg(figure)


def _line_style(index: int) -> dict[str, Any]:
    color_cycle, color = divmod(index, _COLORS)
    return {"color": f"C{color}", "linestyle": _DASHES[color_cycle % len(_DASHES)]}


def _draw_mean_and_range(axes: Any, curve: Curve, style: Mapping[str, Any]) -> None:
    marker = "o" if len(curve.x) == 1 else ""  # A line through one point is invisible.
    axes.plot(curve.x, curve.mean, marker=marker, **style)
    axes.fill_between(curve.x, curve.low, curve.high, color=style["color"], alpha=0.18, linewidth=0)


def _draw_mean_reference_returns(axes: Any, settings: Sequence[Setting]) -> None:
    """A line for each reference, at its mean return over the runs that were compared with it."""
    returns = [run.verdict.reference_returns for setting in settings for run in setting.runs]
    for name, label in REFERENCE_NAMES.items():
        scores = [by_name[name] for by_name in returns if name in by_name]
        if scores:
            axes.axhline(np.mean(scores), label=label, linewidth=1, **REFERENCE_LINES[name])
    if any(returns):
        axes.legend(edgecolor="none", framealpha=0.9)


def _draw_group_counts(axes: Any, setting: Setting) -> None:
    collected = setting.curve("groups", "iteration")
    selected = setting.curve("groups_kept", "iteration")
    zero_score = setting.curve("groups_zero", "iteration")
    if not (collected and selected and zero_score):
        return
    dropped = np.maximum(collected.mean - selected.mean - zero_score.mean, 0)
    # Each step is centred on its iteration. The last needs a closing edge, so its value repeats.
    edges = np.append(collected.x - 0.5, collected.x[-1] + 0.5)
    layers = [np.append(y, y[-1]) for y in (selected.mean, dropped, zero_score.mean)]
    labels = ("kept", "dropped", "zero score, such as a tie")
    axes.stackplot(edges, layers, labels=labels, colors=["C2", "C1", "0.8"], step="post")


def panel_grid(count: int, row_inches: float) -> tuple[Any, list[Any]]:
    """A figure with `count` panels in at most two columns, and the axes of those panels."""
    from matplotlib.figure import Figure

    columns = min(count, 2)
    rows = math.ceil(count / columns)
    figure = Figure((10, rows * row_inches), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def svg(figure: Any) -> bytes:
    """Render `figure`."""
    from matplotlib.text import Text

    # A user's text may hold dollar signs, which must not be read as formulas.
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # It may also hold letters that the font lacks.
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
