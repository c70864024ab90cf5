"""The loss of a minibatch and its gradient: the plain path, for any model on any device."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_lite.algorithms.losses import approximate_kl, clipped_surrogate
from rllib_lite.algorithms.windows import Windows
from rllib_lite.policies.policy import Policy

TERMS = ("loss", "policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")


@dataclass(frozen=True)
class Coefficients:
    """The loss's settings at one iteration."""

    clip_low: float
    clip_high: float
    value: float
    entropy: float


@dataclass(frozen=True)
class Samples:
    """What the loss needs of each step, [steps, ...].

    Minibatches are made of units: steps or, for a recurrent policy, windows. Once windows have
    been taken, `obs` alone is padded, [windows, time, ...].
    """

    obs: list[Tensor]
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    targets: Tensor | None
    weights: Tensor
    windows: Windows | None = None

    def units(self) -> Tensor:
        if self.windows is None:
            return self.weights.nonzero()[:, 0]
        return torch.arange(len(self.windows), device=self.weights.device)

    def steps_of(self, units: Tensor) -> Tensor:
        if self.windows is None:
            return units
        windows = self.windows.take(units)
        return windows.cells[windows.real]

    def take(self, units: Tensor) -> Samples:
        windows = self.windows and self.windows.take(units)
        steps = windows.cells[windows.real] if windows else units

        def of(values: Tensor) -> Tensor:
            return values.index_select(0, steps)  # Several times faster than values[steps].

        targets = None if self.targets is None else of(self.targets)
        per_step = of(self.actions), of(self.log_probs), of(self.advantages)
        obs = [leaf[windows.cells] if windows else of(leaf) for leaf in self.obs]
        return Samples(obs, *per_step, targets, of(self.weights), windows)


class Objective:
    def __init__(self, policy: Policy, device: torch.device, bf16: bool) -> None:
        self._policy, self._device, self._bf16 = policy, device, bf16

    def backward(self, samples: Samples, total: float, coefficients: Coefficients) -> Tensor:
        """Add to the gradients, and return the sums of `TERMS`. A step counts weight / total."""
        terms, weights = self.terms(samples, coefficients), samples.weights / total
        (terms[0] @ weights).backward()
        with torch.no_grad():
            return torch.stack(terms) @ weights

    def terms(self, samples: Samples, coefficients: Coefficients) -> list[Tensor]:
        """`TERMS` for each step."""
        policy, low, high = self._policy, coefficients.clip_low, coefficients.clip_high
        with self.autocast():
            windows = samples.windows
            real = windows.real if windows else ...
            outputs = (windows.run(policy, samples.obs) if windows else policy(samples.obs))[0][
                real
            ]
            if samples.targets is None:
                value_loss = outputs.new_zeros(len(outputs))
            else:
                value_loss = (policy.last_values()[real] - samples.targets).square()
        log_probs, entropy = policy.distribution.assess(outputs, samples.actions)
        log_ratio = log_probs - samples.log_probs
        ratio = log_ratio.exp()
        policy_loss = clipped_surrogate(ratio, samples.advantages, low, high)
        loss = policy_loss + coefficients.value * value_loss - coefficients.entropy * entropy
        clipped = ((ratio < 1 - low) | (ratio > 1 + high)).float()
        return [loss, policy_loss, value_loss, entropy, approximate_kl(log_ratio.detach()), clipped]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._bf16)
