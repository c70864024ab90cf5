"""The score by which a search ranks a run: `evaluation.best_by`, or else the estimated return.

Another seed plays other episodes. But held-out problems and a log's held-out episodes are the same
for every seed. So the search looks at half of those, and the confirmation at the other half.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow.parquet as pq

from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.estimates.results import read_returns
from rllib_lite.pipeline.verdict.pairing import read_scores
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Evaluation
from rllib_lite.storage.records.estimates import ESTIMATED_RETURN

Purpose = Literal["search", "confirmation"]
_FEWEST_TO_HALVE = 20


@dataclass(frozen=True)
class Scores:
    """How one run did, or why that is not known."""

    values: np.ndarray | None = None
    """A score or NaN for each episode or problem. For an estimate, [members, starts]."""
    metric: str = "return"
    why_none: str | None = None
    is_in_doubt: bool = False
    """Whether it has an estimate that cannot be trusted. Such a run may be good or bad."""
    has_shared_cases: bool = False
    """Whether every seed is scored on these same problems or starts."""
    is_fresh: bool = True
    """Whether the search and the confirmation have none of these in common."""

    @property
    def mean(self) -> float | None:
        """The run's score."""
        if self.values is None or not np.isfinite(self.values).any():
            return None
        return float(self.values[np.isfinite(self.values)].mean())


def metric_of(config: Config) -> str:
    """The name of the metric that the search ranks by."""
    return ESTIMATED_RETURN if config.ends_with_estimate else config.evaluation.best_by


def sign_of(config: Config) -> int:
    """1 if a higher value of that metric is better, and otherwise -1."""
    return -1 if config.can_evaluate and config.evaluation.lower_is_better else 1


def final_scores(run: History, purpose: Purpose) -> Scores:
    """The scores with which `run` has ended, as far as they are for `purpose`."""
    if run.final_evaluation:
        return scores_in(run.final_evaluation, run, purpose)
    estimate = run.estimate
    if not estimate:
        return Scores(why_none="its log has no rewards, so it has no estimate")
    if estimate.doubt or not estimate.results:
        return Scores(
            why_none=f"its estimate cannot be trusted. {estimate.doubt}", is_in_doubt=True
        )
    returns = read_returns(run.storage.fetch(estimate.results))
    if returns.shape[1] < _FEWEST_TO_HALVE:
        return Scores(returns, has_shared_cases=True, is_fresh=False)
    first_start = 0 if purpose == "search" else 1
    return Scores(returns[:, first_start::2], has_shared_cases=True)


def scores_in(evaluation: Evaluation, run: History, purpose: Purpose) -> Scores:
    """The scores in one `evaluation` of `run`, as far as they are for `purpose`."""
    settings = run.config.evaluation
    path = run.storage.fetch(evaluation.results)
    values = read_scores(path, settings.best_by)
    why_none = f"no episode of its evaluation has {settings.best_by}"
    scores = Scores(values, settings.best_by, why_none)
    problems = run.data.evaluation
    if not problems:
        return scores
    if problems.count < _FEWEST_TO_HALVE:
        return replace(scores, has_shared_cases=True, is_fresh=False)
    ids = pq.ParquetFile(path).read(["problem_id"])["problem_id"].to_pylist()
    is_for_search = np.array([_is_for_search(each) for each in ids[:: settings.samples]])
    is_chosen = is_for_search if purpose == "search" else ~is_for_search
    return replace(scores, values=values[is_chosen], has_shared_cases=True)


def _is_for_search(problem_id: int | str) -> bool:
    return derive_seed(0, "search", problem_id) % 2 == 0
