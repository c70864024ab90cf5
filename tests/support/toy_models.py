"""Users' models, right and wrong."""

import torch
from torch import nn

from rllib_lite.policies import FullyConnectedNet, GRUCore


class Composed(nn.Module):
    """Its own 3 -> 2 layer beside a built-in net with 3 outputs."""

    def __init__(self, observation_space, action_space, output_size):
        super().__init__()
        self.own = nn.Linear(3, 2)
        self.net = FullyConnectedNet(observation_space, action_space, 3, hidden=[])

    def forward(self, obs, state):
        return torch.cat([self.own(obs), self.net(obs, state)[0]], -1), []

    def value_function(self):
        return self.net.value_function()


class Noisy(FullyConnectedNet):
    def forward(self, obs, state):
        outputs, state = super().forward(obs, state)
        return outputs + torch.randn_like(outputs), state


def with_gelu(*spaces_and_size):
    """The built-in class, changed after it is made."""
    net = FullyConnectedNet(*spaces_and_size, hidden=[8])
    net.actor[1] = nn.GELU()
    nn.init.constant_(net.actor[0].bias, 0.5)
    nn.init.normal_(net.actor[2].weight)
    return net


class InPlace(FullyConnectedNet):
    def forward(self, obs, state):
        return super().forward(obs.mul_(10), state)


class Wrong(FullyConnectedNet):
    """Breaks the contract in the way that `how` names."""

    def __init__(self, *spaces_and_size, how):
        super().__init__(*spaces_and_size)
        self.how = how
        if how == "half":
            self.half()

    def forward(self, obs, state):
        outputs, _ = super().forward(obs @ torch.eye(3) if self.how == "raises" else obs)
        return {
            "bare": outputs,
            "narrow": (outputs[:, :1], []),
            "double": (outputs.double(), []),
            "squeezed": (outputs.squeeze(), []),
            "nan": (outputs * torch.nan, []),
            "stateful": (outputs, [outputs]),
        }.get(self.how, (outputs, []))

    def value_function(self):
        values = super().value_function()
        return values[:, None] if self.how == "column" else values


class Valueless(nn.Linear):
    def __init__(self, observation_space, action_space, output_size):
        super().__init__(observation_space.shape[0], output_size)

    def forward(self, obs, state):
        return super().forward(obs), []


class LayersFirst(nn.Module):
    """Returns its state as torch's own recurrent layers do."""

    def __init__(self, observation_space, action_space, output_size):
        super().__init__()
        self.core = GRUCore(observation_space.shape[0], output_size)
        self.initial_state = self.core.initial_state

    def forward(self, obs, state):
        outputs, (after,) = self.core(obs, state)
        return outputs, [after[None]]


class Forgetful(LayersFirst):
    def forward(self, obs, state):
        return self.core(obs, state)[0], state
