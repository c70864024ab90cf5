"""Settings of the group filter."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rllib_lite.config.kinds import Steering
from rllib_lite.config.section import Section, named_or_imported

METRICS = ("reward_variance", "reward", "reward_sum", "entropy", "entropy_variance", "length")


class _Selection(Section):
    filter_type: Steering[Literal["largest", "smallest"]] = "largest"
    """Which end of the ranking is kept."""
    strategy: Steering[Literal["ratio", "top_k", "top_p", "top_p_softmax", "min_p"]] = "ratio"
    """How much of the ranking is kept."""
    ratio: Steering[float] = 1.0
    """The share that every strategy but top_k works with."""
    k: Steering[int | None] = Field(None, ge=1)
    """Groups kept by top_k."""
    include_zero: Steering[bool] = True
    """False drops the groups that score zero before ranking."""
    lower_ratio: Steering[float | None] = None
    """Drop zero groups, then keep this share from the bottom. Overrides the settings above."""
    num_groups: int | None = Field(None, ge=1)
    """If given, a batch must hold this many groups."""
    group_size: int | None = Field(None, ge=1)
    """If given, every group must hold this many episodes."""

    @field_validator("ratio", "lower_ratio")
    @classmethod
    def _is_a_share(cls, value: float | None) -> float | None:
        if value is not None and not 0 <= value <= 1:
            raise ValueError("give a share between 0 and 1")
        return value

    @field_validator("metric", check_fields=False)
    @classmethod
    def _is_a_metric(cls, value: Any) -> Any:
        return value if callable(value) else named_or_imported(value, METRICS)

    @model_validator(mode="after")
    def _k_goes_with_top_k(self) -> Self:
        if self.strategy == "top_k" and self.k is None:
            raise ValueError("filter.strategy is top_k; set filter.k to the groups to keep")
        if self.strategy != "top_k" and self.k is not None:
            raise ValueError(
                f"filter.k has no effect with filter.strategy={self.strategy}; "
                "set filter.strategy=top_k or leave filter.k out"
            )
        return self


class RolloutFilterConfig(_Selection):
    """Which groups of a batch to keep."""

    metric: str | Callable[..., float] = "reward_variance"
    """The score of a group: a built-in name, `module:function`, or a function of a `Group`."""


class FilterConfig(_Selection):
    """The filter of a run, and what the run does when too few groups pass it."""

    metric: str = "reward_variance"
    """A group's score: reward_variance, reward, reward_sum, entropy, entropy_variance, length
    or module:function."""
    min_groups: Steering[int] = Field(1, ge=1)
    """Collect another round while fewer groups than this pass (dynamic sampling)."""
    max_rounds: Steering[int] = Field(1, ge=1, le=10_000)
    """Most rounds of collection in one iteration."""
    max_skips: Steering[int] = Field(5, ge=1)
    """The run stops after this many iterations in a row in which no group passes."""

    def for_any_counts(self) -> RolloutFilterConfig:
        """A run's config has checked the counts. Further rounds and exclusions change them."""
        names = set(RolloutFilterConfig.model_fields) - {"num_groups", "group_size"}
        return RolloutFilterConfig(**self.model_dump(include=names))
