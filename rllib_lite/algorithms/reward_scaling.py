"""Bringing rewards of any unit and offset to a size that networks learn well from.

`RewardStatistics` gives the shift and the scale that SAC, DQN and IQL apply to rewards. PPO takes
only the shift, and scales with `ReturnScaler`. Both shifting and scaling leave the best policy as
it is. They happen in the learner, so batches stay raw.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_lite.algorithms.advantages import discounted_sums
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End
from rllib_lite.policies.moments import LIMIT, VARIANCE_FLOOR, RunningMoments

_ROUNDING = 1e-8
"""Rewards are stored as float32, so a deviation below this share of their size is no real one."""


class RewardTransform(NamedTuple):
    """A reward r is learned as (r - shift) / scale. The default changes nothing."""

    shift: float = 0.0
    terminal_shift: float = 0.0
    """The shift for a step that terminates its episode, in place of `shift`."""
    scale: float = 1.0
    value_shift: float = 0.0
    """What the shifts take away from a typical state's value."""

    def apply(self, rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """The rewards to learn from. `terminated` says which steps terminate their episodes."""
        shifts = np.where(terminated, self.terminal_shift, self.shift)
        return (rewards - shifts) / self.scale

    def in_users_units(self, metrics: dict[str, float]) -> dict[str, float]:
        """`metrics`, with the mean learned `value` among them in the units of the raw rewards."""
        if "value" not in metrics:
            return metrics
        return metrics | {"value": metrics["value"] * self.scale + self.value_shift}


class RewardStatistics:
    """The moments of all rewards so far, and whether the episodes differ in length."""

    def __init__(self) -> None:
        self._ongoing = RunningMoments().cpu()
        """The rewards of the steps that do not terminate their episodes."""
        self._terminal = RunningMoments().cpu()
        """The rewards of the steps that do."""
        self._shortest_ended = math.inf
        """The length of the shortest episode that has ended."""
        self._longest = 0.0
        """The length of the longest episode, ended or not."""

    @property
    def count(self) -> int:
        """How many rewards have been added."""
        return int(self._ongoing.count + self._terminal.count)

    def add(self, batch: Batch) -> None:
        """Take in the rewards and the episode lengths of `batch`."""
        rewards = batch.steps["reward"].cpu()
        terminated = torch.from_numpy(terminating_steps(batch))
        for moments, selected in ((self._ongoing, ~terminated), (self._terminal, terminated)):
            if selected.any():
                moments.update(rewards[selected])
        # Logged episodes have no such field, and each is a row.
        lengths = batch.rows.get("episode_length", batch.offsets.diff()).cpu().numpy()
        has_ended = batch.rows["end"].cpu().numpy() != End.CUT
        self._longest = max(self._longest, float(lengths.max()))
        if has_ended.any():
            self._shortest_ended = min(self._shortest_ended, float(lengths[has_ended].min()))

    def transform(self, gamma: float) -> RewardTransform:
        """The transform after which the rewards so far have the mean 0 and the variance 1.

        Taking the mean from every reward would make a long episode better or worse than it is. So
        a terminating step also gives up what the later steps would have: every value then falls
        by the same amount. That is needless, and only adds noise, while all episodes are equally
        long.

        If each step but the last earns the same and episodes need not be equally long, that reward
        is no offset but the price of time, and it stays. A cost then drives exploration, since
        states that have not been visited look better than they are.
        """
        if not self.count:
            return RewardTransform()
        terminal_share = float(self._terminal.count) / self.count
        ongoing_mean = float(self._ongoing.mean)
        terminal_mean = float(self._terminal.mean)
        mean = ongoing_mean + terminal_share * (terminal_mean - ongoing_mean)
        lengths_differ = bool(terminal_share) and self._shortest_ended < self._longest
        if self._is_ongoing_reward_constant and (lengths_differ or not terminal_share):
            # The reward of each step is the price of time.
            value_shift = 0.0
            shift = 0.0
            terminal_shift = 0.0
        elif lengths_differ:
            # Lower every value by the same amount, chosen so that the rewards' mean is 0.
            value_shift = mean / (1 - gamma + gamma * terminal_share)
            shift = (1 - gamma) * value_shift
            terminal_shift = value_shift
        else:
            # All episodes are equally long, so the mean can be taken from every reward.
            value_shift = mean * self._discounted_steps_left(gamma, bool(terminal_share))
            shift = mean
            terminal_shift = mean

        variance = (1 - terminal_share) * _mean_square(self._ongoing, shift)
        variance += terminal_share * _mean_square(self._terminal, terminal_shift)
        scale = math.sqrt(variance)
        if scale <= _ROUNDING * abs(mean):  # All rewards are the same.
            scale = abs(mean) or 1.0
        return RewardTransform(shift, terminal_shift, scale, value_shift)

    @property
    def _is_ongoing_reward_constant(self) -> bool:
        if not self._ongoing.count:
            return False
        std = math.sqrt(float(self._ongoing.variance))
        return std <= _ROUNDING * abs(float(self._ongoing.mean))

    def _discounted_steps_left(self, gamma: float, terminates: bool) -> float:
        """The value of a reward of 1 in each step, on average over the steps of an episode."""
        length = self._longest
        if gamma == 1:
            return (length + 1) / 2
        if not terminates:
            return 1 / (1 - gamma)
        return (1 - gamma * (1 - gamma**length) / (length * (1 - gamma))) / (1 - gamma)

    def state_dict(self) -> dict[str, Tensor]:
        """The statistics as tensors, for a checkpoint."""
        # No state may hold infinity, so 0 says that no episode has ended.
        shortest = self._shortest_ended if math.isfinite(self._shortest_ended) else 0
        return {
            **self._ongoing.state_dict(prefix="ongoing."),
            **self._terminal.state_dict(prefix="terminal."),
            "lengths": torch.tensor([shortest, self._longest], dtype=torch.float64, device="cpu"),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the statistics from an earlier `state_dict`."""
        for prefix, moments in (("ongoing.", self._ongoing), ("terminal.", self._terminal)):
            moments.load_state_dict({name: state[prefix + name] for name in moments.state_dict()})
        shortest, longest = state["lengths"].tolist()
        self._longest = longest
        self._shortest_ended = shortest or math.inf


def terminating_steps(batch: Batch) -> np.ndarray:
    """For each step of `batch`, whether its episode terminates with it."""
    terminated = np.zeros(batch.num_steps, bool)
    last_steps = batch.offsets[1:].cpu().numpy() - 1
    terminated[last_steps] = batch.rows["end"].cpu().numpy() == End.TERMINATED
    return terminated


def _mean_square(moments: RunningMoments, centre: float) -> float:
    """The mean squared distance from `centre`."""
    return float(moments.variance) + (float(moments.mean) - centre) ** 2


class ReturnScaler:
    """Divides rewards by the running standard deviation of the discounted return.

    That is PPO's usual way (Engstrom et al., 2020).

    Args:
        are_centred: Whether the rewards have been shifted already. Those that have not are also
            clipped after scaling, since their offset may be far larger than their deviation.
    """

    def __init__(self, gamma: float, device: torch.device, *, are_centred: bool) -> None:
        self._gamma = gamma
        self._limit = math.inf if are_centred else LIMIT
        self._moments = RunningMoments(variance_floor=VARIANCE_FLOOR if are_centred else 1e-8)
        self._moments.to(device)
        self._open_returns: dict[int, float] = {}
        """The discounted return so far of each episode that the last batch cut."""

    def scale(self, batch: Batch, rewards: Tensor) -> Tensor:
        """Take in the `rewards` of the steps of `batch`, and return them scaled."""
        offsets = batch.offsets
        episodes = batch.rows["episode_id"].tolist()

        # The return so far is R[t] = reward[t] + gamma * R[t - 1], continued from the last batch.
        summands = rewards.to(torch.float64, copy=True)
        carried = [self._open_returns.get(episode, 0.0) for episode in episodes]
        summands[offsets[:-1]] += self._gamma * summands.new_tensor(carried)
        # `discounted_sums` looks ahead, so both the steps and the rows' bounds are mirrored.
        mirrored_offsets = (batch.num_steps - offsets).flip(0)
        returns = discounted_sums(summands.flip(0), self._gamma, mirrored_offsets).flip(0)

        last_returns = returns[offsets[1:] - 1].tolist()
        ends = batch.rows["end"].tolist()
        self._open_returns = {
            episode: last_return
            for episode, last_return, end in zip(episodes, last_returns, ends, strict=True)
            if end == End.CUT
        }
        self._moments.update(returns)
        return (rewards / self._moments.std).clamp(-self._limit, self._limit).float()

    def state_dict(self) -> dict[str, Tensor]:
        """The moments and the returns of the open episodes, for a checkpoint."""
        return {
            **self._moments.state_dict(),
            "open_ids": torch.tensor(list(self._open_returns), dtype=torch.int64),
            "open_returns": torch.tensor(list(self._open_returns.values()), dtype=torch.float64),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the scaler from an earlier `state_dict`."""
        self._moments.load_state_dict({name: state[name] for name in self._moments.state_dict()})
        episodes = state["open_ids"].tolist()
        self._open_returns = dict(zip(episodes, state["open_returns"].tolist(), strict=True))
