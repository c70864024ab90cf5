"""The settings of the group filter, which ranks groups of episodes and keeps some to train on.

`FilterConfig` is the `filter` section of a config. `RolloutFilterConfig` configures the filter
itself, which can also be used outside a run.
"""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rllib_lite.config.kinds import Steering
from rllib_lite.config.section import Section, named_or_imported

METRICS = ("reward_variance", "reward", "reward_sum", "entropy", "entropy_variance", "length")


class _Selection(Section):
    """The settings that decide which of the ranked groups are kept."""

    filter_type: Steering[Literal["largest", "smallest"]] = "largest"
    """Whether the groups with the largest or the smallest scores are kept."""
    strategy: Steering[Literal["ratio", "top_k", "top_p", "top_p_softmax", "min_p"]] = "ratio"
    """The rule for how many of the ranked groups are kept."""
    ratio: Steering[float] = 1.0
    """The share between 0 and 1 that every strategy but top_k takes as its parameter."""
    k: Steering[int | None] = Field(None, ge=1)
    """The number of groups that the top_k strategy keeps."""
    include_zero: Steering[bool] = True
    """Whether groups that score zero are ranked too. false drops them first."""
    lower_ratio: Steering[float | None] = None
    """Drop the groups that score zero, then keep this share of the rest, from the lowest score up.
    Overrides `filter_type`, `strategy`, `ratio`, `k` and `include_zero`."""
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
    """Collect another round while fewer groups than this pass the filter (dynamic sampling)."""
    max_rounds: Steering[int] = Field(1, ge=1, le=10_000)
    """Most rounds of collection in one iteration."""
    max_skips: Steering[int] = Field(5, ge=1)
    """The run stops after this many iterations in a row in which no group passes."""

    def for_any_counts(self) -> RolloutFilterConfig:
        """Return the filter's settings without `num_groups` and `group_size`.

        A run's config has checked those counts already, and further rounds and excluded episodes
        change them.
        """
        names = set(RolloutFilterConfig.model_fields) - {"num_groups", "group_size"}
        return RolloutFilterConfig(**self.model_dump(include=names))
