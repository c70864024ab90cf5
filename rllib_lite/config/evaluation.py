"""How a run is scored, and when it has done enough."""

from typing import Any

from pydantic import Field, field_validator

from rllib_lite.arguments.placeholders import comparable
from rllib_lite.config.environment import Encoding, EnvOverrides
from rllib_lite.config.kinds import Operating
from rllib_lite.config.section import Section

Yardstick = dict[str, Any]
"""A way of evaluating: see `EvaluationConfig.yardstick`."""


class EvaluationConfig(Section):
    every: Operating[int | None] = Field(10, ge=1)
    """Evaluate at the start and after every so many iterations. null evaluates at the end only."""
    episodes: Operating[int] = Field(10, ge=1)
    """Episodes in a periodic evaluation. With a data set, at most so many of its problems."""
    final_episodes: Operating[int] = Field(100, ge=1)
    """Episodes in the evaluation that ends the run. With a data set, each problem plays once."""
    problems: str | None = Field(None, min_length=1)
    """A held-out data set to evaluate on, in any form that `env.problems` takes."""
    problems_encoding: Encoding = None
    """The encoding of its text files, as `env.problems_encoding`."""
    holdout: float | None = Field(None, gt=0, lt=1)
    """Instead, the share of `env.problems` that is kept from training and evaluated on."""
    deterministic: Operating[bool] = True
    """Take the most likely action instead of sampling one."""
    samples: Operating[int] = Field(1, ge=1, le=1024)
    """How often each problem is played. Above 1, actions are sampled, and pass@k is given."""
    max_episode_steps: Operating[int | None] = Field(None, ge=1)
    """Cut evaluation episodes off at this length. By default at 10,000 steps, unless the
    environment has a time limit."""
    env: Operating[EnvOverrides] = EnvOverrides()
    """How the environment differs in evaluation."""
    baseline: Operating[str | None] = Field(None, min_length=1)
    """A policy to beat: a run directory, or module:function from an observation to an action."""
    best_by: Operating[str] = "return"
    """What decides the best checkpoint, verdict and champion: return, success or info.NAME."""
    lower_is_better: Operating[bool] = False
    """Whether the lowest mean of that is the best, as of a cost."""

    @field_validator("best_by")
    @classmethod
    def _is_a_figure(cls, value: str) -> str:
        if value not in ("return", "success") and not (value[:5] == "info." and value[5:]):
            raise ValueError(f"give return, success or info.NAME, such as info.{value}")
        return value

    @property
    def yardstick(self) -> Yardstick:
        """The settings that decide a periodic score. Scores compare only where these are equal."""
        names = {"best_by", "lower_is_better", "episodes", "samples"}
        names |= {"deterministic", "max_episode_steps"}
        env = self.env.model_dump(mode="json", exclude_defaults=True)
        env = comparable({"env": env})["env"]
        return self.model_dump(mode="json", include=names) | {"env": env}


class StopConfig(Section):
    eval_return: float | None = None
    """Finish once a periodic evaluation's mean return reaches this."""
    eval_success: float | None = Field(None, gt=0, le=1)
    """Finish once its share of successes reaches this."""
    seconds: float | None = Field(None, gt=0)
    """Finish once training and periodic evaluation have taken this long, over all attempts."""
    patience: int | None = Field(None, ge=1)
    """Finish after this many periodic evaluations in a row that do not beat the best."""
