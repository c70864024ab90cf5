"""`Learner`: what an algorithm computes with. It has the policy, minibatches and gradients.

An algorithm gives it a loss for each step. The learner takes care of the back end, micro-batches,
summing over data-parallel learners, gradient clipping, and naming the cause of a NaN.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, nn

from rllib_lite.algorithms.backend import Backend, Descent, NonFiniteMinibatch, Sums
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.samples import Loss, Samples, Steps
from rllib_lite.algorithms.sharded_adam import ShardedAdam
from rllib_lite.base.peers import Peers
from rllib_lite.base.seeds import derive_seed
from rllib_lite.base.sharding import is_sharded, local_part
from rllib_lite.cluster.embedded import usable_cores
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import take_rows
from rllib_lite.errors import NonFiniteError

_MIN_PIECE_SIZE = 4096
"""A pass without gradients needs little memory, so it may take this many steps at least."""
PolicyT = TypeVar("PolicyT", bound=nn.Module)


class Optimizer(Protocol):
    """The part of `torch.optim.Optimizer` that a learner uses."""

    param_groups: list[dict[str, Any]]

    def zero_grad(self) -> None:
        """Clear the gradients of all parameters."""


@dataclass(frozen=True)
class Minibatch:
    """A part of a prepared batch, to be passed to `Learner.backward`."""

    steps: Steps
    """The whole batch."""
    units: Tensor
    """The indices of the minibatch's steps, recurrent windows or groups of answers."""


class Learner(Generic[PolicyT]):
    """Computes the gradients of an algorithm's loss. Every algorithm is built with one.

    With several learners, each holds the whole batch and takes its share of each minibatch. A
    step's weight is divided by the minibatch's total before any sharing, so the summed gradient
    is the same however the steps fall on learners and micro-batches. If the model is sharded, all
    learners must call the same methods in the same order.
    """

    def __init__(
        self,
        config: Config,
        policy: PolicyT,
        backend: Backend,
        device: torch.device,
        peers: Peers,
    ) -> None:
        self.policy = policy
        self.device = device
        self.iterations = config.iterations
        self.is_off_policy = config.is_off_policy
        """Whether batches are collected by weights that are one version behind, or by vLLM."""
        self.threads = min(torch.get_num_threads(), usable_cores())
        self.method = backend.method
        self._config = config
        self._backend = backend
        self._peers = peers
        steps_per_update = config.algorithm.steps_per_update or 0
        self._piece_size = backend.micro_batch_size or max(steps_per_update, _MIN_PIECE_SIZE)
        """The most steps in one forward pass when no gradient is needed."""
        self._shuffle_generator = torch.Generator()
        self._descents = 0
        """How often `descend` has been called in this iteration."""
        self._backend_metrics: dict[str, float] = {}

    def begin(self, iteration: int) -> dict[str, float]:
        """Start an iteration. Returns the dict that will get the back end's own metrics of it."""
        self._shuffle_generator.manual_seed(derive_seed(self._config.seed, "shuffle", iteration))
        self._descents = 0
        self._backend_metrics = {}
        return self._backend_metrics

    @torch.no_grad()
    def prepare(self, batch: Batch) -> Steps:
        """The steps of `batch` that there is a decision in, with the critic's values of them."""
        return self._backend.prepare(batch, self._piece_size)

    @torch.no_grad()
    def log_probs(self, steps: Steps) -> Tensor:
        """The present policy's log-probability of each step's action, without gradient."""
        collected = steps.samples.columns["log_prob"]
        step_numbers = torch.arange(len(collected), device=self.device)
        samples = steps.with_columns(step=step_numbers).samples
        log_probs = torch.zeros_like(collected)
        is_scored = torch.zeros_like(collected)
        for piece, is_own in self._pieces(samples, samples.units(), self._piece_size):
            predicted = self._backend.predict(piece).log_probs
            if is_own:
                log_probs[piece.columns["step"]] = predicted
                is_scored[piece.columns["step"]] = 1
        self._peers.all_reduce(log_probs)
        self._peers.all_reduce(is_scored)
        # A step that is in no unit keeps the log-probability with which it was collected.
        return torch.where(is_scored > 0, log_probs, collected)

    def minibatches(
        self, steps: Steps, size: int | None = None, epochs: int = 1
    ) -> Iterator[Minibatch]:
        """Shuffled minibatches of at most `size` steps, or all steps as one, `epochs` times over.

        Sizes differ by 1 at most, so no stray step gets its own update.
        """
        units = steps.samples.units()
        step_count = int(steps.samples.columns["weight"].count_nonzero())
        if not step_count or not len(units):
            return
        minibatch_count = min(math.ceil(step_count / (size or step_count)), len(units))
        for _ in range(epochs):
            order = self._shuffled(units) if minibatch_count > 1 else units
            for minibatch_units in order.tensor_split(minibatch_count):
                yield Minibatch(steps, minibatch_units)

    def backward(
        self,
        loss: Loss,
        minibatch: Minibatch,
        optimizer: Optimizer,
        max_grad_norm: float | None = None,
    ) -> dict[str, float]:
        """Leave the gradient of the mean loss with `optimizer`, clipped and ready for its step.

        Args:
            loss: Called as `loss(prediction, columns)`. Returns a dict of terms, each with a value
                for each step. The term "loss" is differentiated.
            minibatch: One from `minibatches`.
            optimizer: Its gradients are cleared first. It is not stepped.
            max_grad_norm: A larger gradient is scaled down to this norm.

        Returns:
            The mean of each of the loss's terms, and `grad_norm` from before the clipping.
        """
        optimizer.zero_grad()
        names, sums = self._accumulate(loss, minibatch)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if self._peers.size > 1:
            self._peers.all_reduce(sums)
            self._add_up_gradients(parameters)

        gradients = [p.grad for p in parameters if p.grad is not None]
        grad_norm = self._norm(gradients)
        terms = dict(zip(names, sums.tolist(), strict=True))
        terms["grad_norm"] = grad_norm
        if not math.isfinite(terms["loss"] + grad_norm):
            self._raise_non_finite(loss, minibatch)
        if max_grad_norm and grad_norm > max_grad_norm:
            for gradient in gradients:
                local_part(gradient).mul_(max_grad_norm / grad_norm)

        for name in self._backend.first_update_terms:
            self._backend_metrics.setdefault(name, terms.pop(name))
        return terms

    def descend(
        self, loss: Loss, steps: Steps, optimizer: FlatAdam | ShardedAdam, rules: Descent
    ) -> list[dict[str, float]]:
        """Run the usual loop of `minibatches`, `backward` and the optimiser's step.

        `rules` has the minibatch size, the epochs and the learning rate. A back end that can run
        the whole loop faster does so. Returns each update's terms.
        """
        seed = derive_seed(self._shuffle_generator.initial_seed(), "descent", self._descents)
        self._descents += 1
        if isinstance(optimizer, FlatAdam):
            try:
                whole_history = self._backend.descend(loss, steps.samples, optimizer, rules, seed)
            except NonFiniteMinibatch as error:
                # Repeat the minibatch with autograd, whose gradients the message is made from.
                minibatch = Minibatch(steps, error.units)
                self.backward(loss, minibatch, optimizer)
                self._raise_non_finite(loss, minibatch)
            if whole_history is not None:
                return whole_history

        history: list[dict[str, float]] = []
        for minibatch in self.minibatches(steps, rules.size, rules.epochs):
            terms = self.backward(loss, minibatch, optimizer, rules.max_grad_norm)
            if rules.max_kl and history and terms["approx_kl"] > rules.max_kl:
                break
            optimizer.step(rules.rate)
            history.append(terms)
        return history

    def _shuffled(self, units: Tensor) -> Tensor:
        permutation = torch.randperm(len(units), generator=self._shuffle_generator)
        return take_rows(units, permutation.to(self.device))

    def _pieces(
        self, samples: Samples, units: Tensor, size: int | None
    ) -> Iterator[tuple[Samples, bool]]:
        """The pieces of `units` that this learner computes, each with whether it is its own.

        A sharded learner that has fewer than another makes up the number with one that is not.
        """
        peers = self._peers
        own_pieces = samples.pieces(units, size, peers.rank, peers.size)
        fillers = 0
        if peers.mesh is not None:
            listed = list(own_pieces)
            fillers = peers.max_over_ranks(len(listed)) - len(listed)
            own_pieces = iter(listed)
        for piece in own_pieces:
            yield piece, True
        for _ in range(fillers):
            yield next(samples.pieces(units, size)), False

    def _accumulate(self, loss: Loss, minibatch: Minibatch) -> Sums:
        """Backpropagate this learner's share of `minibatch`, one micro-batch at a time."""
        samples = minibatch.steps.samples
        units = minibatch.units
        size = self._backend.micro_batch_size
        step_indices = samples.inputs.steps_of(units)
        total_weight = float(take_rows(samples.columns["weight"], step_indices).sum())

        totals = None
        for piece, is_own in self._pieces(samples, units, size):
            # Dividing by infinity gives each step of another learner's piece the weight 0.
            names, sums = self._backend.backward(loss, piece, total_weight if is_own else math.inf)
            # Adding also copies the first sums, which a CUDA graph would overwrite.
            earlier_sums = totals.values if totals else 0
            totals = Sums(names, sums + earlier_sums)
        if totals is not None:
            return totals

        # This learner has no share, but must take part in the sums, for which it needs their names.
        with torch.no_grad():
            any_piece = next(samples.pieces(units, size))
            names = tuple(self._backend.terms(loss, any_piece))
        return Sums(names, torch.zeros(len(names), device=self.device))

    def _add_up_gradients(self, parameters: list[Tensor]) -> None:
        """Sum each gradient over all learners, even where this one has computed none."""
        for parameter in parameters:
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is None:
                continue
            if is_sharded(parameter):  # FSDP2 has taken the mean over the learners.
                local_part(parameter.grad).mul_(self._peers.size)
            else:
                self._peers.all_reduce(parameter.grad)

    def _norm(self, gradients: list[Tensor]) -> float:
        """The norm of all `gradients` together, with the other learners' rows of sharded ones."""
        norms = [float(torch.linalg.vector_norm(g)) for g in gradients if not is_sharded(g)]
        own_parts = [local_part(gradient) for gradient in gradients if is_sharded(gradient)]
        if own_parts:
            own_norms = torch.stack([torch.linalg.vector_norm(part) for part in own_parts])
            sum_of_squares = own_norms.double().square().sum()
            self._peers.all_reduce(sum_of_squares)
            norms.append(float(sum_of_squares.sqrt()))
        return math.hypot(*norms)

    @torch.no_grad()
    def _raise_non_finite(self, loss: Loss, minibatch: Minibatch) -> NoReturn:
        """Name what is not finite, and the episode of the step with the largest loss."""
        samples = minibatch.steps.samples
        step_indices = samples.inputs.steps_of(minibatch.units)
        terms = dict(self._backend.terms(loss, samples.take(minibatch.units)))
        terms["loss"] = terms.pop("loss")  # Last, so that the term which spoiled it is named.
        magnitudes = torch.stack([term.float() for term in terms.values()]).abs()
        largest = int(magnitudes.nan_to_num(nan=math.inf, posinf=math.inf).argmax())
        term, step = divmod(largest, len(step_indices))
        episode = _describe_episode(minibatch.steps.batch, step_indices[step])

        if magnitudes[term, step].isfinite():
            non_finite = [
                name
                for name, parameter in self.policy.named_parameters()
                if parameter.grad is not None and not local_part(parameter.grad).isfinite().all()
            ]
            names = ", ".join(non_finite) or "the whole network"
            cause = f"the gradient of {names} is NaN or infinite; the largest loss is in {episode}"
        else:
            cause = f"the {list(terms)[term]} is NaN or infinite in {episode}"
        raise NonFiniteError(
            f"{cause}. No checkpoint holds it. {self._config.algorithm.divergence_advice}"
        )


def mean_terms(history: list[dict[str, float]]) -> dict[str, float]:
    """The mean of each term over the updates that `Learner.descend` returned."""
    if not history:
        return {}
    return {name: sum(terms[name] for terms in history) / len(history) for name in history[0]}


def _describe_episode(batch: Batch, step: Tensor) -> str:
    """The episode that step number `step` of `batch` is in, as an error message names it."""
    row = int(torch.searchsorted(batch.offsets, step, right=True)) - 1
    description = f"episode {int(batch.rows['episode_id'][row])}"
    if "seed" in batch.rows:
        description += f", with seed {int(batch.rows['seed'][row])}"
    return description
