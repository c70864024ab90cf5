"""The plain back end, for any network on observations and any loss, on any device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rllib_lite.algorithms.backend import Descent, Sums, backpropagate, checked_terms
from rllib_lite.algorithms.backends.windows import Windows, cut_into_windows
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.samples import Columns, Loss, Prediction, Samples, Steps, columns_of
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import picked
from rllib_lite.fast_paths import Method
from rllib_lite.policies.policy import Policy

_MOST_VALUES = 2**22
"""Of observations in one pass of the critic, where bytes become floats."""
_SMALL_UPDATE = 4_000_000
"""Below this many steps times weights in an update, a second thread only slows it down."""


@dataclass(frozen=True)
class Observations:
    """Each leaf is [steps, ...] or, in a recurrent policy's piece, [windows, time, ...]."""

    leaves: list[Tensor]
    windows: Windows | None = None

    def units(self, weights: Tensor) -> Tensor:
        if self.windows is None:
            return weights.nonzero()[:, 0]
        return torch.arange(len(self.windows), device=weights.device)

    def steps_of(self, units: Tensor) -> Tensor:
        return units if self.windows is None else self.windows.take(units).steps

    def pieces(
        self, units: Tensor, size: int | None = None, rank: int = 0, learners: int = 1
    ) -> Iterator[tuple[Observations, Tensor]]:
        own = units[rank::learners]
        if size and self.windows:
            size = max(size // int(self.windows.lengths.max()), 1)
        for piece in filter(len, own.split(size) if size else [own]):
            if windows := self.windows and self.windows.take(piece):
                leaves = [leaf[windows.cells] for leaf in self.leaves]
                yield Observations(leaves, windows), windows.steps
            else:
                yield Observations([picked(leaf, piece) for leaf in self.leaves]), piece


class AutogradBackend:
    first_update_terms: tuple[str, ...] = ()
    method = Method.PLAIN

    def __init__(self, policy: Policy, config: Config, device: torch.device) -> None:
        self._policy, self._device, self._bf16 = policy, device, config.learner.bf16
        self._window, self.micro_batch_size = (
            config.algorithm.window,
            config.learner.micro_batch_size,
        )
        self.algorithm_class = config.algorithm_class()
        self.threads = 1 if _is_small_update(policy, config) else None
        for module in policy.modules() if device.type == "cuda" else ():
            if isinstance(module, nn.RNNBase):
                module.train().dropout = 0  # cuDNN has a backward pass only in training mode.
                vars(module)["flatten_parameters"] = lambda: None  # FlatAdam owns their memory.
                warnings.filterwarnings("ignore", "RNN module weights are not part of single")

    def prepare(self, batch: Batch, piece_size: int) -> Steps:
        policy, windows = self._policy, None
        obs, final_obs = (
            policy.normalize([fields[leaf.key(name)] for leaf in policy.tree.leaves])
            for fields, name in ((batch.steps, "obs"), (batch.rows, "final_obs"))
        )
        with self._autocast():
            if policy.initial_state():
                windows, values, final_values = cut_into_windows(
                    policy, batch, obs, final_obs, self._window, policy.has_critic
                )
            else:
                values, final_values = (self._values(own, piece_size) for own in (obs, final_obs))
        taken = [batch.steps[leaf.key("action")] for leaf in policy.action_tree.leaves]
        samples = Samples(
            Observations(obs, windows), columns_of(batch, policy.distribution.join(taken))
        )
        return Steps(batch, values, final_values, samples)

    def predict(self, samples: Samples[Observations]) -> Prediction:
        policy, obs, windows = self._policy, samples.inputs.leaves, samples.inputs.windows
        real = windows.real if windows else ...
        with self._autocast():
            outputs, _ = windows.run(policy, obs) if windows else policy(obs)
            log_probs, entropy = policy.distribution.assess(
                outputs[real], samples.columns["action"]
            )
            values = policy.last_values()[real] if policy.has_critic else torch.zeros_like(entropy)
        return Prediction(log_probs, entropy, values)

    def terms(self, loss: Loss, samples: Samples[Observations]) -> Columns:
        return checked_terms(loss, self.predict(samples), samples.columns)

    def backward(self, loss: Loss, samples: Samples[Observations], total: float) -> Sums:
        return backpropagate(self.terms(loss, samples), samples.columns["weight"] / total)

    def descend(
        self, loss: Loss, samples: Samples, optimizer: FlatAdam, rules: Descent, seed: int
    ) -> list[dict[str, float]] | None:
        return None

    def observe(self, batch: Batch) -> None:
        self._policy.observe([batch.steps[leaf.key("obs")] for leaf in self._policy.tree.leaves])

    @property
    def lacks_statistics(self) -> bool:
        return self._policy.lacks_statistics

    def _values(self, obs: list[Tensor], piece_size: int) -> Tensor:
        if not self._policy.has_critic:
            return torch.zeros(len(obs[0]), device=self._device)
        width = sum(math.prod(leaf.shape[1:]) for leaf in obs)
        size = min(piece_size, max(_MOST_VALUES // width, 1))
        pieces = zip(*(leaf.split(size) for leaf in obs), strict=True)
        return torch.cat([self._critic(list(piece)) for piece in pieces])

    def _critic(self, obs: list[Tensor]) -> Tensor:
        return self._policy.values([leaf.clone() for leaf in obs])  # A model may change them.

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._bf16)


def _is_small_update(policy: Policy, config: Config) -> bool:
    """Whether an update is fastest on one thread, and the user has not chosen a number."""
    if config.learner.threads or not policy.is_built_in_dense:
        return False
    weights = sum(parameter.numel() for parameter in policy.parameters() if parameter.requires_grad)
    return (config.algorithm.steps_per_update or math.inf) * weights < _SMALL_UPDATE
