"""The settings of a run that learns from logged steps."""

from typing import Self

from pydantic import Field, model_validator

from rllib_lite.config.section import Section
from rllib_lite.config.sections.environment import Encoding

Names = str | tuple[str, ...] | None


class ColumnsConfig(Section):
    episode: str | None = None
    """Which episode a row belongs to. Without it, episodes follow one another in the file."""
    step: str | None = None
    """A row's place in its episode: a number or a time. Without it, the order of the file."""
    obs: Names = None
    """The observation: a column, a list of them, or a pattern such as sensor_*."""
    action: Names = None
    """The action that was taken on it, in the same forms."""
    reward: str | None = None
    """The reward for that action."""
    terminated: str | None = None
    """True on the step after which nothing more can be earned."""
    truncated: str | None = None
    """True on the step after which the episode was cut short, as by a time limit."""
    done: str | None = None
    """True on an episode's last step, for a table that has only one of those two, or neither."""
    next_obs: Names = None
    """The observation after the action. Without it, that of the episode's next row."""


class SpaceConfig(Section):
    n: int | None = Field(None, ge=1, le=2**20)
    """A Discrete space with the choices 0 to n - 1."""
    low: float | tuple[float, ...] | None = None
    """Instead, a Box with these lower bounds: one for all entries, or one for each."""
    high: float | tuple[float, ...] | None = None
    """Its upper bounds."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if not (self.n is not None) == (self.low is None) == (self.high is None):
            raise ValueError("give a space as {n: 4}, or as {low: -1, high: 1}")
        return self


class OfflineConfig(Section):
    data: str | tuple[str, ...] = Field(min_length=1)
    """A run directory, a Minari data set's folder or id, or a table of steps in any form that
    `env.problems` takes. For a language model, conversations. A list names several."""
    data_encoding: Encoding = None
    """The encoding of a table's text files, as `env.problems_encoding`."""
    columns: ColumnsConfig = ColumnsConfig()
    """Which columns of a table hold what. Those with usual names are found by themselves."""
    observation_space: SpaceConfig | None = None
    """For a table without an environment. By default a Box without bounds."""
    action_space: SpaceConfig | None = None
    """The same. By default the smallest that holds the table's actions."""
    holdout: float = Field(0.1, ge=0, le=0.5)
    """The share of episodes that is never trained on, and gives `held_out_loss`."""
    memory_mib: int = Field(1024, ge=1)
    """Of data larger than this, each iteration reads another random part of this size."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.data,) if isinstance(self.data, str) else self.data
