"""The built-in models, and building the one that a config names."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from rllib_lite.arguments.placeholders import resolved
from rllib_lite.base.import_strings import import_callable
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.errors import FAILURES, InputError, own_traceback
from rllib_lite.policies.cores import GRUCore, LSTMCore
from rllib_lite.policies.encoders import Encoder, initialize

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_CORES = {"lstm": LSTMCore, "gru": GRUCore}
# A small last layer starts the policy near uniform (Andrychowicz et al., 2021).
_ACTOR_GAIN = 0.01


class FullyConnectedNet(nn.Module):
    """An actor and, if asked for, a critic. They share only the `Encoder`."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        output_size: int,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        channels: Sequence[int] = (16, 32, 32),
        critic: bool = True,
        cnn: str = "small",
    ) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, channels, cnn)
        widths = [self.encoder.size, *hidden]
        self.actor = _layers(widths, output_size, activation, _ACTOR_GAIN)
        self.critic = _layers(widths, 1, activation, 1.0) if critic else None

    def redraw(self) -> None:
        """In float64, whose rounding by CPU and threads does not reach float32."""
        for network, last_gain in ((self.actor, _ACTOR_GAIN), (self.critic or (), 1.0)):
            layers = list(network)[::2]
            for layer in layers:
                initialize(
                    layer.double(), last_gain if layer is layers[-1] else math.sqrt(2)
                ).float()

    def forward(self, obs: Any, state: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        self._features = self.encoder(obs)
        return self.actor(self._features), []

    def value_function(self) -> Tensor:
        """The values of the observations of the last `forward`."""
        assert self.critic is not None
        return self.critic(self._features).squeeze(-1)


class RecurrentNet(nn.Module):
    """Actor and critic each have a core of their own, so that neither loss disturbs the other."""

    def __init__(
        self, observation_space: Space[Any], output_size: int, config: ModelConfig, critic: bool
    ) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, config.channels, config.cnn)
        core, widths = _CORES[str(config.memory)], [config.memory_size, *config.hidden]
        self.actor_core = core(self.encoder.size, config.memory_size)
        self.actor = _layers(widths, output_size, config.activation, _ACTOR_GAIN)
        self.critic_core = core(self.encoder.size, config.memory_size) if critic else None
        self.critic = _layers(widths, 1, config.activation, 1.0) if critic else None

    def initial_state(self) -> list[Tensor]:
        cores: tuple[Any, ...] = (self.actor_core, self.critic_core)
        return [part for core in cores if core for part in core.initial_state()]

    def forward(self, obs: Any, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        features, split = self.encoder(obs), len(state) // (2 if self.critic_core else 1)
        remembered, after = self.actor_core(features, state[:split])
        if self.critic_core:
            self._features, rest = self.critic_core(features, state[split:])
            after += rest
        return self.actor(remembered), after

    def value_function(self) -> Tensor:
        assert self.critic is not None
        return self.critic(self._features).squeeze(-1)


def build_model(
    config: ModelConfig, spaces: tuple[Space[Any], Space[Any]], output_size: int, critic: bool
) -> Any:
    if config.memory:
        return RecurrentNet(spaces[0], output_size, config, critic)
    if not config.id:
        return FullyConnectedNet(
            *spaces,
            output_size,
            config.hidden,
            config.activation,
            config.channels,
            critic,
            config.cnn,
        )
    build = import_callable(config.id, "model.id")
    kwargs = resolved(config.kwargs)
    try:
        model = build(*spaces, output_size, **kwargs)
    except FAILURES as error:
        raise InputError(
            f"{config.id} cannot be built from (observation_space, action_space, output_size) "
            f"and model.kwargs {config.kwargs}:\n{own_traceback(error)}"
        ) from None
    if not isinstance(model, nn.Module):
        raise InputError(f"model.id {config.id} gave a {type(model).__name__}; give an nn.Module")
    return model


def _layers(widths: list[int], outputs: int, activation: str, last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [initialize(nn.Linear(before, after), math.sqrt(2)), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, initialize(nn.Linear(widths[-1], outputs), last_gain))
