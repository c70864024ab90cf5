"""The settings of each algorithm.

The built-in ones' are here and not beside their maths, so that a config loads without torch.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from rllib_lite.config.kinds import Steering
from rllib_lite.config.section import Section, named_or_imported
from rllib_lite.errors import InputError, did_you_mean
from rllib_lite.import_strings import import_callable, is_import_string

ESTIMATORS = ("gae", "grpo", "dr_grpo", "rloo", "reinforce++", "reinforce++-baseline")
Schedule = Literal["constant", "linear", "cosine"]


def scheduled(value: float, schedule: Schedule, iteration: int, iterations: int) -> float:
    """`value` at iteration 1, falling towards zero just after the last."""
    progress = (iteration - 1) / iterations
    if schedule == "linear":
        return value * (1 - progress)
    if schedule == "cosine":
        return value * (1 + math.cos(math.pi * progress)) / 2
    return value


class AlgorithmSettings(Section):
    """The section `algorithm` of a config. An algorithm's own `Settings` class extends it."""

    divergence_advice: ClassVar[str] = (
        "Lower the learning rate, or scale the observations and rewards down"
    )

    type: str = "ppo"
    """ppo, or your own as module:Class, whose settings then replace the others of this section."""
    window: int = Field(32, ge=1)
    """Most steps that a recurrent model's gradient goes back through."""

    @property
    def has_critic(self) -> bool:
        """Whether the policy gets a value function."""
        return True

    @property
    def steps_per_update(self) -> int | None:
        """The most steps in one optimiser step, if the settings decide that."""
        return None

    def count_updates(self, steps: int) -> int | None:
        """The optimiser steps for a batch of `steps` steps, if the settings decide that."""
        return None

    def scheduled_values(self, iteration: int, iterations: int) -> dict[str, float]:
        """The settings that follow a schedule, as they stand at `iteration`."""
        return {}


class UncheckedSettings(AlgorithmSettings):
    """A stored run's settings for a user's algorithm, whose code is not needed to read the run."""

    model_config = ConfigDict(extra="allow")


class PPOSettings(AlgorithmSettings):
    divergence_advice = (
        "Lower algorithm.learning_rate, or set algorithm.normalize_rewards and "
        "model.normalize_observations"
    )

    estimator: str = "gae"
    """The advantage: gae (PPO with a critic), grpo, dr_grpo, rloo, reinforce++,
    reinforce++-baseline or module:function."""
    gamma: float = Field(0.99, ge=0, le=1)
    """Discount, for gae and reinforce++. The group estimators compare undiscounted returns."""
    gae_lambda: Steering[float] = Field(0.95, ge=0, le=1)
    """GAE's trade between bias (0) and variance (1)."""
    epochs: Steering[int] = Field(4, ge=1)
    """Passes over each batch."""
    minibatch_size: Steering[int] = Field(256, ge=1)
    """Most steps in one update. A batch is cut into minibatches of equal size, give or take 1."""
    learning_rate: Steering[float] = Field(3e-4, gt=0)
    """Adam's step size."""
    learning_rate_schedule: Steering[Schedule] = "constant"
    """How the learning rate falls to zero over `iterations`."""
    clip_low: Steering[float] = Field(0.2, gt=0, le=1)
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: Steering[float] = Field(0.2, gt=0)
    """The probability ratio is clipped above at 1 + clip_high."""
    clip_schedule: Steering[Schedule] = "constant"
    """How both clip bounds fall to zero over `iterations`."""
    value_coef: Steering[float] = Field(0.5, ge=0)
    """Weight of the critic's squared error."""
    entropy_coef: Steering[float] = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    entropy_schedule: Steering[Schedule] = "constant"
    """How the entropy bonus falls to zero over `iterations`."""
    max_grad_norm: Steering[float | None] = Field(0.5, gt=0)
    """Gradients are scaled down to this norm. null turns that off."""
    target_kl: Steering[float | None] = Field(None, gt=0)
    """End an iteration's updates once a minibatch's approximate KL passes 1.5 times this."""
    loss_average: Literal["step", "episode"] = "step"
    """Whether every step, or every episode, weighs the same in the loss."""
    normalize_advantages: bool = True
    """Standardise gae's advantages over the batch."""
    normalize_rewards: bool = False
    """Divide rewards by the running standard deviation of the discounted return."""

    @field_validator("estimator")
    @classmethod
    def _is_an_estimator(cls, value: str) -> str:
        return named_or_imported(value, ESTIMATORS)

    @property
    def has_critic(self) -> bool:
        return self.estimator == "gae"

    @property
    def steps_per_update(self) -> int:
        return self.minibatch_size

    def count_updates(self, steps: int) -> int:
        return self.epochs * math.ceil(steps / self.minibatch_size)

    def scheduled_values(self, iteration: int, iterations: int) -> dict[str, float]:
        schedules = {
            "learning_rate": self.learning_rate_schedule,
            "clip_low": self.clip_schedule,
            "clip_high": self.clip_schedule,
            "entropy_coef": self.entropy_schedule,
        }
        return {
            name: scheduled(getattr(self, name), schedule, iteration, iterations)
            for name, schedule in schedules.items()
        }


_BUILT_IN: dict[str, tuple[type[AlgorithmSettings], str]] = {
    "ppo": (PPOSettings, "rllib_lite.algorithms.ppo:PPO"),
}
"""For each name that `algorithm.type` takes, its settings and where its class is."""


def algorithm_class(name: str) -> type:
    """The class that `algorithm.type` names."""
    found = import_callable(_BUILT_IN[name][1] if name in _BUILT_IN else name, "algorithm.type")
    if not (isinstance(found, type) and callable(getattr(found, "update", None))):
        raise InputError(
            f"algorithm.type is {name}; name a class with a method update(experience, iteration)"
        )
    return found


def refuse_settings_of_others(section: object, chosen: type[AlgorithmSettings]) -> None:
    """A recipe's settings stay in place when `algorithm.type` alone is overridden."""
    given = section if isinstance(section, Mapping) and chosen is not UncheckedSettings else {}
    for name, (other, _) in _BUILT_IN.items():
        if keys := [key for key in given if key in other.model_fields.keys() - chosen.model_fields]:
            raise InputError(
                f"algorithm.{keys[0]} is a setting of {name}, not of {given['type']}; leave it "
                f"out, or replace the whole section with 'algorithm={{type: {given['type']}}}'"
            )


def settings_class(section: object, *, may_import: bool = True) -> type[AlgorithmSettings]:
    """The class that checks `section`, the raw value of a config's `algorithm`."""
    name = str(section.get("type", "ppo")) if isinstance(section, Mapping) else "ppo"
    if name in _BUILT_IN:
        return _BUILT_IN[name][0]
    if not is_import_string(name):
        raise InputError(
            f"algorithm.type is {name}; give {', '.join(_BUILT_IN)} or module:Class."
            + did_you_mean(name, _BUILT_IN)
        )
    if not may_import:
        return UncheckedSettings
    found = getattr(algorithm_class(name), "Settings", AlgorithmSettings)
    if not (isinstance(found, type) and issubclass(found, AlgorithmSettings)):
        raise InputError(f"{name}.Settings must extend rllib_lite.algorithms.AlgorithmSettings")
    return found
