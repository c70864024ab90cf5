"""What an algorithm computes with: the policy, minibatches of a batch, and their gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, nn

from rllib_lite.algorithms.backend import Backend, Descent, Halted, Sums
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.samples import Loss, Steps
from rllib_lite.base.seeds import derive_seed
from rllib_lite.cluster.embedded import usable_cores
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import picked
from rllib_lite.errors import NonFiniteError

_LEAST_PIECE = 4096
PolicyT = TypeVar("PolicyT", bound=nn.Module)


@dataclass(frozen=True)
class Peers:
    """This learner's place among those that share an update. By default it is alone."""

    rank: int = 0
    size: int = 1
    add_up: Callable[[Tensor], object] = lambda tensor: None
    """Replaces a tensor, in place, by its sum over all learners."""


class Optimizer(Protocol):
    """The part of `torch.optim.Optimizer` that a learner uses."""

    param_groups: list[dict[str, Any]]

    def zero_grad(self) -> None: ...


@dataclass(frozen=True)
class Minibatch:
    steps: Steps
    units: Tensor


class Learner(Generic[PolicyT]):
    """Every learner holds the whole batch and takes its share of each minibatch.

    A step's weight is divided by the minibatch's total before any sharing, so the summed gradient
    is the same however the steps fall on learners and micro-batches.
    """

    def __init__(
        self,
        config: Config,
        policy: PolicyT,
        backend: Backend,
        device: torch.device,
        peers: Peers,
    ) -> None:
        self.policy, self.device, self.iterations = policy, device, config.iterations
        self.is_off_policy = config.is_off_policy
        """Whether batches are collected by weights that are one version behind, or by vLLM."""
        self._config, self._backend, self._peers = config, backend, peers
        self._piece_size = backend.micro_batch_size or max(
            config.algorithm.steps_per_update or 0, _LEAST_PIECE
        )
        """The most steps in one forward pass when no gradient is needed."""
        self._shuffling, self._descents = torch.Generator(), 0
        self._first_terms: dict[str, float] = {}
        self.threads = min(torch.get_num_threads(), usable_cores())
        self.method = backend.method

    def begin(self, iteration: int) -> dict[str, float]:
        """Start an iteration. Returns the dict that will hold the back end's own metrics of it."""
        self._shuffling.manual_seed(derive_seed(self._config.seed, "shuffle", iteration))
        self._first_terms, self._descents = {}, 0
        return self._first_terms

    @torch.no_grad()
    def prepare(self, batch: Batch) -> Steps:
        """The steps of `batch` that there is a decision in, with the critic's values of them."""
        return self._backend.prepare(batch, self._piece_size)

    @torch.no_grad()
    def log_probs(self, steps: Steps) -> Tensor:
        """The present policy's log-probability of each step's action, without gradient."""
        samples = steps.samples
        found = samples.columns["log_prob"].clone()
        numbered = steps.with_columns(step=torch.arange(len(found), device=self.device)).samples
        for piece in numbered.pieces(samples.units(), self._piece_size):
            found[piece.columns["step"]] = self._backend.predict(piece).log_probs
        return found

    def minibatches(
        self, steps: Steps, size: int | None = None, epochs: int = 1
    ) -> Iterator[Minibatch]:
        """Shuffled minibatches of at most `size` steps, or all steps as one, `epochs` times over.

        Sizes differ by 1 at most, so no stray step gets its own update.
        """
        samples, units = steps.samples, steps.samples.units()
        total = int(samples.columns["weight"].count_nonzero())
        count = min(math.ceil(total / (size or total or 1)), len(units))
        epoch: list[Minibatch] = []
        for _ in range(epochs if count else 0):
            if count > 1 or not epoch:
                order = units if count == 1 else self._shuffled(units)
                epoch = [Minibatch(steps, part) for part in order.tensor_split(count)]
            yield from epoch

    def backward(
        self,
        loss: Loss,
        minibatch: Minibatch,
        optimizer: Optimizer,
        max_grad_norm: float | None = None,
    ) -> dict[str, float]:
        """Leave the gradient of the mean loss with `optimizer`, clipped and ready for its step.

        Returns the mean of each of the loss's terms, and `grad_norm` from before the clipping.
        """
        optimizer.zero_grad()
        names, sums = self._accumulate(loss, minibatch)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if self._peers.size > 1:
            self._peers.add_up(sums)
            for parameter in parameters:
                if parameter.grad is None and parameter.requires_grad:
                    parameter.grad = torch.zeros_like(parameter)
                if parameter.grad is not None:
                    self._peers.add_up(parameter.grad)
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = math.hypot(*(float(torch.linalg.vector_norm(one)) for one in gradients))
        terms = dict(zip(names, sums.tolist(), strict=True)) | {"grad_norm": norm}
        if not math.isfinite(terms["loss"] + norm):
            self._refuse(loss, minibatch)
        if max_grad_norm and norm > max_grad_norm:
            for gradient in gradients:
                gradient.mul_(max_grad_norm / norm)
        for name in self._backend.first_update_terms:
            self._first_terms.setdefault(name, terms.pop(name))
        return terms

    def descend(
        self, loss: Loss, steps: Steps, optimizer: FlatAdam, rules: Descent
    ) -> list[dict[str, float]]:
        """The usual loop round `minibatches` and `backward`. Returns each update's terms."""
        try:
            seed = derive_seed(self._shuffling.initial_seed(), "descent", self._descents)
            self._descents += 1
            if (
                found := self._backend.descend(loss, steps.samples, optimizer, rules, seed)
            ) is not None:
                return found
        except Halted as halted:
            self.backward(loss, spoiled := Minibatch(steps, halted.units), optimizer)
            self._refuse(loss, spoiled)
        history: list[dict[str, float]] = []
        for minibatch in self.minibatches(steps, rules.size, rules.epochs):
            terms = self.backward(loss, minibatch, optimizer, rules.max_grad_norm)
            if rules.max_kl and history and terms["approx_kl"] > rules.max_kl:
                break
            optimizer.step(rules.rate)
            history.append(terms)
        return history

    def _shuffled(self, units: Tensor) -> Tensor:
        return picked(units, torch.randperm(len(units), generator=self._shuffling).to(self.device))

    def _accumulate(self, loss: Loss, minibatch: Minibatch) -> Sums:
        backend, samples, units = self._backend, minibatch.steps.samples, minibatch.units
        total = float(picked(samples.columns["weight"], samples.inputs.steps_of(units)).sum())
        size, found = backend.micro_batch_size, None
        for piece in samples.pieces(units, size, self._peers.rank, self._peers.size):
            names, sums = backend.backward(loss, piece, total)
            found = Sums(names, sums + (found.values if found else 0))
        if found is None:  # This learner has no share, but must take part in the sums.
            with torch.no_grad():
                names = tuple(backend.terms(loss, next(samples.pieces(units, size))))
            found = Sums(names, torch.zeros(len(names), device=self.device))
        return found

    @torch.no_grad()
    def _refuse(self, loss: Loss, minibatch: Minibatch) -> NoReturn:
        """Name what is not finite, and the episode of the step with the largest loss."""
        batch, samples = minibatch.steps.batch, minibatch.steps.samples
        terms = dict(self._backend.terms(loss, samples.take(minibatch.units)))
        terms["loss"] = terms.pop("loss")  # Last, so that the term which spoiled it is named.
        sizes = torch.stack([term.float() for term in terms.values()]).abs()
        steps = samples.inputs.steps_of(minibatch.units)
        term, step = divmod(int(sizes.nan_to_num(math.inf, math.inf).argmax()), len(steps))
        row = int(torch.searchsorted(batch.offsets, steps[step], right=True)) - 1
        episode = f"episode {int(batch.rows['episode_id'][row])}"
        if "seed" in batch.rows:
            episode += f", with seed {int(batch.rows['seed'][row])}"
        if sizes[term, step].isfinite():
            spoiled = [
                name
                for name, parameter in self.policy.named_parameters()
                if parameter.grad is not None and not parameter.grad.isfinite().all()
            ]
            names = ", ".join(spoiled) or "the whole network"
            found = f"the gradient of {names} is NaN or infinite; the largest loss is in {episode}"
        else:
            found = f"the {[*terms][term]} is NaN or infinite in {episode}"
        raise NonFiniteError(
            f"{found}. No checkpoint holds it. {self._config.algorithm.divergence_advice}"
        )
