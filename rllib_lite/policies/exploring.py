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

_LOG_STD = -20.0, 2.0
_EDGE = 1 - 1e-6


class EpsilonGreedy(Categorical):
    """Discrete. The outputs are the actions' values, and a random action is a legal one."""

    random_share: Tensor

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(space)
        self.register_buffer("random_share", torch.ones(()))

    def noise(self, rng: np.random.Generator, *size: int) -> np.ndarray:
        """Positive for the steps that explore, and zero for the others."""
        explores = rng.random((*size, 1)) < float(self.random_share)
        return explores * (1 + rng.random((*size, self.size)))

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        if noise is not None and noise.any():
            outputs = np.where(noise > 0, noise * (outputs > ILLEGAL), outputs)
        return super().choose(outputs)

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

    def ignore_bounds(self) -> None:
        """It cannot: tanh would keep its actions between -1 and 1."""

    def noise(self, rng: np.random.Generator, *size: int) -> np.ndarray:
        """Normal noise, and then a random action or, for the steps that take none, NaN."""
        shape = *size, self.size // 2
        explores = rng.random((*size, 1)) < float(self.random_share)
        uniform = np.where(explores, rng.uniform(-1, 1, shape), np.nan)
        return np.concatenate([rng.standard_normal(shape), uniform], -1)

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        half = self.size // 2
        if noise is None:
            return super().choose(np.tanh(outputs[:, :half]))
        spread = np.exp(np.minimum(np.maximum(outputs[:, half:], _LOG_STD[0]), _LOG_STD[1]))
        own, uniform = np.tanh(outputs[:, :half] + spread * noise[:, :half]), noise[:, half:]
        return super().choose(np.where(np.isnan(uniform), own, uniform))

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
