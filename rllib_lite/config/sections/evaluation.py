"""The `evaluation` and `stop` sections of a config: how a run is scored, and when it ends."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rllib_lite.arguments.placeholders import comparable
from rllib_lite.config.kinds import Operating
from rllib_lite.config.section import Section
from rllib_lite.config.sections.environment import Encoding, EnvOverrides

Yardstick = dict[str, Any]
"""The settings that decide a periodic evaluation's score: see `Config.yardstick`."""
EPISODES_PER_CHUNK = 25
"""An evaluation is shared out among the collectors in chunks of this many episodes. It is fixed,
because a forward pass can round differently in a batch of another size, and results must not depend
on the number of workers."""

# `holdout: auto` holds out this share, up to about this many problems, of a large enough data set.
_AUTO_SHARE = 0.2
_AUTO_HELD_OUT = 100
_FEWEST_TO_SPLIT = 50


class EvaluationConfig(Section):
    """The `evaluation` section: the periodic evaluations, and the final one that ends a run."""

    every: Operating[int | None] = Field(10, ge=1)
    """Evaluate at the start and after every so many iterations. null evaluates at the end only."""
    episodes: Operating[int | None] = Field(10, ge=1)
    """Episodes in a periodic evaluation. With a data set, the most problems that it plays. null
    plays the episodes of the final evaluation."""
    final_episodes: Operating[int] = Field(100, ge=1)
    """Episodes in the evaluation that ends the run. With a data set, each problem plays once."""
    problems: str | None = Field(None, min_length=1)
    """A held-out data set to evaluate on, in any form that `env.problems` takes."""
    problems_encoding: Encoding = None
    """The encoding of the text files of `evaluation.problems`. See `env.problems_encoding`."""
    holdout: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None = None
    """The share of `env.problems` that is held out for evaluation, in place of
    `evaluation.problems`. auto is a fifth, up to about 100 problems, and none if there are fewer
    than 50."""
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
    """The metric that decides the best checkpoint, the verdict and the champion: return, success or
    info.NAME."""
    lower_is_better: Operating[bool] = False
    """Whether a lower mean of `evaluation.best_by` is better, as for a cost."""

    @field_validator("best_by")
    @classmethod
    def _is_a_metric(cls, value: str) -> str:
        is_info_key = value.startswith("info.") and value != "info."
        if value not in ("return", "success") and not is_info_key:
            raise ValueError(f"give return, success or info.NAME, such as info.{value}")
        return value

    @property
    def stated_holdout(self) -> float | None:
        """The held-out share if the config gives it as a number, else None."""
        return None if self.holdout == "auto" else self.holdout

    def holdout_of(self, count_problems: Callable[[], int]) -> float | None:
        """Return the share of `env.problems` to hold out, if any.

        `count_problems` reads the whole data set, so it is called only for `holdout: auto`.
        """
        if self.holdout != "auto" or self.problems:
            return self.stated_holdout
        count = count_problems()
        if count < _FEWEST_TO_SPLIT:
            return None
        return min(_AUTO_SHARE, _AUTO_HELD_OUT / count)

    @property
    def yardstick(self) -> Yardstick:
        """This section's part of `Config.yardstick`."""
        names = {"best_by", "lower_is_better", "episodes", "samples"}
        names |= {"deterministic", "max_episode_steps"}
        env = self.env.model_dump(mode="json", exclude_defaults=True)
        env = comparable({"env": env})["env"]
        return self.model_dump(mode="json", include=names) | {"env": env}


class StopConfig(Section):
    """The `stop` section: rules that finish a run before `iterations` are done."""

    eval_return: float | None = None
    """Finish once a periodic evaluation's mean return reaches this."""
    eval_success: float | None = Field(None, gt=0, le=1)
    """Finish once a periodic evaluation's success rate reaches this."""
    seconds: float | None = Field(None, gt=0)
    """Finish once training and periodic evaluation have taken this long, over all attempts."""
    patience: int | None = Field(None, ge=1)
    """Finish after this many periodic evaluations in a row that do not beat the best."""
