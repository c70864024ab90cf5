"""A batch's steps in the form that a loss is computed on, whatever the policy reads.

`Learner.prepare` turns a `Batch` into `Steps`. Its `Samples` pair the network's `Inputs` with the
columns that the loss reads, and can be cut into minibatches and micro-batches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from torch import Tensor

from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import take_rows
from rllib_lite.errors import InputError

Columns = Mapping[str, Tensor]
"""Tensors by name, each [steps, ...]."""


class Prediction(NamedTuple):
    """What the present policy says of some steps, each [steps]."""

    log_probs: Tensor
    """The log-probability of the action that was taken."""
    entropy: Tensor
    values: Tensor
    """The critic's values, or zeros if the policy has no critic."""


Loss = Callable[[Prediction, Columns], Columns]
"""Gives each step's `loss`, and any other terms that are to be averaged for the metrics."""


class Inputs(Protocol):
    """What a network reads of some steps.

    Minibatches are made of units: steps, a recurrent policy's windows, or groups of answers.
    """

    def units(self, weights: Tensor) -> Tensor:
        """The indices of the units that there is something to learn from, given step weights."""

    def steps_of(self, units: Tensor) -> Tensor:
        """The indices of the steps that `units` consist of."""

    def pieces(
        self, units: Tensor, size: int | None = None, rank: int = 0, learners: int = 1
    ) -> Iterator[tuple[Self, Tensor]]:
        """Cut one learner's share of `units` into micro-batches of at most `size`.

        The learner is number `rank` of so many `learners`. Each piece comes with the indices of
        its steps.
        """


InputsT = TypeVar("InputsT", bound=Inputs)


@dataclass(frozen=True)
class Samples(Generic[InputsT]):
    """The network's inputs for some steps, and the columns that a loss reads of them."""

    inputs: InputsT
    columns: Columns
    """At least the `action`, its `log_prob` when it was collected, and the step's `weight`."""

    def units(self) -> Tensor:
        """The indices of the units that there is something to learn from. See `Inputs`."""
        return self.inputs.units(self.columns["weight"])

    def pieces(
        self, units: Tensor, size: int | None = None, rank: int = 0, learners: int = 1
    ) -> Iterator[Samples[InputsT]]:
        """The samples of each micro-batch that `Inputs.pieces` cuts `units` into."""
        for inputs, steps in self.inputs.pieces(units, size, rank, learners):
            columns = {name: take_rows(column, steps) for name, column in self.columns.items()}
            yield Samples(inputs, columns)

    def take(self, units: Tensor) -> Samples[InputsT]:
        """The samples of `units`, in one piece."""
        return next(self.pieces(units))


def columns_of(batch: Batch, actions: Tensor) -> dict[str, Tensor]:
    """The columns that all samples start with."""
    steps = batch.steps
    return {"action": actions, "log_prob": steps["log_prob"], "weight": steps["loss_mask"].float()}


@dataclass(frozen=True)
class Steps:
    """A batch that is ready to be learned from."""

    batch: Batch
    """The steps with a decision in them: for a language model, the sampled tokens alone."""
    values: Tensor
    """The critic's value of each step before the update, or zeros without a critic."""
    final_values: Tensor
    """The critic's value of the observation after each row, [rows]."""
    samples: Samples

    def with_columns(self, **columns: Tensor) -> Steps:
        """A copy with more `columns` for the loss to read. Each is [steps, ...], and detached."""
        for name, column in columns.items():
            if not isinstance(column, Tensor) or column.shape[:1] != (self.batch.num_steps,):
                raise InputError(
                    f"the column {name} is {getattr(column, 'shape', type(column).__name__)}; "
                    f"give a tensor with an entry for each of the {self.batch.num_steps} steps"
                )
        detached = {name: column.detach() for name, column in columns.items()}
        samples = replace(self.samples, columns={**self.samples.columns, **detached})
        return replace(self, samples=samples)
