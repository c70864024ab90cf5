"""The report's sections on runs of several agents: their returns, their games and their pools."""

from collections.abc import Iterator, Sequence

from rllib_lite.agents import game_metrics
from rllib_lite.agents.chunks import INFO
from rllib_lite.errors import counted
from rllib_lite.reports.comparing import Setting
from rllib_lite.reports.games import game_lines
from rllib_lite.reports.html import charts
from rllib_lite.reports.html.page import picture, table, tag

_MOST_CURVES = 8


def agents_and_games(settings: Sequence[Setting]) -> Iterator[str]:
    """The sections on those of `settings` that have several agents."""
    rows = []
    titles: dict[str, str] = {}
    for setting in settings:
        for run in setting.runs:
            info = run.final_evaluation.info if run.final_evaluation else {}
            for label, text in game_lines(info).items():
                if text:
                    rows.append((setting.label, run.config.seed, label, text))
            titles |= _curve_titles(info)
    if not rows:
        return
    yield tag("h3", "Agents and games")
    yield tag("p", "Each return above is the mean over the learning agents, and not their sum.")
    yield table(("setting", "seed", "", "in the final evaluation"), rows)
    if len(titles) > 1:
        shown = dict(list(titles.items())[:_MOST_CURVES])
        yield picture(charts.curves(settings, shown), "Returns of the policies, and games")
    for setting in settings:
        yield from _pool(setting)


def _curve_titles(info: dict[str, float]) -> dict[str, str]:
    """The titles of the curves for a run whose final evaluation has `info`, by their metrics."""
    if INFO + "wins" in info:
        names = ("wins", "losses")
        return {f"eval_{INFO}{name}": f"Share of {name} against all opponents" for name in names}
    prefix = INFO + game_metrics.POLICY_MEAN_RETURN
    return {
        name: f"Mean return of {name.removeprefix(prefix)} in training"
        for name in info
        if name.startswith(prefix)
    }


def _pool(setting: Setting) -> Iterator[str]:
    """How the members of the pool do against each other, in the first run of `setting`."""
    run = setting.runs[0]
    tournament = run.verdict.tournament
    if not tournament:
        return
    yield tag("h3", f"The pool of {setting.label}, seed {run.config.seed}")
    yield tag(
        "p",
        "How far the mean return of the weights in each row lies above that of those in each "
        f"column, over {counted(tournament.episodes, 'episode')} from every side. Both players "
        "sample. If later weights lose to earlier ones, training goes round in circles.",
    )
    rows = []
    for row, iteration in enumerate(tournament.iterations):
        leads = enumerate(tournament.leads[row])
        rows.append(
            [iteration, *("" if column == row else f"{lead:+.3g}" for column, lead in leads)]
        )
    yield table(["iteration", *tournament.iterations], rows)
