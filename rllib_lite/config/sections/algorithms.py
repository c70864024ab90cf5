"""The `algorithm` section of a config: one settings class for each algorithm.

`algorithm.type` picks both the settings class and the algorithm's class. The settings of the
built-in algorithms are here, and not beside their maths, so that a config loads without torch.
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
"""What a policy outputs: the parameters of a distribution (usual), those of a distribution that
tanh squashes (squashed), or a Q-value for each action (values)."""
_WIDE_NETWORK = {"hidden": [256, 256], "activation": "relu"}
"""The default network of the off-policy and offline algorithms."""
_DISCOUNTS = "[0.9, 0.95, 0.98, 0.99, 0.995]"
"""The values of gamma in the default space of a search."""
_CAUTIOUS_PPO = {
    "learning_rate": 3e-4,
    "epochs": 4,
    "minibatch_size": 256,
    "gamma": 0.99,
    "gae_lambda": 0.95,
}
"""PPO's defaults for a CNN or a user's own model."""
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
"""PPO's defaults for a language model."""


class ModelKind(NamedTuple):
    """The properties of a policy's network that an algorithm's defaults may depend on."""

    width: int
    """The size of the widest hidden layer."""
    activation: str
    has_cnn: bool
    is_users: bool
    """Whether the network is the user's own, named by `model.id`."""


def scheduled(value: float, schedule: Schedule, iteration: int, iterations: int) -> float:
    """Return a scheduled setting's value at `iteration`, in a run of `iterations`.

    That is `value` at iteration 1. Unless the schedule is constant, it then falls so as to reach
    zero just after the last iteration.
    """
    progress = (iteration - 1) / iterations
    if schedule == "linear":
        return value * (1 - progress)
    if schedule == "cosine":
        return value * (1 + math.cos(math.pi * progress)) / 2
    return value


class AlgorithmSettings(Section):
    """The `algorithm` section of a config. Each algorithm's `Settings` class extends this one.

    The class variables, properties and methods tell the rest of the run what the algorithm needs.
    """

    divergence_advice: ClassVar[str] = (
        "Lower the learning rate, or scale the observations and rewards down"
    )
    """What the error message suggests when training diverges."""
    head: ClassVar[Head] = "usual"
    """The kind of output that the algorithm needs from the policy."""
    suits: ClassVar[Mapping[str, Any]] = {}
    """Defaults of `iterations` and of other sections, in place of those that suit PPO."""
    suits_language: ClassVar[Mapping[str, Any]] = {}
    """Defaults of `iterations` and of sections, in place of `suits`, for a language model."""
    reads: ClassVar[Literal["latest batch", "replay buffer", "offline data"]] = "latest batch"
    """Where an update's data comes from."""
    reads_rewards: ClassVar[bool] = True
    """Whether the algorithm needs rewards in its data. Behaviour cloning does not."""
    draws_single_steps: ClassVar[bool] = False
    """Whether minibatches are drawn from stored steps with replacement. Then they may be larger
    than a batch, and the model cannot be recurrent."""

    type: str = "ppo"
    """The algorithm: ppo, sac, dqn, bc, iql, or your own as module:Class. It decides this section's
    other keys."""
    window: int = Field(32, ge=1)
    """The most steps that a recurrent model's gradient goes back through (truncated backpropagation
    through time)."""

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
        """The most environment steps in one minibatch, if the settings decide that."""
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
        """Return the defaults of this section that differ for this kind of model, by field name."""
        return {}

    def default_space(self) -> dict[str, str]:
        """What `rllib-lite tune` searches if it is given no space: ranges, by field name."""
        return {}

    def critic_layers(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        """Map each setting that shapes critics to the number of networks and their layer widths."""
        return {}


class UncheckedSettings(AlgorithmSettings):
    """A stored run's settings for a user's algorithm, whose code is not needed to read the run."""

    model_config = ConfigDict(extra="allow")


class PPOSettings(AlgorithmSettings):
    """The settings of PPO, and of GRPO and the other variants that differ in their estimator."""

    divergence_advice = (
        "Lower algorithm.learning_rate, or set algorithm.normalize_rewards and "
        "model.normalize_observations"
    )

    suits_language = {"algorithm": _LANGUAGE_PPO, "iterations": 20}  # noqa: RUF012

    estimator: str = "gae"
    """The advantage estimator: gae (PPO with a critic), grpo, dr_grpo, rloo, reinforce++,
    reinforce++-baseline or module:function."""
    gamma: float = Field(0.98, ge=0, le=1)
    """The discount factor, for gae and reinforce++. The group estimators compare undiscounted
    returns."""
    gae_lambda: Steering[float] = Field(0.9, ge=0, le=1)
    """GAE's lambda, which trades bias (at 0) against variance (at 1)."""
    epochs: Steering[int] = Field(10, ge=1, le=10_000)
    """Passes over each batch."""
    minibatch_size: Steering[int] = Field(128, ge=1)
    """The most steps in one minibatch. A batch is cut into minibatches of equal size, give or take
    1."""
    learning_rate: Steering[float] = Field(2e-3, gt=0)
    """The learning rate of the Adam optimiser."""
    learning_rate_schedule: Steering[Schedule] = "linear"
    """How the learning rate falls to zero over `iterations`."""
    warmup_iterations: Steering[int] = Field(0, ge=0)
    """The number of iterations at the start over which the learning rate rises linearly."""
    ratio: Steering[Literal["step", "sequence"]] = "step"
    """Whether the probability ratio is per step or per sequence. sequence is GSPO: a language
    model's tokens all get their episode's geometric mean ratio."""
    max_importance: Steering[float] = Field(2.0, ge=1)
    """The upper limit of the importance weights that correct for `rollout.overlap` or vLLM."""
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
    """Gradients are clipped to this norm. null turns clipping off."""
    target_kl: Steering[float | None] = Field(None, gt=0)
    """End an iteration's updates once a minibatch's approximate KL passes 1.5 times this."""
    loss_average: Literal["step", "episode"] = "step"
    """Whether every step, or every episode, weighs the same in the loss."""
    normalize_advantages: bool = True
    """Standardise GAE's advantages over the batch."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    center_rewards: bool = True
    """Remove the rewards' offset before they are normalised, in a way that leaves the optimal
    policy unchanged. For a language model's critic, subtract the batch's mean return from each
    episode's."""

    @field_validator("estimator")
    @classmethod
    def _is_an_estimator(cls, value: str) -> str:
        return named_or_imported(value, ESTIMATORS)

    @property
    def has_critic(self) -> bool:
        """Whether the policy gets a value function, which only GAE needs."""
        return self.estimator == "gae"

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether the loss needs all tokens of an episode at once, as a sequence ratio does."""
        return self.ratio == "sequence"

    @property
    def centres_critic_returns(self) -> bool:
        """Whether a language model's critic learns returns less their mean over the batch."""
        return self.center_rewards and self.has_critic

    @property
    def steps_per_update(self) -> int:
        """The most environment steps in one minibatch."""
        return self.minibatch_size

    def count_updates(self, steps: int) -> int:
        """Return the optimiser steps for a batch of `steps` steps, over all epochs."""
        return self.epochs * math.ceil(steps / self.minibatch_size)

    def defaults_for(self, model: ModelKind) -> dict[str, Any]:
        """Return cautious defaults for a CNN or a user's model, else a learning rate by width."""
        if model.has_cnn or model.is_users:
            return dict(_CAUTIOUS_PPO)
        # Adam moves every weight about equally far, so a wider layer's output moves further.
        # So does that of ReLU, which has no bound.
        max_scale = 0.25 if model.activation == "relu" else 1
        return {"learning_rate": 2e-3 * min(64 / model.width, max_scale)}

    def default_space(self) -> dict[str, str]:
        """Return the ranges of the step size, the reuse of a batch, exploration and the horizon."""
        space = {
            "learning_rate": "log(1e-4, 1e-2)",
            "epochs": "log(3, 20)",
            "entropy_coef": "[0.0, 0.001, 0.01]",
        }
        if self.has_critic:
            space |= {"gamma": _DISCOUNTS, "gae_lambda": "linear(0.8, 0.99)"}
        return space

    def scheduled_values(self, iteration: int, iterations: int) -> dict[str, float]:
        """Return the learning rate, clip bounds and entropy coefficient at `iteration`."""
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
    """The settings shared by algorithms that sample from a replay buffer or from offline data."""

    draws_single_steps = True

    minibatch_size: Steering[int] = Field(256, ge=1, le=2**16)
    """The number of steps in one minibatch, or of conversations for a language model."""
    learning_rate: Steering[float] = Field(3e-4, gt=0)
    """The learning rate of the Adam optimiser."""

    @property
    def has_critic(self) -> bool:
        """False: these algorithms build any critics themselves, outside the policy."""
        return False

    @property
    def steps_per_update(self) -> int:
        """The number of steps in one minibatch."""
        return self.minibatch_size

    def default_space(self) -> dict[str, str]:
        """Return the ranges of the learning rate and the minibatch size."""
        return {"learning_rate": "log(5e-5, 3e-3)", "minibatch_size": "[64, 128, 256]"}


class ReplaySettings(SamplingSettings):
    """Extend this for an algorithm that learns from a replay buffer of the run's own rollouts."""

    reads = "replay buffer"
    suits = {"model": _WIDE_NETWORK, "rollout": {"envs": 1, "steps": 64}}  # noqa: RUF012

    replay_steps: int = Field(1_000_000, ge=1, le=2**30)
    """The capacity of the replay buffer, in steps. It is rounded up to whole batches."""
    learning_starts: int = Field(100, ge=0)
    """Updates begin with the batch that brings the run to this many steps."""
    updates_per_step: Steering[float] = Field(1.0, gt=0, le=1000)
    """Gradient updates for each environment step that is collected."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount factor."""

    @property
    def steps_before_updates(self) -> int:
        """How many steps a run collects before its first update."""
        return self.learning_starts

    def batches_read(self, steps: int) -> int:
        """Return how many batches of `steps` steps the replay buffer holds."""
        return math.ceil(self.replay_steps / steps)

    def count_updates(self, steps: int) -> int:
        """Return the optimiser steps for a batch of `steps` steps, rounded up."""
        return math.ceil(steps * self.updates_per_step)

    def updates_due(self, before: int, after: int) -> int:
        """Return the updates for the batch that takes the run from `before` steps to `after`.

        Counting from the run's totals carries a fraction of an update over to the next batch.
        """
        if after < self.learning_starts:
            return 0
        return int(after * self.updates_per_step) - int(before * self.updates_per_step)


class SACSettings(ReplaySettings):
    """The settings of soft actor-critic (SAC)."""

    head = "squashed"
    suits = {**ReplaySettings.suits, "iterations": 300}  # noqa: RUF012

    type: str = "sac"
    critic_hidden: Widths = (256, 256)
    """Widths of each critic's hidden layers."""
    tau: Steering[float] = Field(0.005, gt=0, le=1)
    """The Polyak coefficient: the share of the way that the target critics move towards the critics
    after each update."""
    normalize_rewards: bool = True
    """Learn from rewards that are shifted and scaled to mean 0 and variance 1. Stored rollouts and
    `value` stay in your units."""
    initial_temperature: float = Field(1.0, gt=0)
    """The starting value of the temperature, which weighs the entropy bonus and is learned."""
    target_entropy: Steering[float | None] = None
    """The policy entropy that the temperature is tuned to reach. By default -1 for each action
    dimension."""

    def default_space(self) -> dict[str, str]:
        """Add the horizon, and how fast the target critics follow."""
        return super().default_space() | {"gamma": _DISCOUNTS, "tau": "log(0.002, 0.05)"}

    def critic_layers(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        """Describe the two Q-networks."""
        return {"critic_hidden": (2, self.critic_hidden)}


class DQNSettings(ReplaySettings):
    """The settings of deep Q-learning (DQN)."""

    head = "values"
    suits = {**ReplaySettings.suits, "iterations": 800}  # noqa: RUF012

    type: str = "dqn"
    minibatch_size: Steering[int] = Field(64, ge=1, le=2**16)
    """The number of steps in one minibatch."""
    replay_steps: int = Field(100_000, ge=1, le=2**30)
    """The capacity of the replay buffer, in steps. It is rounded up to whole batches."""
    learning_starts: int = Field(1000, ge=0)
    """Updates begin with the batch that brings the run to this many steps."""
    updates_per_step: Steering[float] = Field(0.5, gt=0, le=1000)
    """Gradient updates for each environment step that is collected."""
    gamma: float = Field(0.98, ge=0, le=1)
    """The discount factor."""
    learning_rate_schedule: Steering[Schedule] = "linear"
    """How the learning rate falls to zero over `iterations`."""
    normalize_rewards: bool = True
    """Learn from rewards that are shifted and scaled to mean 0 and variance 1. Stored rollouts and
    `value` stay in your units."""
    huber_delta: Steering[float | None] = Field(None, gt=0)
    """The threshold of a Huber loss. TD errors beyond it count linearly, so values tend to the
    typical return and not the mean. null uses the squared error."""
    n_step: Steering[int] = Field(1, ge=1, le=100)
    """The number of rewards that are summed before bootstrapping from the target network. More than
    1 learns faster, but charges the exploration in the later steps to the first action."""
    target_every: Steering[int] = Field(128, ge=1)
    """The number of updates between copies of the Q-network to the target network."""
    epsilon: Steering[float] = Field(0.05, ge=0, le=1)
    """The final probability of a random action in epsilon-greedy exploration."""
    epsilon_steps: Steering[int] = Field(10_000, ge=1)
    """The number of steps over which the probability of a random action falls from 1 to
    `epsilon`."""
    max_grad_norm: Steering[float | None] = Field(10.0, gt=0)
    """Gradients are clipped to this norm. null turns clipping off."""

    def default_space(self) -> dict[str, str]:
        """Add the horizon, the targets and the final exploration."""
        space = {
            "gamma": _DISCOUNTS,
            "n_step": "[1, 3, 5]",
            "target_every": "log(16, 1000)",
            "epsilon": "log(0.01, 0.2)",
        }
        return super().default_space() | space

    def scheduled_values(self, iteration: int, iterations: int) -> dict[str, float]:
        """Return the learning rate at `iteration`."""
        rate = scheduled(self.learning_rate, self.learning_rate_schedule, iteration, iterations)
        return {"learning_rate": rate}


class OfflineSettings(SamplingSettings):
    """Extend this for an algorithm that learns from `offline.data`."""

    reads = "offline data"
    suits = {"model": _WIDE_NETWORK}  # noqa: RUF012

    updates: Steering[int] = Field(250, ge=1, le=10_000_000)
    """Gradient updates in each iteration."""

    def count_updates(self, steps: int) -> int:
        """Return the optimiser steps of one iteration, which do not depend on `steps`."""
        return self.updates


class BCSettings(OfflineSettings):
    """The settings of behaviour cloning, which for a language model is supervised fine-tuning."""

    reads_rewards = False
    suits_language = {"algorithm": {"minibatch_size": 8, "updates": 25}}  # noqa: RUF012

    type: str = "bc"


class IQLSettings(OfflineSettings):
    """The settings of implicit Q-learning (IQL)."""

    type: str = "iql"
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount factor."""
    critic_hidden: Widths = (256, 256)
    """Widths of the hidden layers of each critic and of the value function."""
    tau: Steering[float] = Field(0.005, gt=0, le=1)
    """The Polyak coefficient: the share of the way that the target critics move towards the critics
    after each update."""
    normalize_rewards: bool = True
    """Learn from rewards that are shifted and scaled to mean 0 and variance 1. Stored rollouts and
    `value` stay in your units."""
    expectile: Steering[float] = Field(0.7, gt=0, lt=1)
    """A state's value is this expectile of its logged actions' values. 0.5 is their mean."""
    sharpness: Steering[float] = Field(3.0, ge=0)
    """The inverse temperature of the advantage weights: how much more a better action is imitated,
    per standard deviation of the advantages."""

    def default_space(self) -> dict[str, str]:
        """Add the horizon, and how far the policy may depart from the logged one."""
        space = {"gamma": _DISCOUNTS, "expectile": "linear(0.6, 0.95)", "sharpness": "log(0.5, 10)"}
        return super().default_space() | space

    def critic_layers(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        """Describe the two Q-networks and the value function."""
        return {"critic_hidden": (3, self.critic_hidden)}


class _BuiltIn(NamedTuple):
    settings: type[AlgorithmSettings]
    import_string: str
    """Where the algorithm's class is. It is imported late, because it needs torch."""


_BUILT_IN = {
    "ppo": _BuiltIn(PPOSettings, "rllib_lite.algorithms.ppo:PPO"),
    "sac": _BuiltIn(SACSettings, "rllib_lite.algorithms.off_policy.sac:SAC"),
    "dqn": _BuiltIn(DQNSettings, "rllib_lite.algorithms.off_policy.dqn:DQN"),
    "bc": _BuiltIn(BCSettings, "rllib_lite.algorithms.off_policy.bc:BC"),
    "iql": _BuiltIn(IQLSettings, "rllib_lite.algorithms.off_policy.iql:IQL"),
}
"""The built-in algorithms, by the name that `algorithm.type` takes."""
_FOR_LANGUAGE = {"bc": "rllib_lite.algorithms.token_cloning:TokenCloning"}
"""The built-in algorithms that have another class for a language model."""


def algorithm_class(name: str, *, for_language: bool = False) -> type:
    """Import the class that `algorithm.type` names.

    Args:
        name: A built-in algorithm's name, or `module:Class`.
        for_language: Whether the policy is a language model.
    """
    if for_language and name in _FOR_LANGUAGE:
        import_string = _FOR_LANGUAGE[name]
    elif name in _BUILT_IN:
        import_string = _BUILT_IN[name].import_string
    else:
        import_string = name
    algorithm = import_callable(import_string, "algorithm.type")
    if not (isinstance(algorithm, type) and callable(getattr(algorithm, "update", None))):
        raise InputError(
            f"algorithm.type is {name}; name a class with a method update(experience, iteration)"
        )
    return algorithm


def refuse_settings_of_others(section: object, chosen: type[AlgorithmSettings]) -> None:
    """Refuse a key of the raw `section` that belongs to another algorithm than the `chosen` one.

    This happens easily: a recipe's settings stay when `algorithm.type` alone is overridden.
    """
    if not isinstance(section, Mapping) or chosen is UncheckedSettings:
        return
    chosen_name = section.get("type", "ppo")
    for name, built_in in _BUILT_IN.items():
        foreign_keys = built_in.settings.model_fields.keys() - chosen.model_fields
        for key in section:
            if key in foreign_keys:
                raise InputError(
                    f"algorithm.{key} is a setting of {name}, not of {chosen_name}; leave it "
                    f"out, or replace the whole section with 'algorithm={{type: {chosen_name}}}'"
                )


def settings_class(section: object, *, may_import: bool = True) -> type[AlgorithmSettings]:
    """Return the class that validates `section`, the raw value of a config's `algorithm`.

    Without `may_import`, a user's algorithm is not imported, and gets `UncheckedSettings`.
    """
    name = str(section.get("type", "ppo")) if isinstance(section, Mapping) else "ppo"
    if name in _BUILT_IN:
        return _BUILT_IN[name].settings
    if not is_import_string(name):
        raise InputError(
            f"algorithm.type is {name}; give {', '.join(_BUILT_IN)} or module:Class."
            + did_you_mean(name, _BUILT_IN)
        )
    if not may_import:
        return UncheckedSettings
    user_class = getattr(algorithm_class(name), "Settings", AlgorithmSettings)
    if not (isinstance(user_class, type) and issubclass(user_class, AlgorithmSettings)):
        raise InputError(f"{name}.Settings must extend rllib_lite.algorithms.AlgorithmSettings")
    return user_class
