"""The `offline` section of a config, for a run that learns from logged data and collects none."""

from typing import Self

from pydantic import Field, model_validator

from rllib_lite.config.kinds import Operating
from rllib_lite.config.section import Section
from rllib_lite.config.sections.environment import Encoding

Names = str | tuple[str, ...] | None
"""A column's name, a list of names, or a pattern such as sensor_*."""


class ColumnsConfig(Section):
    """The `offline.columns` section: which columns of a table of steps hold what."""

    episode: str | None = None
    """The column that says which episode a row belongs to. Without it, episodes follow one another
    in the file."""
    step: str | None = None
    """The column with a row's position in its episode: a number or a time. Without it, the order of
    the file counts."""
    obs: Names = None
    """The observation: a column, a list of them, or a pattern such as sensor_*."""
    action: Names = None
    """The action taken on the row's observation: a column, a list of them, or a pattern."""
    reward: str | None = None
    """The column with the reward for the row's action."""
    terminated: str | None = None
    """The column that is true on a terminal step, after which nothing more can be earned."""
    truncated: str | None = None
    """The column that is true on the step after which the episode was cut short, as by a time
    limit."""
    done: str | None = None
    """The column that is true on an episode's last step, for a table that lacks `terminated`,
    `truncated` or both."""
    next_obs: Names = None
    """The observation after the action. Without it, the observation in the episode's next row is
    used."""


class SpaceConfig(Section):
    """An observation or action space, for a table of steps that comes without an environment."""

    n: int | None = Field(None, ge=1, le=2**20)
    """A Discrete space with the choices 0 to n - 1."""
    low: float | tuple[float, ...] | None = None
    """The lower bounds of a Box space, in place of `n`: one for all entries, or one for each."""
    high: float | tuple[float, ...] | None = None
    """The upper bounds of a Box space: one for all entries, or one for each."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        is_discrete = self.n is not None and self.low is None and self.high is None
        is_box = self.n is None and self.low is not None and self.high is not None
        if not (is_discrete or is_box):
            raise ValueError("give a space as {n: 4}, or as {low: -1, high: 1}")
        return self


class OfflineConfig(Section):
    """The `offline` section: where the logged data is, and how to read it."""

    data: str | tuple[str, ...] = Field(min_length=1)
    """A run directory, a Minari data set's folder or id, or a table of steps in any form that
    `env.problems` takes. For a language model, conversations. A list names several."""
    data_encoding: Encoding = None
    """The encoding of the text files of `offline.data`. See `env.problems_encoding`."""
    columns: ColumnsConfig = ColumnsConfig()
    """Which columns of a table hold what. Those with usual names are found by themselves."""
    observation_space: SpaceConfig | None = None
    """The observation space of a table without an environment. By default a Box without bounds."""
    action_space: SpaceConfig | None = None
    """The action space of a table without an environment. By default the smallest that holds the
    table's actions."""
    holdout: float = Field(0.1, ge=0, le=0.5)
    """The share of episodes that is never trained on. It gives `held_out_loss`, and the starts of
    the estimate."""
    estimate: Operating[bool] = True
    """Without an environment, end the run with an estimate of the policy's return."""
    memory_mib: int = Field(1024, ge=1)
    """The most data to hold in memory, in MiB. If there is more, each iteration reads another
    random part of this size."""

    @property
    def names(self) -> tuple[str, ...]:
        """The entries of `data` as a tuple, even if there is only one."""
        return (self.data,) if isinstance(self.data, str) else self.data
