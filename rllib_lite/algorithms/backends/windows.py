"""Truncated backpropagation: a batch's rows cut into windows, each with the state that it meets."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rllib_lite.data.batch import Batch
from rllib_lite.policies.policy import Policy


@dataclass(frozen=True)
class Windows:
    """Stretches of steps. No episode starts or ends inside one, so a model needs no done mask."""

    starts: Tensor
    lengths: Tensor
    state: list[Tensor]
    opening: Tensor
    """Whether the window is an episode's first."""

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, chosen: Tensor) -> Windows:
        state = [part[chosen] for part in self.state]
        return Windows(self.starts[chosen], self.lengths[chosen], state, self.opening[chosen])

    @cached_property
    def real(self) -> Tensor:
        """False for padding, [windows, time]."""
        time = torch.arange(int(self.lengths.max()), device=self.lengths.device)
        return time < self.lengths[:, None]

    @cached_property
    def cells(self) -> Tensor:
        """Positions of steps, [windows, time]. Padding repeats the last, a valid observation."""
        return self.starts[:, None] + self.real.cumsum(1) - 1

    @property
    def steps(self) -> Tensor:
        """The positions of the windows' steps, without padding."""
        return self.cells[self.real]

    def run(self, policy: Policy, obs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The padded outputs and the last state. An initial state that is learned gets gradient."""
        state = [
            torch.where(self.opening.view(-1, *[1] * initial.ndim), initial, stored)
            for initial, stored in zip(policy.initial_state(), self.state, strict=True)
        ]
        return policy(obs, state)


def cut_into_windows(
    policy: Policy,
    batch: Batch,
    obs: list[Tensor],
    final_obs: list[Tensor],
    size: int,
    critic: bool,
) -> tuple[Windows, Tensor, Tensor]:
    """Also returns the values of the steps and of `final_obs`, or zeros without a `critic`.

    A batch stores the state at each row's start. The weights are still those that collected it,
    so running on from there gives the state that the collector had at each later window.
    """
    device = batch.offsets.device
    rows = torch.arange(len(batch), device=device)
    # Each row with its final observation as one more step, for the value that it bootstraps from.
    places = torch.arange(batch.num_steps, device=device) + batch.per_step(rows)
    firsts, lasts = batch.offsets[:-1] + rows, batch.offsets[1:] + rows
    order = torch.cat([places, lasts]).argsort()
    joined = [torch.cat(pair) for pair in zip(obs, final_obs, strict=True)]
    values = torch.zeros(len(order), device=device)

    state = [batch.rows["state_in", str(at)] for at in range(len(policy.initial_state()))]
    is_first_row, found = batch.rows["episode_length"] == batch.lengths, []
    for done in range(0, int(batch.lengths.max()) + 1, size):
        left, opening = batch.lengths[rows] - done, is_first_row[rows] & (done == 0)
        own = Windows(batch.offsets[rows] + done, left.clamp(max=size), state, opening)
        found.append(own.take(left > 0))
        longer = Windows(firsts[rows] + done, (left + 1).clamp(max=size), state, opening)
        _, after = longer.run(policy, [leaf[order[longer.cells]] for leaf in joined])
        if critic:
            values[longer.cells[longer.real]] = policy.last_values()[longer.real]
        rows = rows[left >= size]
        state = [new[left >= size].to(old.dtype) for new, old in zip(after, state, strict=True)]

    windows = Windows(
        torch.cat([part.starts for part in found]),
        torch.cat([part.lengths for part in found]),
        [torch.cat(parts) for parts in zip(*(part.state for part in found), strict=True)],
        torch.cat([part.opening for part in found]),
    )
    return windows, values[places], values[lasts]
