"""The plain back end: torch's autograd, for any network on observations, loss and device.

The fast back ends extend it, and fall back on it for whatever they do not cover.
"""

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
from rllib_lite.data.fields import take_rows
from rllib_lite.fast_paths import Method
from rllib_lite.policies.policy import Policy

_MAX_CRITIC_INPUTS = 2**22
"""The most observation entries in one pass of the critic, in which bytes become floats."""
_SMALL_UPDATE = 4_000_000
"""Below this many steps times weights in an update, a second thread only slows it down."""


@dataclass(frozen=True)
class Observations:
    """The `Inputs` of a network on observations.

    A minibatch is drawn in units. A unit is a step, or a recurrent policy's window of steps.
    """

    leaves: list[Tensor]
    """Each leaf is [steps, ...] or, in a recurrent policy's piece, [windows, time, ...]."""
    windows: Windows | None = None
    """The windows of a recurrent policy."""

    def units(self, weights: Tensor) -> Tensor:
        """The indices of the steps with a weight, or of all windows."""
        if self.windows is None:
            return weights.nonzero()[:, 0]
        return torch.arange(len(self.windows), device=weights.device)

    def steps_of(self, units: Tensor) -> Tensor:
        """The indices of the steps that `units` consist of."""
        return units if self.windows is None else self.windows.take(units).steps

    def pieces(
        self, units: Tensor, size: int | None = None, rank: int = 0, learners: int = 1
    ) -> Iterator[tuple[Observations, Tensor]]:
        """Learner `rank`'s share of `units`, in pieces of at most `size` steps or one window."""
        share = units[rank::learners]
        if not len(share):
            return
        if not size:
            units_per_piece = len(share)
        elif self.windows:
            units_per_piece = max(size // int(self.windows.lengths.max()), 1)
        else:
            units_per_piece = size
        for piece in share.split(units_per_piece):
            if self.windows:
                windows = self.windows.take(piece)
                leaves = [leaf[windows.padded_steps] for leaf in self.leaves]
                yield Observations(leaves, windows), windows.steps
            else:
                yield Observations([take_rows(leaf, piece) for leaf in self.leaves]), piece


class AutogradBackend:
    """The `Backend` that runs the policy and the loss as they are written, in torch."""

    first_update_terms: tuple[str, ...] = ()
    """The loss terms that are reported only from an iteration's first update. It has none."""
    method = Method.PLAIN

    def __init__(self, policy: Policy, config: Config, device: torch.device) -> None:
        self._policy = policy
        self._device = device
        self._bf16 = config.learner.bf16
        self._window = config.algorithm.window
        self.micro_batch_size = config.learner.micro_batch_size
        self.algorithm_class = config.algorithm_class()
        self.threads = 1 if _is_small_update(policy, config) else None
        if device.type == "cuda":
            _adapt_rnns_to_cudnn(policy)

    def prepare(self, batch: Batch, piece_size: int) -> Steps:
        """Normalise the observations of `batch`, and compute the critic's values of them."""
        policy = self._policy
        leaves = policy.tree.leaves
        obs = policy.normalize([batch.steps[leaf.key("obs")] for leaf in leaves])
        final_obs = policy.normalize([batch.rows[leaf.key("final_obs")] for leaf in leaves])
        with self._autocast():
            if policy.initial_state():  # The policy is recurrent.
                windows, values, final_values = cut_into_windows(
                    policy, batch, obs, final_obs, self._window, policy.has_critic
                )
            else:
                windows = None
                values = self._values(obs, piece_size)
                final_values = self._values(final_obs, piece_size)
        action_leaves = [batch.steps[leaf.key("action")] for leaf in policy.action_tree.leaves]
        actions = policy.distribution.join(action_leaves)
        samples = Samples(Observations(obs, windows), columns_of(batch, actions))
        return Steps(batch, values, final_values, samples)

    def predict(self, samples: Samples[Observations]) -> Prediction:
        """Run the policy on one piece of a minibatch."""
        policy = self._policy
        obs = samples.inputs.leaves
        windows = samples.inputs.windows
        # This index drops the padding of windows. Without windows, `...` keeps everything.
        unpadded = windows.is_step if windows else ...
        with self._autocast():
            outputs, _ = windows.run(policy, obs) if windows else policy(obs)
            actions = samples.columns["action"]
            log_probs, entropy = policy.distribution.assess(outputs[unpadded], actions)
            if policy.has_critic:
                values = policy.values_of_last_forward()[unpadded]
            else:
                values = torch.zeros_like(entropy)
        return Prediction(log_probs, entropy, values)

    def terms(self, loss: Loss, samples: Samples[Observations]) -> Columns:
        """Each step's terms of `loss`."""
        return checked_terms(loss, self.predict(samples), samples.columns)

    def backward(self, loss: Loss, samples: Samples[Observations], total: float) -> Sums:
        """Add the loss's gradient to the parameters'. A step counts its weight over `total`."""
        return backpropagate(self.terms(loss, samples), samples.columns["weight"] / total)

    def descend(
        self, loss: Loss, samples: Samples, optimizer: FlatAdam, rules: Descent, seed: int
    ) -> list[dict[str, float]] | None:
        """Return None, which leaves the loop over minibatches to the learner."""
        return None

    def observe(self, batch: Batch) -> None:
        """Add the observations of `batch` to the policy's statistics."""
        self._policy.observe([batch.steps[leaf.key("obs")] for leaf in self._policy.tree.leaves])

    @property
    def lacks_statistics(self) -> bool:
        """Whether observations are to be standardised, and no batch has been observed yet."""
        return self._policy.lacks_statistics

    def _values(self, obs: list[Tensor], piece_size: int) -> Tensor:
        """The critic's value of each observation, computed in pieces, or zeros without one."""
        if not self._policy.has_critic:
            return torch.zeros(len(obs[0]), device=self._device)
        entries_per_step = sum(math.prod(leaf.shape[1:]) for leaf in obs)
        size = min(piece_size, max(_MAX_CRITIC_INPUTS // entries_per_step, 1))
        split_leaves = [leaf.split(size) for leaf in obs]
        pieces = zip(*split_leaves, strict=True)
        return torch.cat([self._critic(list(piece)) for piece in pieces])

    def _critic(self, obs: list[Tensor]) -> Tensor:
        """One pass of the critic. It gets copies, since a model may change its inputs."""
        return self._policy.values([leaf.clone() for leaf in obs])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16)


def _adapt_rnns_to_cudnn(policy: Policy) -> None:
    """Make the policy's recurrent layers trainable on a GPU."""
    for module in policy.modules():
        if isinstance(module, nn.RNNBase):
            # cuDNN has a backward pass only in training mode, which would also turn on dropout.
            module.train()
            module.dropout = 0
            # FlatAdam owns the parameters' memory, so the layer must not move them.
            vars(module)["flatten_parameters"] = lambda: None
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")


def _is_small_update(policy: Policy, config: Config) -> bool:
    """Whether an update is fastest on one thread, and the user has not chosen a number."""
    if config.learner.threads or not policy.is_built_in_dense:
        return False
    weights = sum(parameter.numel() for parameter in policy.parameters() if parameter.requires_grad)
    return (config.algorithm.steps_per_update or math.inf) * weights < _SMALL_UPDATE
