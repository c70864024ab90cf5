"""The back end for a language model, whose steps are the tokens that it sampled."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rllib_lite.algorithms.backend import Descent, Sums, backpropagate, checked_terms
from rllib_lite.algorithms.losses import approximate_kl
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.samples import Columns, Loss, Prediction, Samples, Steps, columns_of
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, nest, offsets_of
from rllib_lite.data.groups import Groups
from rllib_lite.fast_paths import Method
from rllib_lite.language.model.network import Decisions, LanguageNetwork
from rllib_lite.language.model.packing import packs
from rllib_lite.language.policy import LanguagePolicy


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


def _centre_returns(sampled: Batch) -> None:
    """Take the mean return from each episode's last reward.

    A critic has to learn any offset of the rewards. Until it has, its errors count as advantages,
    and they differ between early and late tokens, which pushes on the length of answers.
    """
    rewards = sampled.steps["reward"]
    has_steps = sampled.offsets.diff() > 0
    mean_return = float(rewards.double().sum() / has_steps.sum())
    rewards[sampled.offsets[1:][has_steps] - 1] -= mean_return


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
class Answers:
    """Minibatches are made of whole groups, since those are what shares a prefix."""

    rows: Sequence[Decisions]
    groups: Sequence[int]
    """The group of each row."""
    share_prefixes: bool
    device: torch.device
    episodes: Sequence[int] | None = None
    """The episode of each row, if a piece must hold whole ones."""

    def units(self, weights: Tensor) -> Tensor:
        groups = np.repeat(self.groups, [len(row.tokens) for row in self.rows])
        counting = np.unique(groups[weights.cpu().numpy() > 0])
        return torch.tensor(counting, dtype=torch.long, device=self.device)

    def steps_of(self, units: Tensor) -> Tensor:
        return self._steps(self._rows_of(units))

    def pieces(
        self, units: Tensor, size: int | None = None, rank: int = 0, learners: int = 1
    ) -> Iterator[tuple[Answers, Tensor]]:
        rows = self._rows_of(units)
        for own in (self._packed(rows, size) if size else [rows])[rank::learners]:
            taken, groups = [self.rows[row] for row in own], [self.groups[row] for row in own]
            yield replace(self, rows=taken, groups=groups, episodes=None), self._steps(own)

    def _packed(self, rows: list[int], size: int) -> list[list[int]]:
        together: dict[int, list[int]] = {}
        for row in rows:
            together.setdefault(self.episodes[row] if self.episodes else row, []).append(row)
        alone = [own[0] for own in together.values() if len(own) == 1]
        found = packs([self.rows[row].context for row in alone], size, self.share_prefixes)
        several = [own for own in together.values() if len(own) > 1]
        return [[alone[at] for at in pack] for pack in found] + several

    def _rows_of(self, units: Tensor) -> list[int]:
        return np.isin(self.groups, units.tolist()).nonzero()[0].tolist()

    def _steps(self, rows: list[int]) -> Tensor:
        offsets = np.cumsum([0, *(len(row.tokens) for row in self.rows)])
        steps = np.concatenate([np.arange(offsets[row], offsets[row + 1]) for row in rows])
        return torch.from_numpy(steps).to(self.device)


def assess_all(
    network: LanguageNetwork, rows: Sequence[Decisions], budget: int, **options: bool
) -> list[Tensor]:
    """`LanguageNetwork.assess` in as many passes as the budget takes."""
    order, parts = [], []
    for pack in packs([row.context for row in rows], budget, network.shares):
        order += [at for at in pack for _ in rows[at].tokens]
        parts.append(network.assess([rows[at] for at in pack], **options))
    back = torch.tensor(order, device=network.device).argsort(stable=True)
    return [torch.cat(own).index_select(0, back) for own in zip(*parts, strict=True)]


class TokenBackend:
    """Adds the KL divergence from the untrained model to any loss, by `language.kl_coef`."""

    threads: int | None = None

    def __init__(self, policy: LanguagePolicy, config: Config, device: torch.device) -> None:
        self._policy, self._device, self._bf16 = policy, device, config.learner.bf16
        self.algorithm_class = config.algorithm_class()
        self.method = Method.SHARED_PREFIXES if policy.network.shares else Method.PLAIN
        self._budget = policy.config.token_budget
        self.micro_batch_size: int | None = self._budget
        # Before the first update the weights are those that sampled, so the gap is the engine's.
        is_fresh = config.algorithm.reads == "latest batch" and not config.rollout.overlap
        self.first_update_terms: tuple[str, ...] = ("log_prob_gap",) * is_fresh
        self._keeps_episodes = config.algorithm.needs_whole_episodes
        self._centres_returns = config.algorithm.centres_critic_returns
        if policy.config.gradient_checkpointing:
            policy.model.activation_checkpointing_enable()
            policy.model.train()

    def prepare(self, batch: Batch, piece_size: int) -> Steps:
        policy, found = self._policy, decisions_of(batch := batch.to("cpu"))
        sampled, rows = sampled_steps(batch).to(self._device), [own for _, own in found]
        cut = sampled.rows.get(("info", "cut_answers"), None)
        if policy.config.mask_cut_answers and cut is not None:
            sampled.steps["loss_mask"] = sampled.per_step(cut == 0)
        if self._centres_returns and rows:
            _centre_returns(sampled)
        values = torch.zeros_like(sampled.steps["reward"])
        columns = columns_of(sampled, sampled.steps["action"])
        # An algorithm may replace `log_prob`.
        columns["sampled_log_prob"] = columns["log_prob"]
        columns["episode"] = sampled.per_step(sampled.rows["episode_id"])
        with self._autocast():
            if rows and policy.value_head:
                values = self._values(assess_all(policy.network, rows, self._budget)[2])
            if rows and policy.config.kl_coef:
                with policy.reference() as untrained:
                    columns["reference_log_prob"] = assess_all(untrained, rows, self._budget)[0]
        at = [row for row, _ in found]
        episodes = batch.rows["episode_id"][at].tolist() if self._keeps_episodes else None
        groups = Groups.of(batch).group_of_row[at].tolist()
        answers = Answers(rows, groups, policy.network.shares, self._device, episodes)
        return Steps(sampled, values, values.new_zeros(len(sampled)), Samples(answers, columns))

    def predict(self, samples: Samples[Answers], *, entropy_gradient: bool = False) -> Prediction:
        network, rows = self._policy.network, samples.inputs.rows
        with self._autocast():
            log_probs, entropy, hidden = assess_all(
                network, rows, self._budget, entropy_gradient=entropy_gradient
            )
            return Prediction(log_probs, entropy, self._values(hidden))

    def terms(self, loss: Loss, samples: Samples[Answers]) -> Columns:
        # The entropy's gradient takes as much memory again as the logits.
        needed = getattr(loss, "needs_entropy_gradient", True)
        prediction, columns = self.predict(samples, entropy_gradient=needed), samples.columns
        terms = dict(checked_terms(loss, prediction, columns))
        if kl_coef := self._policy.config.kl_coef:
            kl = approximate_kl(columns["reference_log_prob"] - prediction.log_probs)
            terms |= {"loss": terms["loss"] + kl_coef * kl, "reference_kl": kl}
        if self.first_update_terms:
            terms["log_prob_gap"] = (prediction.log_probs - columns["sampled_log_prob"]).abs()
        return terms

    def backward(self, loss: Loss, samples: Samples[Answers], total: float) -> Sums:
        return backpropagate(self.terms(loss, samples), samples.columns["weight"] / total)

    def descend(
        self, loss: Loss, samples: Samples, optimizer: FlatAdam, rules: Descent, seed: int
    ) -> list[dict[str, float]] | None:
        return None

    def views(self, samples: Samples, order: Tensor, count: int) -> list[Samples] | None:
        return None

    def observe(self, batch: Batch) -> None:
        """Tokens are not normalised."""

    lacks_statistics = False

    def _values(self, hidden: Tensor) -> Tensor:
        head = self._policy.value_head
        return (
            head(hidden.float())[:, 0].float()
            if head
            else torch.zeros(len(hidden), device=self._device)
        )

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._bf16)
