"""Truncated backpropagation through time, for a recurrent policy.

Each row of a batch is cut into windows of at most `algorithm.window` steps. A window comes with
the hidden state at its first step, so minibatches can be made of whole windows in any order.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rllib_lite.data.batch import Batch
from rllib_lite.policies.policy import Policy


@dataclass(frozen=True)
class Windows:
    """Consecutive steps. No episode starts or ends in a window, so a model needs no done mask."""

    starts: Tensor
    """The index of each window's first step."""
    lengths: Tensor
    state: list[Tensor]
    """The parts of the hidden state at each window's first step, each [windows, ...]."""
    starts_episode: Tensor
    """Whether the window is an episode's first."""

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, chosen: Tensor) -> Windows:
        """The windows that `chosen`, indices or a mask, selects."""
        return Windows(
            starts=self.starts[chosen],
            lengths=self.lengths[chosen],
            state=[part[chosen] for part in self.state],
            starts_episode=self.starts_episode[chosen],
        )

    @staticmethod
    def concat(groups: list[Windows]) -> Windows:
        """The windows of all `groups`, one after another."""
        states = [group.state for group in groups]
        return Windows(
            starts=torch.cat([group.starts for group in groups]),
            lengths=torch.cat([group.lengths for group in groups]),
            state=[torch.cat(parts) for parts in zip(*states, strict=True)],
            starts_episode=torch.cat([group.starts_episode for group in groups]),
        )

    @cached_property
    def is_step(self) -> Tensor:
        """True for a step and false for padding, [windows, time]."""
        time = torch.arange(int(self.lengths.max()), device=self.lengths.device)
        return time < self.lengths[:, None]

    @cached_property
    def padded_steps(self) -> Tensor:
        """The steps' indices, [windows, time]. Padding repeats the last, a valid observation."""
        return self.starts[:, None] + self.is_step.cumsum(1) - 1

    @property
    def steps(self) -> Tensor:
        """The indices of the windows' steps, without padding."""
        return self.padded_steps[self.is_step]

    def run(self, policy: Policy, obs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Run `policy` on `obs`, [windows, time, ...]. Returns padded outputs and last state."""
        # An episode starts from the policy's initial state, so that a learned one gets a gradient.
        state = []
        for initial, stored in zip(policy.initial_state(), self.state, strict=True):
            broadcast_shape = [-1] + [1] * initial.ndim
            state.append(torch.where(self.starts_episode.view(broadcast_shape), initial, stored))
        return policy(obs, state)


def cut_into_windows(
    policy: Policy,
    batch: Batch,
    obs: list[Tensor],
    final_obs: list[Tensor],
    size: int,
    has_critic: bool,
) -> tuple[Windows, Tensor, Tensor]:
    """Cut the rows of `batch` into windows of at most `size` steps.

    A batch stores the state at each row's start. The weights are still those that collected it,
    so running on from there gives the state that the collector had at each later window.

    Args:
        obs: The normalised leaves of each step's observation.
        final_obs: The normalised leaves of the observation after each row.

    Returns:
        The windows, the value of each step, and the value of each `final_obs`. The values are
        zeros unless `has_critic`.
    """
    device = batch.offsets.device
    rows = torch.arange(len(batch), device=device)

    # The policy runs on extended rows, which have their final observation as one more step, for
    # the value to bootstrap from. These are positions in the extended rows.
    step_positions = torch.arange(batch.num_steps, device=device) + batch.per_step(rows)
    row_positions = batch.offsets[:-1] + rows
    final_positions = batch.offsets[1:] + rows
    all_obs = [torch.cat(pair) for pair in zip(obs, final_obs, strict=True)]
    obs_index = torch.cat([step_positions, final_positions]).argsort()  # From position to all_obs.
    values = torch.zeros(len(obs_index), device=device)

    # Each turn of the loop runs the next window of all `rows` that reach so far.
    state = [batch.rows["state_in", str(part)] for part in range(len(policy.initial_state()))]
    row_starts_episode = batch.rows["episode_length"] == batch.lengths
    groups = []
    for offset in range(0, int(batch.lengths.max()) + 1, size):
        steps_left = batch.lengths[rows] - offset
        starts_episode = row_starts_episode[rows] & (offset == 0)
        starts = batch.offsets[rows] + offset
        windows = Windows(starts, steps_left.clamp(max=size), state, starts_episode)
        groups.append(windows.take(steps_left > 0))

        extended_lengths = (steps_left + 1).clamp(max=size)
        extended = Windows(row_positions[rows] + offset, extended_lengths, state, starts_episode)
        indices = obs_index[extended.padded_steps]
        _, next_state = extended.run(policy, [leaf[indices] for leaf in all_obs])
        if has_critic:
            values[extended.steps] = policy.values_of_last_forward()[extended.is_step]

        continues = steps_left >= size
        rows = rows[continues]
        state = [new[continues].to(old.dtype) for new, old in zip(next_state, state, strict=True)]

    return Windows.concat(groups), values[step_positions], values[final_positions]
