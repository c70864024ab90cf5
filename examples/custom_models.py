"""Two models of a user's own. From this folder:

rllib-lite train cartpole-ppo model.id=custom_models:Shortcut
rllib-lite train cartpole-ppo model.id=custom_models:Remembering model.kwargs.cells=128
"""

import torch
from gymnasium import Space
from torch import Tensor, nn

from rllib_lite.policies import Encoder, FullyConnectedNet, LSTMCore


class Shortcut(nn.Module):
    """The built-in network, plus a linear path from the observation to the outputs."""

    def __init__(self, observation_space: Space, action_space: Space, output_size: int) -> None:
        super().__init__()
        self.net = FullyConnectedNet(observation_space, action_space, output_size, hidden=[32, 32])
        self.shortcut = nn.Linear(observation_space.shape[0], output_size)

    def forward(self, obs: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The action distribution's inputs, and an empty state, as this model has no memory."""
        outputs, _ = self.net(obs)  # obs is [batch, ...]
        return outputs + self.shortcut(obs), []

    def value_function(self) -> Tensor:
        """The values of the observations of the last `forward`."""
        return self.net.value_function()


class Remembering(nn.Module):
    """64 hidden units before an LSTM whose first state is learned. Takes any observation."""

    def __init__(
        self, observation_space: Space, action_space: Space, output_size: int, cells: int = 128
    ) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space)
        self.hidden = nn.Linear(self.encoder.size, 64)
        self.core = LSTMCore(64, cells)
        self.first_state = nn.Parameter(0.1 * torch.randn(2, cells))
        self.policy_head = nn.Linear(cells, output_size)
        self.value_head = nn.Linear(cells, 1)

    def initial_state(self) -> list[Tensor]:
        """The LSTM's hidden state and cell state. Having this method makes a model recurrent."""
        return list(self.first_state)

    def forward(self, obs: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The action distribution's inputs at every step, and the state after the last one."""
        hidden = self.hidden(self.encoder(obs)).relu()  # obs is [batch, time, ...]
        self.features, state = self.core(hidden, state)
        return self.policy_head(self.features), state

    def value_function(self) -> Tensor:
        """The values of the observations of the last `forward`."""
        return self.value_head(self.features).squeeze(-1)
