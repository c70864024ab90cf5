"""The built-in models, and building the one that a config names.

A model's `forward(obs, state)` gives the outputs that the action distribution takes, and the next
recurrent state. docs/models.md has the whole contract, which a user's model follows too.
"""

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
from rllib_lite.policies.encoders import HIDDEN_GAIN, Encoder, initialize

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_CORES: dict[str, type[LSTMCore | GRUCore]] = {"lstm": LSTMCore, "gru": GRUCore}
# A small last layer starts the policy near uniform (Andrychowicz et al., 2021).
_ACTOR_GAIN = 0.01
_CRITIC_GAIN = 1.0


class FullyConnectedNet(nn.Module):
    """An actor and, if asked for, a critic. They share only the `Encoder`.

    Args:
        observation_space: The space of one observation.
        action_space: Not used. Every model is built from the same first three arguments.
        output_size: How many outputs the action distribution takes.
        hidden: The widths of the hidden layers, in the actor and in the critic.
        activation: tanh or relu.
        channels: The number of filters in each layer of an image's CNN. If empty, images are
            flattened.
        critic: Whether to build the critic, which `value_function` needs.
        cnn: small for `ConvNet`, or nature for the CNN of Mnih et al. (2015).
    """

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
        self.actor = _mlp(widths, output_size, activation, _ACTOR_GAIN)
        self.critic = _mlp(widths, 1, activation, _CRITIC_GAIN) if critic else None

    def redraw(self) -> None:
        """Draw the actor's and the critic's first weights again, so that they suit any machine.

        They are drawn in float64, whose rounding by CPU and threads does not reach float32.
        """
        _redraw(self.actor, _ACTOR_GAIN)
        if self.critic is not None:
            _redraw(self.critic, _CRITIC_GAIN)

    def forward(self, obs: Any, state: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        """The actor's outputs, and an empty state, since this network has no memory."""
        self._features = self.encoder(obs)
        return self.actor(self._features), []

    def value_function(self) -> Tensor:
        """The values of the observations of the last `forward`."""
        assert self.critic is not None
        return self.critic(self._features).squeeze(-1)


class RecurrentNet(nn.Module):
    """The network of `model.memory`: an encoder, an LSTM or GRU core, and then dense layers.

    Actor and critic each have a core of their own, so that neither loss disturbs the other. The
    state lists the actor's tensors, and then the critic's.
    """

    def __init__(
        self, observation_space: Space[Any], output_size: int, config: ModelConfig, critic: bool
    ) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, config.channels, config.cnn)
        core_class = _CORES[str(config.memory)]
        widths = [config.memory_size, *config.hidden]
        self.actor_core = core_class(self.encoder.size, config.memory_size)
        self.actor = _mlp(widths, output_size, config.activation, _ACTOR_GAIN)
        self.critic_core = core_class(self.encoder.size, config.memory_size) if critic else None
        self.critic = _mlp(widths, 1, config.activation, _CRITIC_GAIN) if critic else None

    def initial_state(self) -> list[Tensor]:
        """The state that an episode starts in, without a batch axis."""
        state = self.actor_core.initial_state()
        if self.critic_core:
            state += self.critic_core.initial_state()
        return state

    def forward(self, obs: Any, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The actor's outputs for `obs`, [batch, time, ...], and the state after the last step."""
        features = self.encoder(obs)
        actor_parts = len(state) // 2 if self.critic_core else len(state)
        actor_features, next_state = self.actor_core(features, state[:actor_parts])
        if self.critic_core:
            self._features, next_critic_state = self.critic_core(features, state[actor_parts:])
            next_state += next_critic_state
        return self.actor(actor_features), next_state

    def value_function(self) -> Tensor:
        """The values of the observations of the last `forward`."""
        assert self.critic is not None
        return self.critic(self._features).squeeze(-1)


def build_model(
    config: ModelConfig, spaces: tuple[Space[Any], Space[Any]], output_size: int, critic: bool
) -> Any:
    """Build the model that `config` asks for: a built-in one, or the user's `model.id`.

    Args:
        config: The run's `model` section.
        spaces: The observation space and the action space.
        output_size: How many outputs the action distribution takes.
        critic: Whether a built-in model gets a critic.
    """
    observation_space, action_space = spaces
    if config.memory:
        return RecurrentNet(observation_space, output_size, config, critic)
    if not config.id:
        return FullyConnectedNet(
            observation_space,
            action_space,
            output_size,
            hidden=config.hidden,
            activation=config.activation,
            channels=config.channels,
            critic=critic,
            cnn=config.cnn,
        )
    build = import_callable(config.id, "model.id")
    kwargs = resolved(config.kwargs)
    try:
        model = build(observation_space, action_space, output_size, **kwargs)
    except FAILURES as error:
        raise InputError(
            f"{config.id} cannot be built from (observation_space, action_space, output_size) "
            f"and model.kwargs {config.kwargs}:\n{own_traceback(error)}"
        ) from None
    if not isinstance(model, nn.Module):
        raise InputError(f"model.id {config.id} gave a {type(model).__name__}; give an nn.Module")
    return model


def _mlp(widths: list[int], outputs: int, activation: str, last_gain: float) -> nn.Sequential:
    """Dense layers with activations between. `widths` has the inputs, then each hidden layer."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers.append(initialize(nn.Linear(fan_in, fan_out), HIDDEN_GAIN))
        layers.append(_ACTIVATIONS[activation]())
    layers.append(initialize(nn.Linear(widths[-1], outputs), last_gain))
    return nn.Sequential(*layers)


def linear_layers(mlp: nn.Sequential) -> list[Any]:
    """The layers with weights of a built-in actor or critic. Activations lie between them."""
    return list(mlp)[::2]


def _redraw(mlp: nn.Sequential, last_gain: float) -> None:
    layers = linear_layers(mlp)
    for layer in layers:
        gain = last_gain if layer is layers[-1] else HIDDEN_GAIN
        layer.double()
        initialize(layer, gain)
        layer.float()
