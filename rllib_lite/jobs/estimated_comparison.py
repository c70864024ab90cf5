"""Whether a candidate with no environment is promoted, going by the estimate that ended its run.

Its rival is scored in the same models, and from the same starts. Any doubt rejects the candidate.
"""

from typing import Literal

import numpy as np

from rllib_lite.errors import InputError
from rllib_lite.estimates import judging
from rllib_lite.estimates.results import read_returns
from rllib_lite.jobs.comparison import Comparison
from rllib_lite.storage import file_at
from rllib_lite.storage.history import History
from rllib_lite.storage.records import EvaluationSummary
from rllib_lite.storage.records.estimates import ESTIMATED_RETURN, Estimate


class EstimatedCandidate:
    """Compares the finished run `history`, by a one-sided test at `confidence`."""

    def __init__(self, history: History, confidence: float) -> None:
        if not history.estimate:
            raise InputError(
                "a candidate is judged by its estimated return, and offline.data has no rewards; "
                "name their column in offline.columns.reward"
            )
        self._storage = history.storage
        self._estimate: Estimate = history.estimate
        self._confidence = confidence

    @property
    def is_trusted(self) -> bool:
        """Whether its estimate has passed the checks. If not, no rival is worth estimating."""
        return not self._estimate.doubt

    def against_log(self) -> Comparison:
        """Compare it with the logging policy and then with any baseline, for want of a champion."""
        estimate = self._estimate
        if estimate.doubt:
            return self._comparison("log", estimate.fitted.logged_return, None, estimate.doubt)
        # At least as sure as the candidate's own estimate, so that the two cannot disagree.
        level = max(self._two_sided, 0.95)
        returns = self._returns("estimated_return")
        logged = self._returns("logged_return")[0]  # The table repeats them for each member.
        lead = judging.lead_over_log(returns, self._returns("behaviour_return"), logged, level)
        comparison = self._comparison("log", logged.mean(), lead, None)
        if comparison.promotes and estimate.baseline_doubt:
            return self._comparison("baseline", None, None, estimate.baseline_doubt)
        if comparison.promotes and estimate.baseline:
            lead = judging.interval(returns - self._returns("baseline_return"), level)
            comparison = self._comparison("baseline", estimate.baseline["score"], lead, None)
        return comparison.model_copy(update={"confidence": (1 + level) / 2})

    def against_champion(self, champion: EvaluationSummary) -> Comparison:
        """Compare it with the `champion`'s estimate in the candidate's own model."""
        assert champion["estimate"] and champion["results"]
        storage, results = file_at(champion["results"])
        champion_returns = read_returns(storage.fetch(results))
        lead = judging.interval(
            self._returns("estimated_return") - champion_returns, self._two_sided
        )
        doubt = None
        if not champion["estimate"]["trusted"]:
            reason = champion["estimate"]["reason"]
            doubt = (
                f"The champion cannot be estimated from this log. {reason} To go on without this "
                "champion, give the job another name."
            )
        return self._comparison("champion", champion_returns.mean(), lead, doubt)

    @property
    def _two_sided(self) -> float:
        """The level of the two-sided interval whose lower end is the one-sided bound."""
        return 2 * self._confidence - 1

    def _returns(self, column: str) -> np.ndarray:
        assert self._estimate.results
        return read_returns(self._storage.fetch(self._estimate.results), column)

    def _comparison(
        self,
        against: Literal["champion", "baseline", "log"],
        rival_return: float | None,
        lead: judging.Interval | None,
        doubt: str | None,
    ) -> Comparison:
        lower_bound = lead[0] if lead else None
        if lead and judging.result_of(lead, np.array(rival_return)) != "better":
            lower_bound = min(lead[0], 0)  # A lead that is only rounding promotes nobody.
        return Comparison(
            episodes=self._estimate.episodes,
            confidence=self._confidence,
            against=against,
            figure=ESTIMATED_RETURN,
            candidate_return=self._estimate.mean_return,
            champion_return=rival_return,
            lower_bound=lower_bound,
            doubt=doubt,
        )
