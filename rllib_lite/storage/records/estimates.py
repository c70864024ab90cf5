"""The records of an estimate from a log, which pass between stages and into the journal."""

from pydantic import Field
from typing_extensions import TypedDict  # Pydantic refuses typing's before Python 3.12.

from rllib_lite.storage.records import Compared, ComparisonResult, EstimateSummary, File, Result

ESTIMATED_RETURN = "estimated return"
"""What is compared and ranked where there is no environment to play in."""


class Fitted(Result):
    """The result of fitting a model to a log."""

    model: File | None = None
    """None if the log cannot support one."""
    has_rewards: bool = True
    logged_return: float | None = None
    """The mean return of the episodes that an estimate starts from, or without a model of all."""
    doubt: str | None = None
    """Why the log cannot support a decision, and what data would help."""

    @property
    def files(self) -> tuple[File, ...]:
        """The model, if there is one."""
        return (self.model,) if self.model else ()


class ColumnError(TypedDict):
    """How well the model predicts one column of held-out steps, as root mean squared errors."""

    column: str
    error: float
    naive_error: float
    """The error of predicting no change, or the column's mean, whichever is smaller."""


class Stretch(TypedDict):
    """The mean actions in the steps where a column of the observation is from `low` to `high`."""

    low: float
    high: float
    logged: float
    policy: float


class ActionDifference(TypedDict):
    """How one entry of the policy's action differs from the logged one, on held-out steps."""

    action: str
    share: float
    """The share of the steps in which the two differ."""
    column: str
    """The column of the observation that best explains the difference."""
    stretches: list[Stretch]


class Estimate(Result):
    """What a policy is estimated to earn, and how that compares with the logging policy."""

    fitted: Fitted
    mean_return: float | None = None
    """None, like the next four, if there is no model."""
    return_interval: tuple[float, float] | None = None
    outside_log: float | None = None
    """The share of the policy's steps in the model that leave what the log covers."""
    difference_interval: tuple[float, float] | None = None
    """The 95% interval for the policy's lead over the logging policy."""
    results: File | None = None
    """The table of the returns in the model."""
    episodes: int = 0
    """The number of held-out episodes from whose starts the policy was played."""
    result: ComparisonResult = "unclear"
    doubt: str | None = None
    """Why the estimate is not to be trusted, and what data would help. None if it passed."""
    baseline: Compared | None = None
    baseline_doubt: str | None = None
    """Why the baseline's own estimate is not to be trusted, or why it has none."""
    column_errors: list[ColumnError] = Field([])
    action_differences: list[ActionDifference] = Field([])

    @property
    def files(self) -> tuple[File, ...]:
        """The model and the table of returns, if there are any."""
        return self.fitted.files + ((self.results,) if self.results else ())

    @property
    def compared_with(self) -> dict[str, Compared]:
        """The comparison with the baseline, in the form that a verdict has."""
        return {"baseline": self.baseline} if self.baseline else {}

    def summary(self) -> EstimateSummary:
        """The estimate as the commands' JSON has it."""
        reason = self.doubt
        if not reason and self.result == "unclear":
            reason = (
                "Its difference from the logged return is within the estimate's error. More "
                "episodes would narrow that."
            )
        return {
            "return": self.mean_return,
            "interval": list(self.return_interval) if self.return_interval else None,
            "logged_return": self.fitted.logged_return,
            "outside_log": self.outside_log,
            "result": self.result,
            "difference_interval": list(self.difference_interval)
            if self.difference_interval
            else None,
            "episodes": self.episodes,
            "trusted": not self.doubt,
            "reason": reason,
            "baseline_reason": self.baseline_doubt,
        }
