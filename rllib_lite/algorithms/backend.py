"""What a learner needs of a back end, and the part that all back ends share."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.samples import Columns, InputsT, Loss, Prediction, Samples, Steps
from rllib_lite.data.batch import Batch
from rllib_lite.errors import InputError
from rllib_lite.fast_paths import Method


class Sums(NamedTuple):
    """The weighted sum of each term of a loss."""

    names: tuple[str, ...]
    values: Tensor


class Descent(NamedTuple):
    """Epochs of Adam's steps on shuffled minibatches of at most `size` steps."""

    size: int | None
    epochs: int
    rate: float
    max_grad_norm: float | None = None
    max_kl: float | None = None
    """End before any later minibatch whose `approx_kl` is above this."""


class Halted(Exception):
    """The loss or the gradient of these `units` is not finite."""

    def __init__(self, units: Tensor) -> None:
        self.units = units


class Backend(Protocol[InputsT]):
    micro_batch_size: int | None
    """The most that one pass with gradients may take."""
    first_update_terms: tuple[str, ...]
    """Terms that mean something only before the weights have moved."""
    threads: int | None
    """How many threads torch is to use in an update, if not the learner's share."""
    method: Method
    algorithm_class: type
    """The class that makes the updates: the configured one, or its compiled form."""

    def prepare(self, batch: Batch, piece_size: int) -> Steps: ...

    def predict(self, samples: Samples[InputsT]) -> Prediction: ...

    def terms(self, loss: Loss, samples: Samples[InputsT]) -> Columns:
        """Each step's terms: those of `loss`, and any of the back end's own."""

    def backward(self, loss: Loss, samples: Samples[InputsT], total: float) -> Sums:
        """Add to the parameters' gradients. A step counts its weight over `total`."""

    def descend(
        self, loss: Loss, samples: Samples[InputsT], optimizer: FlatAdam, rules: Descent, seed: int
    ) -> list[dict[str, float]] | None:
        """All of a descent at once, if it has a way to. Returns each update's terms."""

    def observe(self, batch: Batch) -> None:
        """Add a batch to the statistics by which observations are standardised."""

    @property
    def lacks_statistics(self) -> bool:
        """Whether observations are to be standardised, and no batch has been observed yet."""


def checked_terms(loss: Loss, prediction: Prediction, columns: Columns) -> Columns:
    """Apply `loss`. A mean in place of a value for each step would be weighed wrongly."""
    terms, shape = loss(prediction, columns), prediction.log_probs.shape
    if not isinstance(terms, dict) or "loss" not in terms:
        raise InputError('the loss function must return a dict with the key "loss"')
    for name, term in terms.items():
        if (found := getattr(term, "shape", type(term).__name__)) != shape:
            raise InputError(
                f"the loss function gave {found} as {name}; give a tensor with one value for "
                f"each of the {shape[0]} steps, which the learner then averages"
            )
    return terms


def backpropagate(terms: Columns, weights: Tensor) -> Sums:
    (terms["loss"] @ weights).backward()
    with torch.no_grad():
        return Sums(tuple(terms), torch.stack([term.float() for term in terms.values()]) @ weights)
