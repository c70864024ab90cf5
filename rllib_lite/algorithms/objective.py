"""The loss of a minibatch and its gradient: the plain path, for any model on any device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rllib_lite.algorithms.losses import approximate_kl, clipped_surrogate
from rllib_lite.algorithms.windows import Windows
from rllib_lite.data.batch import picked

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

    def pieces(
        self, units: Tensor, rank: int, learners: int, size: int | None
    ) -> Iterator[Samples]:
        """One learner's share of a minibatch, in micro-batches of at most `size` steps."""
        own = units[rank::learners]
        if size and self.windows:
            size = max(size // int(self.windows.lengths.max()), 1)
        return (self.take(piece) for piece in (own.split(size) if size else [own]) if len(piece))

    def take(self, units: Tensor) -> Samples:
        windows = self.windows and self.windows.take(units)
        steps = windows.cells[windows.real] if windows else units

        of = partial(picked, positions=steps)
        targets = None if self.targets is None else of(self.targets)
        per_step = of(self.actions), of(self.log_probs), of(self.advantages)
        obs = [leaf[windows.cells] if windows else of(leaf) for leaf in self.obs]
        return Samples(obs, *per_step, targets, of(self.weights), windows)

    def split(self, count: int) -> list[Samples]:
        """Views of `count` stretches of steps. Not for windows."""
        fields = (self.actions, self.log_probs, self.advantages, self.targets, self.weights)
        obs = zip(*(leaf.tensor_split(count) for leaf in self.obs), strict=True)
        parts: list[Any] = [[None] * count if f is None else f.tensor_split(count) for f in fields]
        return [Samples(list(own), *rest) for own, *rest in zip(obs, *parts, strict=True)]


class Objective:
    names: tuple[str, ...] = TERMS

    def __init__(self, policy: Any, device: torch.device, bf16: bool) -> None:
        self._policy, self._device, self._bf16 = policy, device, bf16

    def backward(self, samples: Samples, total: float, coefficients: Coefficients) -> Tensor:
        """Add to the gradients, and return the sums of `TERMS`. A step counts weight / total."""
        terms, weights = self.terms(samples, coefficients), samples.weights / total
        (terms[0] @ weights).backward()
        with torch.no_grad():
            return torch.stack(terms) @ weights

    def values(self, obs: list[Tensor]) -> Tensor:
        """The critic's, of a policy that is not recurrent."""
        return self._policy.values([leaf.clone() for leaf in obs])  # A model may change them.

    def terms(self, samples: Samples, coefficients: Coefficients) -> list[Tensor]:
        """`TERMS` for each step."""
        return self._terms(samples, coefficients, *self.predict(samples, coefficients))

    def predict(
        self, samples: Samples, coefficients: Coefficients
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each step's log-probability, entropy and, with a critic, value."""
        with self.autocast():
            return self._predict(samples, coefficients)

    def _predict(
        self, samples: Any, coefficients: Coefficients
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        policy, windows = self._policy, samples.windows
        real = windows.real if windows else ...
        outputs, _ = windows.run(policy, samples.obs) if windows else policy(samples.obs)
        log_probs, entropy = policy.distribution.assess(outputs[real], samples.actions)
        return log_probs, entropy, None if samples.targets is None else policy.last_values()[real]

    def _terms(
        self,
        samples: Any,
        coefficients: Coefficients,
        log_probs: Tensor,
        entropy: Tensor,
        values: Tensor | None,
    ) -> list[Tensor]:
        low, high = coefficients.clip_low, coefficients.clip_high
        value_loss = (
            torch.zeros_like(entropy) if values is None else (values - samples.targets).square()
        )
        log_ratio = log_probs - samples.log_probs
        ratio = log_ratio.exp()
        policy_loss = clipped_surrogate(ratio, samples.advantages, low, high)
        loss = policy_loss + coefficients.value * value_loss - coefficients.entropy * entropy
        clipped = ((ratio < 1 - low) | (ratio > 1 + high)).float()
        return [loss, policy_loss, value_loss, entropy, approximate_kl(log_ratio.detach()), clipped]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._bf16)
