"""Confirming a search's winner on seeds and episodes that had no part in choosing it.

The best of many trials was partly lucky, and so would be the best of a few that are trained again.
So there are two rounds. The finalists are trained on two fresh seeds, which picks the winner. The
winner and the user's own settings are then trained on five more, and only those give the result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rllib_lite.base.intervals import mean_interval
from rllib_lite.estimates import judging
from rllib_lite.jobs.tuning.record import Trial
from rllib_lite.jobs.tuning.scores import Scores
from rllib_lite.pipeline.verdict.pairing import paired
from rllib_lite.storage.records import ComparisonResult

_FINALISTS = 3
_SEEDS_TO_CHOOSE = 2
_SEEDS_TO_CONFIRM = 5
MOST_RUNS = _FINALISTS * _SEEDS_TO_CHOOSE + 2 * _SEEDS_TO_CONFIRM
Retrain = Callable[[Sequence[tuple[Trial, int]]], list[Scores]]
"""Trains each trial's settings with the seed beside it, and returns their scores in that order."""


@dataclass(frozen=True)
class Retrained:
    """How the settings of `trial` did on fresh seeds."""

    trial: Trial
    by_seed: dict[int, Scores]

    @property
    def means(self) -> list[float | None]:
        """Each seed's score, or None for a run that has none."""
        return [scores.mean for scores in self.by_seed.values()]

    @property
    def mean(self) -> float | None:
        """The mean over the seeds that have a score."""
        scored = [mean for mean in self.means if mean is not None]
        return fmean(scored) if scored else None

    def standing(self, sign: int) -> tuple[int, float]:
        """A sort key in which higher is better: fewer runs without a score, then a better mean."""
        return -self.means.count(None), sign * (self.mean or 0)


@dataclass(frozen=True)
class Confirmation:
    """The outcome of both rounds."""

    finalists: list[Retrained]
    """The first round. It is empty if there was only one finalist."""
    winner: Retrained | None
    """None if no trial but the user's own had a score."""
    users_own: Retrained
    interval: tuple[float, float] | None
    """The 95% interval of the winner's score minus that of the user's own settings."""
    result: ComparisonResult
    best: Retrained
    """The winner, unless it did no better than the user's own settings."""


def confirm(
    users_own: Trial, best_first: Sequence[Trial], seed: int, sign: int, retrain: Retrain
) -> Confirmation:
    """Choose the winner among the best trials, and compare it with the user's own settings.

    Args:
        users_own: Trial 0.
        best_first: The trials that have a score.
        seed: The seed of the trials. The fresh ones follow it.
        sign: 1 if a higher score is better, and otherwise -1.
        retrain: Does the training.
    """
    choosing_seeds = range(seed + 1, seed + 1 + _SEEDS_TO_CHOOSE)
    confirming_seeds = range(choosing_seeds.stop, choosing_seeds.stop + _SEEDS_TO_CONFIRM)
    rivals = [trial for trial in best_first if trial.number != users_own.number]
    candidates = [trial for trial in rivals if trial.status == "finished"][:_FINALISTS]
    if not candidates:  # A trial that was stopped early is better than no rival at all.
        candidates = rivals[:1]
    if not candidates:
        (own_runs,) = _retrained([users_own], confirming_seeds, retrain)
        return Confirmation([], None, own_runs, None, "unclear", best=own_runs)

    finalists = []
    chosen = candidates[0]
    if len(candidates) > 1:
        finalists = _retrained(candidates, choosing_seeds, retrain)
        chosen = max(finalists, key=lambda finalist: finalist.standing(sign)).trial
    winner, own_runs = _retrained([chosen, users_own], confirming_seeds, retrain)
    lead = _lead_interval(winner, own_runs, sign)
    if lead is None:
        result = _result_by_failures(winner, own_runs)
        best = winner if result == "better" else own_runs
        return Confirmation(finalists, winner, own_runs, None, result, best)
    low, high = lead
    result = judging.result_of(lead, np.array(own_runs.mean))
    best = winner if low + high > 0 else own_runs
    interval = (low, high) if sign > 0 else (-high, -low)
    return Confirmation(finalists, winner, own_runs, interval, result, best)


def _retrained(trials: Sequence[Trial], seeds: range, retrain: Retrain) -> list[Retrained]:
    scores = iter(retrain([(trial, seed) for trial in trials for seed in seeds]))
    return [Retrained(trial, {seed: next(scores) for seed in seeds}) for trial in trials]


def _lead_interval(winner: Retrained, users_own: Retrained, sign: int) -> judging.Interval | None:
    """The 95% interval of the winner's lead, where higher is better. None if it cannot be told.

    It is Student's interval over the seeds. More seeds cannot narrow what shared problems or a log
    leave open, so it is widened to include the interval over those.
    """
    if winner.mean is None or users_own.mean is None or _is_in_doubt(winner, users_own):
        return None
    worst = min(sign * mean for mean in winner.means + users_own.means if mean is not None)
    lead_by_seed = []
    leads_on_shared_cases = []
    for of_winner, of_user in zip(winner.by_seed.values(), users_own.by_seed.values(), strict=True):
        if of_winner.mean is None or of_user.mean is None:
            winners_mean = worst if of_winner.mean is None else sign * of_winner.mean
            users_mean = worst if of_user.mean is None else sign * of_user.mean
            lead_by_seed.append(winners_mean - users_mean)
            continue
        leads = _leads(of_winner, of_user, sign)
        lead_by_seed.append(float(np.nanmean(leads)))
        if of_winner.has_shared_cases:
            leads_on_shared_cases.append(leads)

    over_seeds = mean_interval(np.array(lead_by_seed))
    assert over_seeds
    over_cases = _interval_over_cases(leads_on_shared_cases) or over_seeds
    return min(over_seeds[0], over_cases[0]), max(over_seeds[1], over_cases[1])


def _leads(ours: Scores, theirs: Scores, sign: int) -> np.ndarray:
    """Our lead in each episode. One that lacks the metric counts as it does in a run's verdict."""
    assert ours.values is not None and theirs.values is not None
    our_values, their_values = paired(sign * ours.values, sign * theirs.values, ours.metric)
    leads = np.full(ours.values.shape, np.nan)
    is_left_out = np.isnan(theirs.values) & (ours.metric == "return")
    leads[~is_left_out] = our_values - their_values
    return leads


def _interval_over_cases(leads_by_seed: Sequence[np.ndarray]) -> judging.Interval | None:
    if not leads_by_seed:
        return None
    if leads_by_seed[0].ndim == 2:  # Estimates. With one seed, both were played in the same models.
        low, high = np.mean([judging.interval(leads) for leads in leads_by_seed], 0)
        return float(low), float(high)
    by_problem = np.ma.masked_invalid(leads_by_seed).mean(0)
    return mean_interval(by_problem.compressed())


def _result_by_failures(winner: Retrained, users_own: Retrained) -> ComparisonResult:
    """Without an interval, settings that always give a score beat those that never do."""
    if _is_in_doubt(winner, users_own):
        return "unclear"
    if users_own.mean is None and None not in winner.means:
        return "better"
    if winner.mean is None and None not in users_own.means:
        return "worse"
    return "unclear"


def _is_in_doubt(*sides: Retrained) -> bool:
    return any(scores.is_in_doubt for side in sides for scores in side.by_seed.values())
