"""The distributions of off-policy algorithms, in which a share of the actions is random.

That share is a buffer, so it reaches the collectors with the weights.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rllib_lite.policies.distributions import HALF_LOG_2PI, ILLEGAL, Categorical, Gaussian
from rllib_lite.policies.noise import standard_normal, weighted_choice

_LOG_STD = -20.0, 2.0
_EDGE = 1 - 1e-6


class EpsilonGreedy(Categorical):
    """Discrete. The outputs are the actions' values, and a random action is a legal one."""

    random_share: Tensor

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(space)
        self.noise_size = 2  # Whether to explore, and which action to take then.
        self.register_buffer("random_share", torch.ones(()))

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        picks = outputs.argmax(1)
        if noise is not None:
            explores = noise[:, 0] < float(self.random_share)
            if explores.any():
                picks = np.where(explores, weighted_choice(outputs > ILLEGAL, noise[:, 1]), picks)
        return picks + self._start

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        legal, best = outputs > ILLEGAL, functional.one_hot(outputs.argmax(1), self.size)
        probs = torch.lerp(best.float(), legal / legal.sum(1, keepdim=True), self.random_share)
        taken = probs.gather(1, actions[:, None] - self.start)[:, 0]
        return taken.log(), torch.special.entr(probs).sum(1)


class Squashed(Gaussian):
    """A bounded Box: tanh of independent normals. The outputs are their means, then log spreads."""

    random_share: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__(space, 0)
        del self.log_std
        self.register_buffer("random_share", torch.ones(()))
        self.size *= 2
        self.noise_size += 1  # The last number decides whether the action is a random one.

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        entries = self.size // 2
        mean = outputs[:, :entries]
        if noise is None:
            return super().choose(np.tanh(mean))
        log_std = np.minimum(np.maximum(outputs[:, entries:], _LOG_STD[0]), _LOG_STD[1])
        actions = np.tanh(mean + np.exp(log_std) * standard_normal(noise[:, : 2 * entries]))
        random_share = float(self.random_share)
        if random_share:
            explores = noise[:, -1:] < random_share
            random_actions = 2 * noise[:, :entries] - 1
            actions = np.where(explores, random_actions, actions)
        return super().choose(actions)

    def sample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in units and their log-probabilities, both with gradients."""
        mean, log_std = outputs.chunk(2, 1)
        log_std, noise = log_std.clamp(*_LOG_STD), torch.randn_like(mean)
        before = torch.addcmul(mean, noise, log_std.exp())
        return before.tanh(), _log_density(before, noise, log_std)

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The entropy has no closed form, so each action's surprise stands for it."""
        mean, log_std = outputs.chunk(2, 1)
        log_std, before = log_std.clamp(*_LOG_STD), self.in_units(actions).clamp(-_EDGE, _EDGE)
        own = _log_density(before.atanh(), (before.atanh() - mean) / log_std.exp(), log_std)
        uniform = self.random_share.log() - mean.shape[1] * math.log(2)
        log_prob = torch.logaddexp(own + (-self.random_share).log1p(), uniform)
        return log_prob, -log_prob

    def greedy(self, outputs: Tensor) -> Tensor:
        return super().greedy(outputs[:, : self.size // 2].tanh())


def _log_density(before: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """Of tanh(before). The log of tanh's slope is 2 (log 2 + x - softplus(2 x))."""
    constant = 0.5 * noise.square() + (HALF_LOG_2PI + math.log(4))
    twice = 2 * before
    return (2 * functional.softplus(twice) - twice - log_std - constant).sum(1)
