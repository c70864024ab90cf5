"""The `Backend` protocol: how a `Learner` gets predictions and gradients of its policy.

`backends/` implements it for networks on observations, and the language package for language
models. The two functions at the end are the part that all back ends share.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.samples import Columns, InputsT, Loss, Prediction, Samples, Steps
from rllib_lite.data.batch import Batch
from rllib_lite.errors import InputError
from rllib_lite.fast_paths import Method


class Sums(NamedTuple):
    """The weighted sum of each term of a loss. `values` has an entry for each of `names`."""

    names: tuple[str, ...]
    values: Tensor


class Descent(NamedTuple):
    """The settings of `Learner.descend`: epochs of Adam's steps on shuffled minibatches."""

    size: int | None
    """The most steps in a minibatch. None makes all steps one minibatch."""
    epochs: int
    rate: float
    """The learning rate."""
    max_grad_norm: float | None = None
    max_kl: float | None = None
    """Stop before any minibatch but the first whose `approx_kl` is above this."""


class NonFiniteMinibatch(Exception):
    """`Backend.descend` stopped, since the loss or the gradient of these `units` is not finite."""

    def __init__(self, units: Tensor) -> None:
        self.units = units


class Backend(Protocol[InputsT]):
    """Computes with one kind of policy, whose network reads `InputsT`."""

    micro_batch_size: int | None
    """The largest piece of a minibatch that one pass with gradients may take."""
    first_update_terms: tuple[str, ...]
    """Terms that mean something only before the weights have moved."""
    threads: int | None
    """How many threads torch is to use in an update, if not the learner's share."""
    method: Method
    """Whether this is the plain path, or which fast one."""
    algorithm_class: type
    """The class that makes the updates: the configured one, or its compiled form."""

    def prepare(self, batch: Batch, piece_size: int) -> Steps:
        """Make samples of `batch`, and compute its values in passes of at most `piece_size`."""

    def predict(self, samples: Samples[InputsT]) -> Prediction:
        """Run the policy on `samples`."""

    def terms(self, loss: Loss, samples: Samples[InputsT]) -> Columns:
        """Each step's terms: those of `loss`, and any of the back end's own."""

    def backward(self, loss: Loss, samples: Samples[InputsT], total: float) -> Sums:
        """Add the loss's gradient to the parameters'. A step counts its weight over `total`."""

    def descend(
        self, loss: Loss, samples: Samples[InputsT], optimizer: FlatAdam, rules: Descent, seed: int
    ) -> list[dict[str, float]] | None:
        """Run all of `Learner.descend` at once, shuffling by `seed`. Returns each update's terms.

        A back end that has no faster way than the learner's own loop returns None.
        """

    def observe(self, batch: Batch) -> None:
        """Add a batch to the statistics by which observations are standardised."""

    @property
    def lacks_statistics(self) -> bool:
        """Whether observations are to be standardised, and no batch has been observed yet."""


def checked_terms(loss: Loss, prediction: Prediction, columns: Columns) -> Columns:
    """Apply `loss`, and check that each of its terms has a value for each step.

    A mean in place of those values would be weighted wrongly.
    """
    terms = loss(prediction, columns)
    if not isinstance(terms, dict) or "loss" not in terms:
        raise InputError('the loss function must return a dict with the key "loss"')
    expected_shape = prediction.log_probs.shape
    for name, term in terms.items():
        shape_or_type = getattr(term, "shape", type(term).__name__)
        if shape_or_type != expected_shape:
            raise InputError(
                f"the loss function gave {shape_or_type} as {name}; give a tensor with one value "
                f"for each of the {expected_shape[0]} steps, which the learner then averages"
            )
    return terms


def backpropagate(terms: Columns, weights: Tensor) -> Sums:
    """Backpropagate the weighted sum of `terms["loss"]`, and return that of every term."""
    (terms["loss"] @ weights).backward()
    with torch.no_grad():
        stacked_terms = torch.stack([term.float() for term in terms.values()])
        return Sums(tuple(terms), stacked_terms @ weights)
