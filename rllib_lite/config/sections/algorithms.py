"""The settings of each algorithm.

The built-in ones' are here and not beside their maths, so that a config loads without torch.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Field, field_validator

from rllib_lite.base.import_strings import import_callable, is_import_string
from rllib_lite.config.kinds import Steering
from rllib_lite.config.section import Section, Widths, named_or_imported
from rllib_lite.errors import InputError, did_you_mean

ESTIMATORS = ("gae", "grpo", "dr_grpo", "rloo", "reinforce++", "reinforce++-baseline")
Schedule = Literal["constant", "linear", "cosine"]
Head = Literal["usual", "squashed", "values"]
"""What a policy's outputs are: a distribution's, those of one inside tanh, or actions' values."""
_WIDE_NETWORK = {"hidden": [256, 256], "activation": "relu"}
_CAUTIOUS_PPO = {
    "learning_rate": 3e-4,
    "epochs": 4,
    "minibatch_size": 256,
    "gamma": 0.99,
    "gae_lambda": 0.95,
}
_LANGUAGE_PPO = {
    "estimator": "grpo",
    "gamma": 1.0,
    "gae_lambda": 1.0,
    "epochs": 1,
    "minibatch_size": 65_536,
    "max_grad_norm": 1.0,
    "learning_rate_schedule": "constant",
    "normalize_rewards": False,
}


class ModelKind(NamedTuple):
    """What an algorithm's defaults may depend on."""

    width: int
    """Of the widest hidden layer."""
    activation: str
    has_cnn: bool
    is_users: bool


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
    head: ClassVar[Head] = "usual"
    suits: ClassVar[Mapping[str, Any]] = {}
    """Defaults of `iterations` and of other sections, in place of those that suit PPO."""
    suits_language: ClassVar[Mapping[str, Any]] = {}
    """The same with a language model."""
    reads: ClassVar[Literal["latest batch", "replay buffer", "offline data"]] = "latest batch"
    """Where an update's data comes from."""
    reads_rewards: ClassVar[bool] = True
    draws_single_steps: ClassVar[bool] = False
    """Whether minibatches are drawn from stored steps with replacement. Then they may be larger
    than a batch, and the model cannot be recurrent."""

    type: str = "ppo"
    """ppo, sac, dqn, bc, iql, or your own as module:Class. It decides this section's other keys."""
    window: int = Field(32, ge=1)
    """Most steps that a recurrent model's gradient goes back through."""

    @property
    def has_critic(self) -> bool:
        """Whether the policy gets a value function."""
        return True

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether a language model's loss must see all tokens of an episode at once."""
        return False

    @property
    def steps_before_updates(self) -> int:
        """How many steps a run collects before its first update."""
        return 0

    @property
    def centres_critic_returns(self) -> bool:
        """Whether a language model's critic learns returns less their mean over the batch."""
        return False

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

    def batches_read(self, steps: int) -> int:
        """How many of the latest batches an update reads, if each has `steps` steps."""
        return 1

    def defaults_for(self, model: ModelKind) -> dict[str, Any]:
        """The settings of this section whose defaults are others for that kind of model."""
        return {}

    def critic_layers(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        """For each setting that shapes networks beside the policy: how many, and their widths."""
        return {}


class UncheckedSettings(AlgorithmSettings):
    """A stored run's settings for a user's algorithm, whose code is not needed to read the run."""

    model_config = ConfigDict(extra="allow")


class PPOSettings(AlgorithmSettings):
    divergence_advice = (
        "Lower algorithm.learning_rate, or set algorithm.normalize_rewards and "
        "model.normalize_observations"
    )

    suits_language = {"algorithm": _LANGUAGE_PPO, "iterations": 30}  # noqa: RUF012

    estimator: str = "gae"
    """The advantage: gae (PPO with a critic), grpo, dr_grpo, rloo, reinforce++,
    reinforce++-baseline or module:function."""
    gamma: float = Field(0.98, ge=0, le=1)
    """Discount, for gae and reinforce++. The group estimators compare undiscounted returns."""
    gae_lambda: Steering[float] = Field(0.9, ge=0, le=1)
    """GAE's trade between bias (0) and variance (1)."""
    epochs: Steering[int] = Field(10, ge=1, le=10_000)
    """Passes over each batch."""
    minibatch_size: Steering[int] = Field(128, ge=1)
    """Most steps in one update. A batch is cut into minibatches of equal size, give or take 1."""
    learning_rate: Steering[float] = Field(2e-3, gt=0)
    """Adam's step size."""
    learning_rate_schedule: Steering[Schedule] = "linear"
    """How the learning rate falls to zero over `iterations`."""
    warmup_iterations: Steering[int] = Field(0, ge=0)
    """The learning rate rises in equal steps over so many first iterations."""
    ratio: Steering[Literal["step", "sequence"]] = "step"
    """sequence is GSPO: a language model's tokens all get their episode's geometric mean ratio."""
    max_importance: Steering[float] = Field(2.0, ge=1)
    """Where importance weights are truncated, with `rollout.overlap` or vLLM."""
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
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    center_rewards: bool = True
    """Before that, take their offset away, in a way that leaves the best policy as it is. For a
    language model's critic, take the batch's mean return from each episode."""

    @field_validator("estimator")
    @classmethod
    def _is_an_estimator(cls, value: str) -> str:
        return named_or_imported(value, ESTIMATORS)

    @property
    def has_critic(self) -> bool:
        return self.estimator == "gae"

    @property
    def needs_whole_episodes(self) -> bool:
        return self.ratio == "sequence"

    @property
    def centres_critic_returns(self) -> bool:
        return self.center_rewards and self.has_critic

    @property
    def steps_per_update(self) -> int:
        return self.minibatch_size

    def count_updates(self, steps: int) -> int:
        return self.epochs * math.ceil(steps / self.minibatch_size)

    def defaults_for(self, model: ModelKind) -> dict[str, Any]:
        if model.has_cnn or model.is_users:
            return dict(_CAUTIOUS_PPO)
        # Adam moves every weight about equally far, so a wider layer's output moves further.
        # So does that of ReLU, which has no bound.
        most = 0.25 if model.activation == "relu" else 1
        return {"learning_rate": 2e-3 * min(64 / model.width, most)}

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


class SamplingSettings(AlgorithmSettings):
    """What all algorithms share that draw their minibatches from stored steps."""

    draws_single_steps = True

    minibatch_size: Steering[int] = Field(256, ge=1, le=2**16)
    """Steps in one update, or a language model's conversations."""
    learning_rate: Steering[float] = Field(3e-4, gt=0)
    """Adam's step size."""

    @property
    def has_critic(self) -> bool:
        return False  # They make their own.

    @property
    def steps_per_update(self) -> int:
        return self.minibatch_size


class ReplaySettings(SamplingSettings):
    """Extend this for an algorithm that learns from a window over the run's own rollouts."""

    reads = "replay buffer"
    suits = {"model": _WIDE_NETWORK, "rollout": {"envs": 1, "steps": 64}}  # noqa: RUF012

    replay_steps: int = Field(1_000_000, ge=1, le=2**30)
    """The window: so many of the latest steps, rounded up to whole batches."""
    learning_starts: int = Field(100, ge=0)
    """Updates begin with the batch that brings the run to this many steps."""
    updates_per_step: Steering[float] = Field(1.0, gt=0, le=1000)
    """Updates for each step that is collected."""
    gamma: float = Field(0.99, ge=0, le=1)
    """Discount."""

    @property
    def steps_before_updates(self) -> int:
        return self.learning_starts

    def batches_read(self, steps: int) -> int:
        return math.ceil(self.replay_steps / steps)

    def count_updates(self, steps: int) -> int:
        return math.ceil(steps * self.updates_per_step)

    def updates_due(self, before: int, after: int) -> int:
        """For the batch that takes the run from `before` steps to `after`."""
        due = int(after * self.updates_per_step) - int(before * self.updates_per_step)
        return due if after >= self.learning_starts else 0


class SACSettings(ReplaySettings):
    head = "squashed"
    suits = {**ReplaySettings.suits, "iterations": 300}  # noqa: RUF012

    type: str = "sac"
    critic_hidden: Widths = (256, 256)
    """Widths of each critic's hidden layers."""
    tau: Steering[float] = Field(0.005, gt=0, le=1)
    """The share of the way to the critics that their targets go after each update."""
    normalize_rewards: bool = True
    """Learn from rewards that are shifted and scaled to mean 0 and variance 1. Stored rollouts and
    `value` stay in your units."""
    initial_temperature: float = Field(1.0, gt=0)
    """The weight of the entropy at the start. It is learned from there."""
    target_entropy: Steering[float | None] = None
    """What the temperature steers the entropy to. By default -1 for each entry of an action."""

    def critic_layers(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        return {"critic_hidden": (2, self.critic_hidden)}


class DQNSettings(ReplaySettings):
    head = "values"
    suits = {**ReplaySettings.suits, "iterations": 800}  # noqa: RUF012

    type: str = "dqn"
    minibatch_size: Steering[int] = Field(64, ge=1, le=2**16)
    """Steps in one update."""
    replay_steps: int = Field(100_000, ge=1, le=2**30)
    """The window: so many of the latest steps, rounded up to whole batches."""
    learning_starts: int = Field(1000, ge=0)
    """Updates begin with the batch that brings the run to this many steps."""
    updates_per_step: Steering[float] = Field(0.5, gt=0, le=1000)
    """Updates for each step that is collected."""
    gamma: float = Field(0.98, ge=0, le=1)
    """Discount."""
    learning_rate_schedule: Steering[Schedule] = "linear"
    """How the learning rate falls to zero over `iterations`."""
    normalize_rewards: bool = True
    """Learn from rewards that are shifted and scaled to mean 0 and variance 1. Stored rollouts and
    `value` stay in your units."""
    huber_delta: Steering[float | None] = Field(None, gt=0)
    """Errors beyond this count only in proportion, so values tend to the typical return and not
    the mean. null is the squared error."""
    n_step: Steering[int] = Field(1, ge=1, le=100)
    """Rewards that are summed before the target network takes over. More than 1 learns faster, but
    charges the exploration in the later steps to the first action."""
    target_every: Steering[int] = Field(128, ge=1)
    """The target network becomes a copy of the policy after every so many updates."""
    epsilon: Steering[float] = Field(0.05, ge=0, le=1)
    """The share of actions that is random in the end."""
    epsilon_steps: Steering[int] = Field(10_000, ge=1)
    """The steps over which that share falls to `epsilon`, from 1."""
    max_grad_norm: Steering[float | None] = Field(10.0, gt=0)
    """Gradients are scaled down to this norm. null turns that off."""

    def scheduled_values(self, iteration: int, iterations: int) -> dict[str, float]:
        rate = scheduled(self.learning_rate, self.learning_rate_schedule, iteration, iterations)
        return {"learning_rate": rate}


class OfflineSettings(SamplingSettings):
    """Extend this for an algorithm that learns from `offline.data`."""

    reads = "offline data"
    suits = {"model": _WIDE_NETWORK}  # noqa: RUF012

    updates: Steering[int] = Field(250, ge=1, le=10_000_000)
    """Updates in each iteration."""

    def count_updates(self, steps: int) -> int:
        return self.updates


class BCSettings(OfflineSettings):
    reads_rewards = False
    suits_language = {"algorithm": {"minibatch_size": 8, "updates": 25}}  # noqa: RUF012

    type: str = "bc"


class IQLSettings(OfflineSettings):
    type: str = "iql"
    gamma: float = Field(0.99, ge=0, le=1)
    """Discount."""
    critic_hidden: Widths = (256, 256)
    """Widths of the hidden layers of each critic and of the value function."""
    tau: Steering[float] = Field(0.005, gt=0, le=1)
    """The share of the way to the critics that their targets go after each update."""
    normalize_rewards: bool = True
    """Learn from rewards that are shifted and scaled to mean 0 and variance 1. Stored rollouts and
    `value` stay in your units."""
    expectile: Steering[float] = Field(0.7, gt=0, lt=1)
    """A state's value is this expectile of its logged actions' values. 0.5 is their mean."""
    sharpness: Steering[float] = Field(3.0, ge=0)
    """How much more a better action is imitated, per standard deviation of the advantages."""

    def critic_layers(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        return {"critic_hidden": (3, self.critic_hidden)}


_BUILT_IN: dict[str, tuple[type[AlgorithmSettings], str]] = {
    "ppo": (PPOSettings, "rllib_lite.algorithms.ppo:PPO"),
    "sac": (SACSettings, "rllib_lite.algorithms.off_policy.sac:SAC"),
    "dqn": (DQNSettings, "rllib_lite.algorithms.off_policy.dqn:DQN"),
    "bc": (BCSettings, "rllib_lite.algorithms.off_policy.bc:BC"),
    "iql": (IQLSettings, "rllib_lite.algorithms.off_policy.iql:IQL"),
}
"""For each name that `algorithm.type` takes, its settings and where its class is."""
_FOR_LANGUAGE = {"bc": "rllib_lite.algorithms.token_cloning:TokenCloning"}


def algorithm_class(name: str, *, for_language: bool = False) -> type:
    """The class that `algorithm.type` names."""
    places = {known: own[1] for known, own in _BUILT_IN.items()}
    places |= _FOR_LANGUAGE if for_language else {}
    found = import_callable(places.get(name, name), "algorithm.type")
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
            own = given.get("type", "ppo")
            raise InputError(
                f"algorithm.{keys[0]} is a setting of {name}, not of {own}; leave it "
                f"out, or replace the whole section with 'algorithm={{type: {own}}}'"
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
