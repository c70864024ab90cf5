"""The learning curve."""

import io

from rllib_lite.storage.history import History


def draw_curve(history: History) -> bytes:
    """Return against environment steps as a PNG, with the filter's choices below if it has one."""
    # Slow to import. A bare Figure needs no display and leaves pyplot's state alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    config, metrics, summary = history.config, history.metrics(), history.summary()

    def series(name: str) -> tuple[list[float], list[float]]:
        points = [(line["env_steps"] or 0, line.get(name)) for line in metrics]
        return [x for x, y in points if y is not None], [y for _, y in points if y is not None]

    heights = [3, 1] if config.filter else [3]
    figure = Figure((7, 1 + sum(heights)), dpi=120, layout="constrained")
    top, *below = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[
        :, 0
    ]
    top.plot(*series("episode_return"), color="C0", label="training")
    if series("eval_return")[0]:
        top.plot(*series("eval_return"), "o", color="C1", markersize=4, label="evaluation")
    if history.status.get("evaluation"):
        label = f"final evaluation: {summary['eval_return']:.4g}"
        top.plot(summary["env_steps"], summary["eval_return"], "*C3", markersize=11, label=label)
    top.set_title(f"{config.name}: {config.env.id}, seed {config.seed}", parse_math=False)
    top.set_ylabel("mean episode return")
    top.legend(frameon=False)
    for axes in below:
        axes.fill_between(*series("groups"), step="mid", color="0.88", label="collected")
        axes.fill_between(*series("groups_kept"), step="mid", color="C2", label="kept")
        axes.set(ylabel="groups", ylim=0)
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.92), ncols=2, frameon=False)
    for axes in (top, *below):
        axes.spines[["top", "right"]].set_visible(False)
    (top, *below)[-1].set_xlabel("environment steps")
    top.xaxis.set_major_formatter(EngFormatter(sep=""))
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
