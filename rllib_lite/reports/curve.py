"""The learning curve."""

import io
from typing import Any

from rllib_lite.pipeline.sources import source_for
from rllib_lite.reports.verdicts import NAMES, REFERENCE_LINES, short_number
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Verdict


def draw_curve(history: History) -> bytes:
    """Return against environment steps as a PNG, with the filter's choices below if it has one."""
    # Slow to import. A bare Figure needs no display and leaves pyplot's state alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    config, summary = history.config, history.summary()

    def series(name: str) -> tuple[list[float], list[float]]:
        points = history.points(name)
        return [x for x, _ in points], [y for _, y in points]

    source = source_for(config)
    heights = [3, 1] if config.filter and source.filters_every_iteration else [3]
    figure = Figure((7, 1 + sum(heights)), dpi=120, layout="constrained")
    top, *below = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[
        :, 0
    ]
    if not config.can_evaluate:
        top.plot(*series("loss"), color="C0", label="training")
        top.plot(*series("held_out_loss"), color="C1", label="held out")
    elif series("episode_return")[0]:
        top.plot(*series("episode_return"), color="C0", label="training")
    if series("eval_return")[0]:
        top.plot(*series("eval_return"), "o", color="C1", markersize=4, label="evaluation")
    if history.status.get("evaluation"):
        label = f"final evaluation: {short_number(summary['eval_return'] or 0)}"
        top.plot(summary["env_steps"], summary["eval_return"], "*C3", markersize=11, label=label)
    _draw_references(top, history.verdict)
    task = config.env.id if config.env.exists else "logged steps"
    top.set_title(f"{config.name}: {task}, seed {config.seed}", parse_math=False)
    top.set_ylabel("mean episode return" if config.can_evaluate else "loss")
    if top.lines:
        top.legend(edgecolor="none", framealpha=0.9)
    for axes in below:
        axes.fill_between(*series("groups"), step="mid", color="0.88", label="collected")
        axes.fill_between(*series("groups_kept"), step="mid", color="C2", label="kept")
        axes.set(ylabel="groups", ylim=0)
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.92), ncols=2, frameon=False)
    for axes in (top, *below):
        axes.spines[["top", "right"]].set_visible(False)
    (top, *below)[-1].set_xlabel(source.steps_name)
    top.xaxis.set_major_formatter(EngFormatter(sep=""))
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _draw_references(axes: Any, verdict: Verdict) -> None:
    """A line at the score of each reference, if they were compared by the return."""
    if verdict.figure != "return":
        return
    for name, compared in verdict.compared_with.items():
        score = compared["score"]
        label = f"{NAMES[name]}: {short_number(score)}"
        axes.axhline(score, label=label, linewidth=1, zorder=1, **REFERENCE_LINES[name])
