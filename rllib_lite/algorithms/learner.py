"""One iteration's updates. PPO and the group estimators differ only in their advantages."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rllib_lite.algorithms.advantages import critic_free_advantages, gae, standardize
from rllib_lite.algorithms.fused import FusedObjective, is_fusable
from rllib_lite.algorithms.graphed import GraphedObjective
from rllib_lite.algorithms.losses import approximate_kl, scheduled, step_weights
from rllib_lite.algorithms.objective import TERMS, Coefficients, Objective, Samples
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.reward_scaling import RewardScaler
from rllib_lite.algorithms.windows import cut_into_windows
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch, picked
from rllib_lite.errors import NonFiniteError
from rllib_lite.policies.networks import is_plain
from rllib_lite.seeds import derive_seed

PerStep = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]
"""The fields of `Samples` from `actions` to `weights`."""
_MOST_IMPORTANCE = 2.0
_SMALL_WORK = 4_000_000


@dataclass(frozen=True)
class Peers:
    """This learner's place among those that share an update. By default it is alone."""

    rank: int = 0
    size: int = 1
    add_up: Callable[[Tensor], object] = lambda tensor: None
    """Replaces a tensor, in place, by its sum over all learners."""


class Learner:
    """Every learner holds the whole batch and takes its share of each minibatch.

    A step's weight is divided by the minibatch's total before any sharing, so the summed gradient
    is the same however the steps fall on learners and micro-batches.
    """

    def __init__(
        self, config: Config, policy: Any, device: str = "cpu", peers: Peers | None = None
    ) -> None:
        self._config, self._algorithm = config, config.algorithm
        self._device, self._peers = torch.device(device), peers or Peers()
        self.policy = policy.to(self._device)
        self._optimizer = FlatAdam(self.policy)
        self._micro_batch_size = config.learner.micro_batch_size
        self._objective = self._make_objective()
        self._piece_size = self._micro_batch_size or max(config.algorithm.minibatch_size, 4096)
        """Of a pass that needs no gradient."""
        # Only the built-in network is known to leave its inputs as they are.
        self._takes_views = isinstance(self._objective, FusedObjective) and not (
            self._micro_batch_size or self._peers.size > 1
        )
        self._rewards = RewardScaler(config.algorithm.gamma, self._device)

    def _make_objective(self) -> Objective:
        for module in self.policy.modules() if self._device.type == "cuda" else ():
            if isinstance(module, nn.RNNBase):
                module.train().dropout = 0  # cuDNN has a backward pass only in training mode.
                vars(module)["flatten_parameters"] = lambda: None  # FlatAdam owns their memory.
                warnings.filterwarnings("ignore", "RNN module weights are not part of single")
        kind, bf16 = Objective, self._config.learner.bf16
        if self._device.type == "cuda" and is_plain(self.policy.model) and not bf16:
            kind = GraphedObjective
        elif is_fusable(self.policy) and not bf16:
            kind = FusedObjective
        return kind(self.policy, self._device, bf16)

    @property
    def is_small(self) -> bool:
        """Whether an update is so little work that a second thread only slows it down."""
        work = self._algorithm.minibatch_size * len(self._optimizer.weights)
        return isinstance(self._objective, FusedObjective) and work < _SMALL_WORK

    def update(self, batch: Batch, iteration: int) -> dict[str, float]:
        """Train on `batch`, and return the means of the loss's terms."""
        algorithm, optimizer = self._algorithm, self._optimizer
        rate, coefficients = self._scheduled(iteration)
        batch, samples, metrics = self._prepare(batch)
        if self._config.rollout.overlap and len(samples.units()):
            samples, metrics["staleness"] = self._brought_up_to_date(samples, coefficients)

        history: list[dict[str, float]] = []
        for minibatch, taken in self._minibatches(samples, iteration):
            terms = self._backward(samples, minibatch, taken, coefficients)
            terms["grad_norm"] = norm = float(torch.linalg.vector_norm(optimizer.gradient))
            if not math.isfinite(terms["loss"] + norm):
                self._refuse(batch, samples, minibatch, coefficients)
            if algorithm.target_kl and history and terms["approx_kl"] > 1.5 * algorithm.target_kl:
                break
            if algorithm.max_grad_norm and norm > algorithm.max_grad_norm:
                optimizer.gradient.mul_(algorithm.max_grad_norm / norm)
            optimizer.step(rate)
            history.append(terms)

        metrics |= self._conclude(batch, history)
        self._check_state(iteration)
        return metrics | {"updates": len(history), "learning_rate": rate}

    def _check_state(self, iteration: int) -> None:
        # The same numbers as in `state`, in far fewer tensors.
        changing = (
            *self._optimizer.vectors,
            *self.policy.buffers(),
            *self._rewards.state().values(),
        )
        if all(map(_is_finite, changing)):
            return
        for name, tensor in self.state().items():
            if not _is_finite(tensor):
                raise NonFiniteError(
                    f"iteration {iteration} left NaN or infinity in {name}; lower "
                    "algorithm.learning_rate, or scale the observations and rewards down"
                )

    def _conclude(self, batch: Batch, history: list[dict[str, float]]) -> dict[str, float]:
        # Only now, so that the update saw observations as the collectors did.
        self.policy.observe([batch.steps[leaf.key("obs")] for leaf in self.policy.tree.leaves])
        return means_of(history)

    def _scheduled(self, iteration: int) -> tuple[float, Coefficients]:
        algorithm, when = self._algorithm, (iteration, self._config.iterations)
        return scheduled(
            algorithm.learning_rate, algorithm.learning_rate_schedule, *when
        ), Coefficients(
            scheduled(algorithm.clip_low, algorithm.clip_schedule, *when),
            scheduled(algorithm.clip_high, algorithm.clip_schedule, *when),
            algorithm.value_coef,
            scheduled(algorithm.entropy_coef, algorithm.entropy_schedule, *when),
        )

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> tuple[Batch, Samples, dict[str, float]]:
        """The batch whose steps the samples stand for, the samples, and metrics."""
        algorithm, policy, batch = self._algorithm, self.policy, batch.to(self._device)
        obs, final_obs = (
            policy.normalize([fields[leaf.key(name)] for leaf in policy.tree.leaves])
            for fields, name in ((batch.steps, "obs"), (batch.rows, "final_obs"))
        )
        windows, values = None, list[Tensor]()
        with self._objective.autocast():
            if policy.initial_state():
                windows, *values = cut_into_windows(
                    policy, batch, obs, final_obs, algorithm.window, algorithm.has_critic
                )
            elif algorithm.has_critic:
                values = [self._values(obs), self._values(final_obs)]
        per_step, metrics = self._estimate(batch, *values)
        return batch, Samples(obs, *per_step, windows), metrics

    @torch.no_grad()
    def _brought_up_to_date(
        self, samples: Samples, coefficients: Coefficients
    ) -> tuple[Samples, float]:
        """The decoupled loss, for a batch that older weights collected (Hilton et al., 2022).

        The ratio is clipped round the present policy, and each step counts as much more as that
        policy is likelier to take it. Also returns the KL divergence between the two.
        """
        present = samples.log_probs.clone()
        numbered = replace(samples, log_probs=torch.arange(len(present), device=self._device))
        for piece in numbered.pieces(samples.units(), 0, 1, self._piece_size):
            present[piece.log_probs] = self._objective.predict(piece, coefficients)[0]
        log_ratio = present - samples.log_probs
        advantages = samples.advantages * log_ratio.exp().clamp(max=_MOST_IMPORTANCE)
        staleness = float(approximate_kl(log_ratio).mean())
        return replace(samples, log_probs=present, advantages=advantages), staleness

    def _estimate(self, batch: Batch, *values: Tensor) -> tuple[PerStep, dict[str, float]]:
        """With a critic, `values` are those of the steps and of each row's end."""
        algorithm, steps, targets, metrics = self._algorithm, batch.steps, None, {}
        if algorithm.has_critic:
            rewards = self._rewards.scale(batch) if algorithm.normalize_rewards else steps["reward"]
            advantages, targets = gae(
                batch, rewards, values[0], values[1], algorithm.gamma, algorithm.gae_lambda
            )
            if variance := float(targets.double().var(correction=0)):
                unexplained = float(advantages.double().var(correction=0))
                metrics["explained_variance"] = 1 - unexplained / variance
            if algorithm.normalize_advantages and batch.num_steps > 1:
                advantages = standardize(advantages)
        else:
            advantages = critic_free_advantages(batch, algorithm)
        weights = step_weights(batch, algorithm.loss_average)
        return (steps["action"], steps["log_prob"], advantages, targets, weights), metrics

    def _values(self, obs: list[Tensor]) -> Tensor:
        pieces = zip(*(leaf.split(self._piece_size) for leaf in obs), strict=True)
        return torch.cat([self._objective.values(list(piece)) for piece in pieces])

    def _minibatches(
        self, samples: Samples, iteration: int
    ) -> Iterator[tuple[Tensor, Samples | None]]:
        """Positions of units and, where views will do, their samples.

        Sizes differ by 1 at most, so no stray step gets its own update.
        """
        units, steps = samples.units(), int(samples.weights.count_nonzero())
        count = min(math.ceil(steps / self._algorithm.minibatch_size), len(units))
        rng = torch.Generator().manual_seed(derive_seed(self._config.seed, "shuffle", iteration))
        minibatches: list[tuple[Tensor, Samples | None]] = []
        for _ in range(self._algorithm.epochs if count else 0):
            if count > 1 or not minibatches:
                order = units
                if count > 1:
                    order = picked(
                        units, torch.randperm(len(units), generator=rng).to(self._device)
                    )
                # A whole epoch at once, so that each field stays in the cache while it is read.
                taken = samples.take(order).split(count) if self._takes_views else [None] * count
                minibatches = list(zip(order.tensor_split(count), taken, strict=True))
            yield from minibatches

    def _backward(
        self, samples: Samples, minibatch: Tensor, taken: Samples | None, coefficients: Coefficients
    ) -> dict[str, float]:
        """Leave the minibatch's gradient with the optimiser, and return its mean terms."""
        peers, gradient = self._peers, self._optimizer.gradient
        gradient.zero_()
        if taken:
            means = self._objective.backward(taken, float(taken.weights.sum()), coefficients)
        else:
            total = float(picked(samples.weights, samples.steps_of(minibatch)).sum())
            means = gradient.new_zeros(len(self._objective.names))
            for piece in samples.pieces(minibatch, peers.rank, peers.size, self._micro_batch_size):
                means += self._objective.backward(piece, total, coefficients)
            peers.add_up(gradient)
            peers.add_up(means)
        return dict(zip(self._objective.names, means.tolist(), strict=True))

    @torch.no_grad()
    def _refuse(
        self, batch: Batch, samples: Samples, minibatch: Tensor, coefficients: Coefficients
    ) -> NoReturn:
        """Name what is not finite, and the episode of the step with the largest loss."""
        terms = torch.stack(self._objective.terms(samples.take(minibatch), coefficients)[1:4]).abs()
        steps = samples.steps_of(minibatch)
        term, step = divmod(int(terms.nan_to_num(math.inf, math.inf).argmax()), len(steps))
        row = int(torch.searchsorted(batch.offsets, steps[step], right=True)) - 1
        episode = f"episode {int(batch.rows['episode_id'][row])}"
        if "seed" in batch.rows:
            episode += f", with seed {int(batch.rows['seed'][row])}"
        if terms[term, step].isfinite():
            names = ", ".join(self._optimizer.spoiled()) or "the whole network"
            found = f"the gradient of {names} is NaN or infinite; the largest loss is in {episode}"
        else:
            found = f"the {TERMS[1 + term]} is NaN or infinite in {episode}"
        raise NonFiniteError(
            f"{found}. No checkpoint holds it. Lower algorithm.learning_rate, or set "
            "algorithm.normalize_rewards and model.normalize_observations"
        )

    def state(self) -> dict[str, Tensor]:
        """Everything that the next update depends on."""
        parts = {
            "policy": self.policy.state_dict(),
            "optimizer": self._optimizer.state(),
            "rewards": self._rewards.state(),
        }
        return {
            f"{part}.{name}": t for part, tensors in parts.items() for name, t in tensors.items()
        }

    def load(self, state: dict[str, Tensor]) -> None:
        self.policy.load_state_dict(section(state, "policy"))
        self._optimizer.load(section(state, "optimizer"))
        self._rewards.load(section(state, "rewards"))


def _is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.sum(dtype=torch.float64))


def means_of(history: list[dict[str, float]]) -> dict[str, float]:
    names = history[0] if history else ()
    return {name: sum(terms[name] for terms in history) / len(history) for name in names}


def section(state: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    """The tensors of one part of a learner's state, without the prefix."""
    prefix = f"{part}."
    return {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
