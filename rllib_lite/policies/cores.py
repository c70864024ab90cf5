"""Recurrent cores. Features are [batch, time, size]; a state's tensors are [batch, size]."""

from collections.abc import Sequence

from torch import Tensor, nn


class LSTMCore(nn.Module):
    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.size, self.lstm = size, nn.LSTM(input_size, size, batch_first=True)

    def initial_state(self) -> list[Tensor]:
        return [next(self.parameters()).new_zeros(self.size) for _ in range(2)]

    def forward(self, features: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        outputs, after = self.lstm(features, tuple(part[None].contiguous() for part in state))
        return outputs, [part[0] for part in after]


class GRUCore(nn.Module):
    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.size, self.gru = size, nn.GRU(input_size, size, batch_first=True)

    def initial_state(self) -> list[Tensor]:
        return [next(self.parameters()).new_zeros(self.size)]

    def forward(self, features: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        outputs, after = self.gru(features, state[0][None].contiguous())
        return outputs, [after[0]]
