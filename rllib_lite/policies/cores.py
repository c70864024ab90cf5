"""Recurrent cores: an LSTM and a GRU with one interface, for `RecurrentNet` and users' models.

Features are [batch, time, size]. A state is a list of tensors, each [batch, size]. torch's own
modules put an axis for the layers before those, which the cores add and remove.
"""

from collections.abc import Sequence

from torch import Tensor, nn


class LSTMCore(nn.Module):
    """One LSTM layer, from `input_size` features to `size` outputs."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.lstm = nn.LSTM(input_size, size, batch_first=True)

    def initial_state(self) -> list[Tensor]:
        """Zeros for the hidden state and the cell state, without a batch axis."""
        weight = next(self.parameters())
        return [weight.new_zeros(self.size), weight.new_zeros(self.size)]

    def forward(self, features: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The outputs at every time step, and the state after the last one."""
        layered_state = tuple(part[None].contiguous() for part in state)
        outputs, next_state = self.lstm(features, layered_state)
        return outputs, [part[0] for part in next_state]


class GRUCore(nn.Module):
    """One GRU layer, from `input_size` features to `size` outputs."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.gru = nn.GRU(input_size, size, batch_first=True)

    def initial_state(self) -> list[Tensor]:
        """Zeros for the hidden state, without a batch axis."""
        return [next(self.parameters()).new_zeros(self.size)]

    def forward(self, features: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The outputs at every time step, and the state after the last one."""
        outputs, next_hidden = self.gru(features, state[0][None].contiguous())
        return outputs, [next_hidden[0]]
