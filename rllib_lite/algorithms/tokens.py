"""The same update for a language model, whose steps are the tokens that it sampled."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_lite.algorithms.learner import Learner, means_of
from rllib_lite.algorithms.losses import approximate_kl
from rllib_lite.algorithms.objective import TERMS, Coefficients, Objective, Samples
from rllib_lite.data.batch import Batch, End, nest, offsets_of
from rllib_lite.data.groups import Groups
from rllib_lite.policies.language.network import Decisions, Network
from rllib_lite.policies.language.packing import packs


def sampled_steps(batch: Batch) -> Batch:
    """A row for each episode and a step for each sampled token, so estimators skip the context.

    A reward goes to the last token that was sampled at or before it. Nothing is bootstrapped from:
    a limit on turns or tokens is part of the task.
    """
    rows, steps = batch.rows, batch.steps
    mask, last = steps["loss_mask"], rows["end"] != End.CUT
    episode = batch.per_step(last.cumsum(0) - last.long())
    offsets = offsets_of(torch.bincount(episode[mask], minlength=int(last.sum())))
    credited = offsets.diff()[episode] > 0
    receiver = torch.maximum(mask.cumsum(0) - 1, offsets[episode])[credited]
    rewards = torch.zeros(int(offsets[-1])).index_add_(0, receiver, steps["reward"][credited])
    own = {(name,): steps[name][mask] for name in ("action", "log_prob", "entropy", "loss_mask")}
    ends = rows[last].set("end", torch.full_like(rows["end"][last], End.TERMINATED))
    return Batch(ends, nest(own | {("reward",): rewards}, len(rewards)), offsets)


def decisions_of(batch: Batch) -> list[tuple[int, Decisions]]:
    """Each row in which something was sampled, with its position."""
    bounds, found = batch.offsets[1:-1].tolist(), []
    columns = (np.split(batch.steps[name].numpy(), bounds) for name in ("action", "loss_mask"))
    for row, (tokens, mask) in enumerate(zip(*columns, strict=True)):
        if positions := mask.nonzero()[0].tolist():
            limits = json.loads(batch.text["allowed_tokens"][row])
            allowed = [tuple(limits.get(str(at), ())) or None for at in positions]
            context = tuple(tokens[: positions[-1]].tolist())
            found.append((row, Decisions(context, positions, tokens[mask].tolist(), allowed)))
    return found


@dataclass(frozen=True)
class TokenSamples(Samples):
    """Minibatches are made of whole groups, since those are what shares a prefix."""

    rows: Sequence[Decisions] = ()
    groups: Sequence[int] = ()
    shared: bool = False
    reference: Tensor | None = None
    """Each step's log-probability under the untrained model."""

    def units(self) -> Tensor:
        return torch.tensor(sorted(set(self.groups)), dtype=torch.long, device=self.weights.device)

    def steps_of(self, units: Tensor) -> Tensor:
        return self._steps(self._rows_of(units))

    def take(self, units: Tensor) -> TokenSamples:
        return self._take(self._rows_of(units))

    def pieces(
        self, units: Tensor, rank: int, learners: int, size: int | None
    ) -> Iterator[Samples]:
        rows = self._rows_of(units)
        every = list(packs([self.rows[row].context for row in rows], size or 1, self.shared))
        return (self._take([rows[at] for at in pack]) for pack in every[rank::learners])

    def _rows_of(self, units: Tensor) -> list[int]:
        return np.isin(self.groups, units.tolist()).nonzero()[0].tolist()

    def _steps(self, rows: list[int]) -> Tensor:
        offsets = np.cumsum([0, *(len(row.tokens) for row in self.rows)])
        steps = np.concatenate([np.arange(offsets[row], offsets[row + 1]) for row in rows])
        return torch.from_numpy(steps).to(self.weights.device)

    def _take(self, rows: list[int]) -> TokenSamples:
        steps = self._steps(rows)
        taken: dict[str, Any] = {
            k: v[steps] for k, v in vars(self).items() if isinstance(v, Tensor)
        }
        chosen = [self.rows[row] for row in rows], [self.groups[row] for row in rows]
        return dataclasses.replace(self, rows=chosen[0], groups=chosen[1], **taken)


def assess_all(
    network: Network, rows: Sequence[Decisions], budget: int, **options: bool
) -> list[Tensor]:
    """`Network.assess` in as many passes as the budget takes."""
    order, parts = [], []
    for pack in packs([row.context for row in rows], budget, network.shares):
        order += [at for at in pack for _ in rows[at].tokens]
        parts.append(network.assess([rows[at] for at in pack], **options))
    back = torch.tensor(order, device=network.device).argsort(stable=True)
    return [torch.cat(own).index_select(0, back) for own in zip(*parts, strict=True)]


class TokenObjective(Objective):
    names = (*TERMS, "log_prob_gap", "reference_kl")

    def _predict(
        self, samples: Any, coefficients: Coefficients
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        policy = self._policy
        log_probs, entropy, hidden = assess_all(
            policy.network,
            samples.rows,
            policy.config.token_budget,
            entropy_gradient=bool(coefficients.entropy),
        )
        values = None if samples.targets is None else policy.value_head(hidden)[:, 0].float()
        return log_probs, entropy, values

    def _terms(
        self,
        samples: Any,
        coefficients: Coefficients,
        log_probs: Tensor,
        entropy: Tensor,
        values: Tensor | None,
    ) -> list[Tensor]:
        loss, *terms = super()._terms(samples, coefficients, log_probs, entropy, values)
        reference = log_probs.detach() if samples.reference is None else samples.reference
        kl, gap = approximate_kl(reference - log_probs), (log_probs - samples.log_probs).abs()
        return [loss + self._policy.config.kl_coef * kl, *terms, gap, kl]


class TokenLearner(Learner):
    def _make_objective(self) -> Objective:
        policy = self.policy
        self._micro_batch_size = policy.config.token_budget
        if policy.config.gradient_checkpointing:
            policy.model.activation_checkpointing_enable()
            policy.model.train()
        return TokenObjective(policy, self._device, self._config.learner.bf16)

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> tuple[Batch, Samples, dict[str, float]]:
        policy, found = self.policy, decisions_of(batch)
        sampled, rows = sampled_steps(batch).to(self._device), [own for _, own in found]
        if not rows:
            nothing = sampled.steps["reward"]
            return sampled, TokenSamples([], nothing, nothing, nothing, None, nothing), {}
        values, reference, budget = [], None, policy.config.token_budget
        with self._objective.autocast():
            if self._algorithm.has_critic:
                own = policy.value_head(assess_all(policy.network, rows, budget)[2])[:, 0].float()
                values = [own, own.new_zeros(len(sampled))]
            if policy.config.kl_coef:
                with policy.reference() as untrained:
                    reference = assess_all(untrained, rows, budget)[0]
        per_step, metrics = self._estimate(sampled, *values)
        groups = Groups.of(batch).group_of_row[[row for row, _ in found]].tolist()
        shared = policy.network.shares
        return sampled, TokenSamples([], *per_step, None, rows, groups, shared, reference), metrics

    def _conclude(self, batch: Batch, history: list[dict[str, float]]) -> dict[str, float]:
        metrics = means_of(history)
        if not self.policy.config.kl_coef:
            metrics.pop("reference_kl", None)
        metrics.pop("log_prob_gap", None)
        if history and not self._config.rollout.overlap:
            # Before the first update the weights are those that sampled, so this is only rounding.
            metrics["log_prob_gap"] = history[0]["log_prob_gap"]
        return metrics
