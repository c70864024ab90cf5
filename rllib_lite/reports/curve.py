"""The learning curve of one run, for its curve.png, its flow run's page and a notebook."""

import io
from typing import Any

from rllib_lite.pipeline.sources import source_for
from rllib_lite.reports.verdicts import REFERENCE_LINES, REFERENCE_NAMES, short_number
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Verdict


def draw_curve(history: History) -> bytes:
    """Return against environment steps as a PNG, with the filter's choices below if it has one."""
    # Slow to import. A bare Figure needs no display and leaves pyplot's state alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    config = history.config
    source = source_for(config)
    shows_groups = bool(config.filter and source.filters_every_iteration)
    heights = [3, 1] if shows_groups else [3]
    figure = Figure((7, 1 + sum(heights)), dpi=120, layout="constrained")
    grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
    panels = grid[:, 0]

    _draw_progress(panels[0], history)
    if shows_groups:
        _draw_groups(panels[1], history)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(source.steps_name)
    panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))

    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _series(history: History, metric: str) -> tuple[list[float], list[float]]:
    """The steps at which `metric` has a value, and those values."""
    points = history.points(metric)
    steps = [step for step, _ in points]
    values = [value for _, value in points]
    return steps, values


def _draw_progress(axes: Any, history: History) -> None:
    """The main panel: returns, or losses for a run that cannot be evaluated."""
    config = history.config
    summary = history.summary()
    if not config.can_evaluate:
        axes.plot(*_series(history, "loss"), color="C0", label="training")
        axes.plot(*_series(history, "held_out_loss"), color="C1", label="held out")
    elif history.points("episode_return"):
        axes.plot(*_series(history, "episode_return"), color="C0", label="training")
    steps, returns = _series(history, "eval_return")
    if steps:
        axes.plot(steps, returns, "o", color="C1", markersize=4, label="evaluation")
    if history.status.get("evaluation"):
        label = f"final evaluation: {short_number(summary['eval_return'] or 0)}"
        axes.plot(summary["env_steps"], summary["eval_return"], "*C3", markersize=11, label=label)
    _draw_reference_returns(axes, history.verdict)

    task = config.env.id if config.env.exists else "logged steps"
    axes.set_title(f"{config.name}: {task}, seed {config.seed}", parse_math=False)
    axes.set_ylabel("mean episode return" if config.can_evaluate else "loss")
    if axes.lines:
        axes.legend(edgecolor="none", framealpha=0.9)


def _draw_groups(axes: Any, history: History) -> None:
    """The lower panel: how many groups were collected, and how many the filter kept."""
    from matplotlib.ticker import MaxNLocator

    axes.fill_between(*_series(history, "groups"), step="mid", color="0.88", label="collected")
    axes.fill_between(*_series(history, "groups_kept"), step="mid", color="C2", label="kept")
    axes.set(ylabel="groups", ylim=0)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.92), ncols=2, frameon=False)


def _draw_reference_returns(axes: Any, verdict: Verdict) -> None:
    """A line at the score of each reference, if they were compared by the return."""
    for name, score in verdict.reference_returns.items():
        label = f"{REFERENCE_NAMES[name]}: {short_number(score)}"
        axes.axhline(score, label=label, linewidth=1, zorder=1, **REFERENCE_LINES[name])
