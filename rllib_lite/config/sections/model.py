"""The `model` and `dynamics` sections of a config.

`model` shapes the policy's network, unless that is a language model. `dynamics` adds a learned
model of the environment, for DYNA.
"""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from rllib_lite.base.import_strings import is_import_string
from rllib_lite.config.kinds import Steering
from rllib_lite.config.section import Section, Widths


class ModelConfig(Section):
    """The `model` section: the built-in network's shape, or the user's own module."""

    id: str | None = None
    """Your own nn.Module as module:Class, in place of the built-in network."""
    kwargs: dict[str, JsonValue] = Field({})
    """Keyword arguments for the module that `model.id` names."""
    hidden: Widths = (64, 64)
    """Widths of the hidden layers. Actor and critic each have their own."""
    activation: Literal["tanh", "relu"] = "tanh"
    """The activation function of the hidden layers."""
    channels: Widths = (16, 32, 32)
    """Filters in each layer of the CNN that images go through. [] flattens images instead."""
    cnn: Literal["small", "nature"] = "small"
    """The CNN for images. small has the filters of `model.channels`. nature is the CNN of Mnih et
    al. (2015) for Atari."""
    memory: Literal["lstm", "gru"] | None = None
    """lstm or gru puts a recurrent core before the hidden layers."""
    memory_size: int = Field(64, ge=1)
    """The size of the recurrent core's hidden state."""
    initial_log_std: float = Field(0.0, ge=-20, le=5)
    """Log of the starting standard deviation of Box actions."""
    normalize_observations: bool = True
    """Standardise every Box observation but images by its running mean and variance. With
    `model.id` it is off by default, and applies only to floats."""

    @model_validator(mode="after")
    def _one_network(self) -> Self:
        if self.id is None and self.kwargs:
            raise ValueError("model.kwargs go to a model of your own; set model.id too")
        if self.id is not None and not is_import_string(self.id):
            raise ValueError(f"model.id is {self.id!r}; give module:Class, such as my_models:Net")
        if self.cnn == "nature" and self.channels != type(self).model_fields["channels"].default:
            raise ValueError(
                "model.cnn is nature, whose filters are fixed; leave model.channels out"
            )
        for name in ("hidden", "activation", "channels", "cnn", "memory", "memory_size"):
            if self.id and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"model.{name} shapes the built-in network, which model.id replaces; leave "
                    "it out, and give your model its arguments in model.kwargs"
                )
        return self


class DynamicsConfig(Section):
    """The `dynamics` section: an ensemble that predicts the environment, and rollouts in it."""

    train_policy_on: Literal["imagined", "real", "nothing"] = "imagined"
    """Which rollouts the policy learns from. With nothing, only the dynamics are learned."""
    members: int = Field(5, ge=1)
    """The number of networks in the dynamics ensemble."""
    hidden: Widths = (64, 64)
    """Widths of each member's hidden layers."""
    stochastic: bool = True
    """Each member predicts a normal distribution, from which imagined steps are drawn. Without it,
    a member predicts one outcome."""
    history: int = Field(200, ge=1)
    """The ensemble is fitted to the batches of this many latest iterations."""
    validation_share: float = Field(0.2, gt=0, lt=1)
    """The share of episodes that is held out from fitting, to give the validation loss."""
    max_epochs: Steering[int] = Field(20, ge=1)
    """The most epochs of fitting the ensemble in one iteration."""
    patience: Steering[int] = Field(3, ge=1)
    """Fitting stops after this many epochs in a row that do not lower the validation loss."""
    minibatch_size: Steering[int] = Field(256, ge=1)
    """Most steps in one update of the ensemble."""
    learning_rate: Steering[float] = Field(2e-3, gt=0)
    """Adam's learning rate at the start of each fit. It halves after an epoch that does not lower
    the validation loss."""
    rollouts: Steering[int] = Field(400, ge=1)
    """Imagined rollouts in each iteration. Each branches from a real observation."""
    horizon: Steering[int] = Field(10, ge=1)
    """Most steps in an imagined rollout."""
