"""The distributions of off-policy algorithms, in which a share of the actions is random.

That share, `random_share`, is a torch buffer, so it reaches the collectors with the weights.
`distributions.py` explains the methods, and the uniform `noise` that sampling takes.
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

_MIN_LOG_STD = -20.0
_MAX_LOG_STD = 2.0
"""The range that the policy's log standard deviation is clamped to."""
_MAX_TANH = 1 - 1e-6
"""Actions are clamped to this size before tanh is inverted, since atanh(1) is infinite."""


class EpsilonGreedy(Categorical):
    """Discrete actions, as DQN takes them. The outputs are the actions' values."""

    random_share: Tensor

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(space)
        self.noise_size = 2  # Whether to explore, and which action to take then.
        self.register_buffer("random_share", torch.ones(()))

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """The action with the highest value, or in `random_share` of the cases any legal one."""
        picks = outputs.argmax(1)
        if noise is not None:
            explores = noise[:, 0] < float(self.random_share)
            if explores.any():
                random_picks = weighted_choice(outputs > ILLEGAL, noise[:, 1])
                picks = np.where(explores, random_picks, picks)
        return picks + self._start

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy under the mixture of greedy and random actions."""
        legal = outputs > ILLEGAL
        greedy_probs = functional.one_hot(outputs.argmax(1), self.size).float()
        random_probs = legal / legal.sum(1, keepdim=True)
        probs = torch.lerp(greedy_probs, random_probs, self.random_share)
        action_probs = probs.gather(1, actions[:, None] - self.start)[:, 0]
        return action_probs.log(), torch.special.entr(probs).sum(1)


class Squashed(Gaussian):
    """Actions in a bounded Box, as SAC takes them: the tanh of independent normals.

    The outputs are the normals' means, and then their log standard deviations.
    """

    random_share: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__(space, initial_log_std=0)
        del self.log_std  # The network gives it for each observation.
        self.register_buffer("random_share", torch.ones(()))
        self.size *= 2
        self.noise_size += 1  # The last number decides whether the action is a random one.

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """A sample, or in `random_share` of the cases a uniformly random action."""
        entries = self.size // 2
        mean = outputs[:, :entries]
        if noise is None:
            return super().choose(np.tanh(mean))
        log_std = np.minimum(np.maximum(outputs[:, entries:], _MIN_LOG_STD), _MAX_LOG_STD)
        actions = np.tanh(mean + np.exp(log_std) * standard_normal(noise[:, : 2 * entries]))
        random_share = float(self.random_share)
        if random_share:
            explores = noise[:, -1:] < random_share
            random_actions = 2 * noise[:, :entries] - 1
            actions = np.where(explores, random_actions, actions)
        return super().choose(actions)

    def sample(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions between -1 and 1 and their log-probabilities, both with gradients."""
        mean, log_std = outputs.chunk(2, 1)
        log_std = log_std.clamp(_MIN_LOG_STD, _MAX_LOG_STD)
        noise = torch.randn_like(mean)
        pre_tanh = torch.addcmul(mean, noise, log_std.exp())
        return pre_tanh.tanh(), _log_density(pre_tanh, noise, log_std)

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density under the mixture of sampled and random actions, and the entropy.

        The entropy has no closed form, so each action's negative log-density stands for it.
        """
        mean, log_std = outputs.chunk(2, 1)
        log_std = log_std.clamp(_MIN_LOG_STD, _MAX_LOG_STD)
        pre_tanh = self.in_units(actions).clamp(-_MAX_TANH, _MAX_TANH).atanh()
        noise = (pre_tanh - mean) / log_std.exp()
        log_density = _log_density(pre_tanh, noise, log_std)

        # A random action has a density of 1/2 in each entry.
        random_term = self.random_share.log() - mean.shape[1] * math.log(2)
        sampled_term = log_density + (-self.random_share).log1p()
        log_prob = torch.logaddexp(sampled_term, random_term)
        return log_prob, -log_prob

    def greedy(self, outputs: Tensor) -> Tensor:
        """The tanh of the mean, in the environment's units."""
        return super().greedy(outputs[:, : self.size // 2].tanh())


def _log_density(pre_tanh: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density of tanh(pre_tanh), where pre_tanh is mean + noise * exp(log_std).

    That is the normal's log-density less the log of tanh's slope, which at x is
    2 (log 2 + x - softplus(2 x)).
    """
    noise_term = 0.5 * noise.square() + (HALF_LOG_2PI + math.log(4))
    doubled = 2 * pre_tanh
    return (2 * functional.softplus(doubled) - doubled - log_std - noise_term).sum(1)
