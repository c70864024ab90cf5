"""The `Backend` through which any algorithm trains a language model.

A stored batch has a step for every token, prompts included. Here it is reduced to the tokens that
the model sampled, which an algorithm then treats like any other actions.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rllib_lite.algorithms.backend import Descent, Sums, backpropagate, checked_terms
from rllib_lite.algorithms.losses import approximate_kl
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.samples import Columns, Loss, Prediction, Samples, Steps, columns_of
from rllib_lite.base.peers import Peers
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key, nest, offsets_of
from rllib_lite.data.groups import Groups
from rllib_lite.fast_paths import Method
from rllib_lite.language.model.network import Assessment, Decisions, LanguageNetwork
from rllib_lite.language.model.packing import packs
from rllib_lite.language.policy import LanguagePolicy


def sampled_steps(batch: Batch) -> Batch:
    """A row for each episode and a step for each sampled token, so estimators skip the context.

    A reward goes to the last token that was sampled at or before it. Nothing is bootstrapped from:
    a limit on turns or tokens is part of the task.
    """
    steps = batch.steps
    is_sampled = steps["loss_mask"]
    is_last_row = batch.rows["end"] != End.CUT
    episode_of_row = is_last_row.cumsum(0) - is_last_row.long()
    episode_of_step = batch.per_step(episode_of_row)
    lengths = torch.bincount(episode_of_step[is_sampled], minlength=int(is_last_row.sum()))
    offsets = offsets_of(lengths)

    # A reward that comes before its episode's first sampled token goes to that token, and one of
    # an episode without any is dropped.
    receiver = torch.maximum(is_sampled.cumsum(0) - 1, offsets[episode_of_step])
    has_receiver = lengths[episode_of_step] > 0
    rewards = torch.zeros(int(offsets[-1]))
    rewards.index_add_(0, receiver[has_receiver], steps["reward"][has_receiver])

    names = ("action", "log_prob", "entropy", "loss_mask")
    fields: dict[Key, Tensor] = {(name,): steps[name][is_sampled] for name in names}
    fields[("reward",)] = rewards
    rows = batch.rows[is_last_row]
    rows.set("end", torch.full_like(rows["end"], End.TERMINATED))
    return Batch(rows, nest(fields, len(rewards)), offsets)


def _centre_returns(sampled: Batch) -> None:
    """Take the mean return from each episode's last reward.

    A critic has to learn any offset of the rewards. Until it has, its errors count as advantages,
    and they differ between early and late tokens, which pushes on the length of answers.
    """
    rewards = sampled.steps["reward"]
    has_steps = sampled.offsets.diff() > 0
    mean_return = float(rewards.double().sum() / has_steps.sum())
    last_steps = sampled.offsets[1:][has_steps] - 1
    rewards[last_steps] -= mean_return


def decisions_of(batch: Batch) -> dict[int, Decisions]:
    """What was sampled in each row of `batch`, by the row's index. Other rows are left out."""
    bounds = batch.offsets[1:-1].tolist()
    tokens_by_row = np.split(batch.steps["action"].numpy(), bounds)
    masks_by_row = np.split(batch.steps["loss_mask"].numpy(), bounds)
    decisions = {}
    for row, (tokens, is_sampled) in enumerate(zip(tokens_by_row, masks_by_row, strict=True)):
        positions = is_sampled.nonzero()[0].tolist()
        if not positions:
            continue
        restrictions = json.loads(batch.text["allowed_tokens"][row])
        allowed = [tuple(restrictions.get(str(position), ())) or None for position in positions]
        context = tuple(tokens[: positions[-1]].tolist())
        decisions[row] = Decisions(context, positions, tokens[is_sampled].tolist(), allowed)
    return decisions


@dataclass(frozen=True)
class Answers:
    """The `Inputs` of a language model: the rows whose sampled tokens are the steps.

    The unit that minibatches are made of is a whole group, since its answers share a prefix.
    """

    rows: Sequence[Decisions]
    groups: Sequence[int]
    """The group of each row."""
    share_prefixes: bool
    device: torch.device
    episodes: Sequence[int] | None = None
    """The episode of each row, if a piece must hold whole ones."""

    def units(self, weights: Tensor) -> Tensor:
        """The groups that have a step with a positive weight."""
        group_of_step = np.repeat(self.groups, [len(row.tokens) for row in self.rows])
        groups = np.unique(group_of_step[weights.cpu().numpy() > 0])
        return torch.tensor(groups, dtype=torch.long, device=self.device)

    def steps_of(self, units: Tensor) -> Tensor:
        """The indices of the steps of these groups."""
        return self._steps_of_rows(self._rows_of(units))

    def pieces(
        self, units: Tensor, size: int | None = None, rank: int = 0, learners: int = 1
    ) -> Iterator[tuple[Answers, Tensor]]:
        """Split these groups into pieces of about `size` tokens, and yield each with its steps.

        Learner number `rank` of `learners` gets only its share of the pieces.
        """
        rows = self._rows_of(units)
        all_pieces = self._packed(rows, size) if size else [rows]
        for piece in all_pieces[rank::learners]:
            answers = replace(
                self,
                rows=[self.rows[row] for row in piece],
                groups=[self.groups[row] for row in piece],
                episodes=None,
            )
            yield answers, self._steps_of_rows(piece)

    def _packed(self, rows: list[int], size: int) -> list[list[int]]:
        """`rows` in packs of `size` tokens. Rows that must stay together are a pack of any size."""
        bundles: dict[int, list[int]] = {}
        for row in rows:
            key = self.episodes[row] if self.episodes else row
            bundles.setdefault(key, []).append(row)
        single_rows = [bundle[0] for bundle in bundles.values() if len(bundle) == 1]
        whole_episodes = [bundle for bundle in bundles.values() if len(bundle) > 1]

        contexts = [self.rows[row].context for row in single_rows]
        pieces = []
        for pack in packs(contexts, size, self.share_prefixes):
            pieces.append([single_rows[index] for index in pack])
        return pieces + whole_episodes

    def _rows_of(self, units: Tensor) -> list[int]:
        return np.isin(self.groups, units.tolist()).nonzero()[0].tolist()

    def _steps_of_rows(self, rows: list[int]) -> Tensor:
        lengths = [len(row.tokens) for row in self.rows]
        offsets = np.cumsum([0, *lengths])
        steps = np.concatenate([np.arange(offsets[row], offsets[row + 1]) for row in rows])
        return torch.from_numpy(steps).to(self.device)


_FILLER = Decisions(context=(0,), positions=[1], tokens=[0], allowed=[None])
"""A row for a pass that a sharded learner makes only because the others need its weights."""


def assess_all(
    network: LanguageNetwork,
    rows: Sequence[Decisions],
    budget: int,
    peers: Peers,
    *,
    entropy_gradient: bool = False,
) -> Assessment:
    """Do `LanguageNetwork.assess` in as many passes of `budget` tokens as `rows` need.

    Sharded learners each have their own `rows`, and all make as many passes as the busiest.
    """
    passes = []
    row_of_token = []
    for pack in packs([row.context for row in rows], budget, network.shares):
        passes.append([rows[index] for index in pack])
        for index in pack:
            row_of_token += [index] * len(rows[index].tokens)
    passes += [[_FILLER]] * (max(peers.max_over_ranks(len(passes)), 1) - len(passes))
    parts = [network.assess(pass_rows, entropy_gradient=entropy_gradient) for pass_rows in passes]

    # Packing has reordered the rows. The fillers are left out, but the backward pass visits them.
    order = torch.tensor(row_of_token, dtype=torch.long, device=network.device).argsort(stable=True)
    return Assessment(
        log_probs=torch.cat([part.log_probs for part in parts]).index_select(0, order),
        entropy=torch.cat([part.entropy for part in parts]).index_select(0, order),
        hidden=torch.cat([part.hidden for part in parts]).index_select(0, order),
    )


class TokenBackend:
    """The `Backend` of a language model, whose steps are sampled tokens.

    It adds the KL divergence from the untrained model to any loss, weighted by `language.kl_coef`.
    """

    threads: int | None = None
    lacks_statistics = False

    def __init__(
        self, policy: LanguagePolicy, config: Config, device: torch.device, peers: Peers
    ) -> None:
        self._policy = policy
        self._peers = peers
        self._device = device
        self._bf16 = config.computes_in_bfloat16(device.type)
        self.algorithm_class = config.algorithm_class()
        self.method = Method.SHARED_PREFIXES if policy.network.shares else Method.PLAIN
        self._budget = policy.config.token_budget
        self.micro_batch_size: int | None = self._budget
        # Before the first update the weights are those that sampled, so the gap is the engine's.
        is_fresh = config.algorithm.reads == "latest batch" and not config.rollout.overlap
        self.first_update_terms: tuple[str, ...] = ("log_prob_gap",) if is_fresh else ()
        self._keeps_episodes = config.algorithm.needs_whole_episodes
        self._centres_returns = config.algorithm.centres_critic_returns
        if policy.config.gradient_checkpointing:
            policy.model.activation_checkpointing_enable()
            policy.model.train()

    def prepare(self, batch: Batch, piece_size: int) -> Steps:
        """Reduce `batch` to its sampled tokens, with their values and reference log-probabilities.

        `piece_size` is ignored, since `language.token_budget` decides the size of a pass.
        """
        policy = self._policy
        batch = batch.to("cpu")
        decisions = decisions_of(batch)
        rows = list(decisions.values())
        sampled = sampled_steps(batch).to(self._device)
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
                values = self._scored_together(
                    policy.network, rows, lambda assessed: self._values(assessed.hidden)
                )
            if rows and policy.config.kl_coef:
                with policy.reference() as untrained:
                    columns["reference_log_prob"] = self._scored_together(
                        untrained, rows, lambda assessed: assessed.log_probs
                    )

        row_indices = list(decisions)
        episodes = None
        if self._keeps_episodes:
            episodes = batch.rows["episode_id"][row_indices].tolist()
        groups = Groups.of(batch).group_of_row[row_indices].tolist()
        answers = Answers(rows, groups, policy.network.shares, self._device, episodes)
        bootstrap_values = values.new_zeros(len(sampled))
        return Steps(sampled, values, bootstrap_values, Samples(answers, columns))

    def predict(self, samples: Samples[Answers], *, entropy_gradient: bool = False) -> Prediction:
        """The current policy's log-probability, entropy and value for each sampled token."""
        with self._autocast():
            log_probs, entropy, hidden = assess_all(
                self._policy.network,
                samples.inputs.rows,
                self._budget,
                self._peers,
                entropy_gradient=entropy_gradient,
            )
            return Prediction(log_probs, entropy, self._values(hidden))

    def terms(self, loss: Loss, samples: Samples[Answers]) -> Columns:
        """Each token's terms of `loss`, with the KL penalty and the gap to the engine."""
        # The entropy's gradient takes as much memory again as the logits.
        entropy_gradient = getattr(loss, "needs_entropy_gradient", True)
        prediction = self.predict(samples, entropy_gradient=entropy_gradient)
        columns = samples.columns
        terms = dict(checked_terms(loss, prediction, columns))
        kl_coef = self._policy.config.kl_coef
        if kl_coef:
            kl = approximate_kl(columns["reference_log_prob"] - prediction.log_probs)
            terms["loss"] = terms["loss"] + kl_coef * kl
            terms["reference_kl"] = kl
        if self.first_update_terms:
            terms["log_prob_gap"] = (prediction.log_probs - columns["sampled_log_prob"]).abs()
        return terms

    def backward(self, loss: Loss, samples: Samples[Answers], total: float) -> Sums:
        """Add to the parameters' gradients. Each token counts with its weight over `total`."""
        return backpropagate(self.terms(loss, samples), samples.columns["weight"] / total)

    def descend(
        self, loss: Loss, samples: Samples, optimizer: FlatAdam, rules: Descent, seed: int
    ) -> list[dict[str, float]] | None:
        """Return None, since this back end has no way to do a whole descent at once."""
        return None

    def observe(self, batch: Batch) -> None:
        """Do nothing, since tokens are not standardised."""

    def _scored_together(
        self,
        network: LanguageNetwork,
        rows: Sequence[Decisions],
        score_of: Callable[[Assessment], Tensor],
    ) -> Tensor:
        """A score for each sampled token of `rows`. Each learner assesses only its share."""
        peers = self._peers
        all_packs = list(packs([row.context for row in rows], self._budget, network.shares))
        local_packs = all_packs[peers.rank :: peers.size]
        local_indices = sorted(index for pack in local_packs for index in pack)
        local_rows = [rows[index] for index in local_indices]
        assessed = assess_all(network, local_rows, self._budget, peers)

        is_local_row = np.isin(np.arange(len(rows)), local_indices)
        is_local_token = np.repeat(is_local_row, [len(row.tokens) for row in rows])
        scores = torch.zeros(len(is_local_token), device=self._device)
        scores[torch.from_numpy(is_local_token).to(self._device)] = score_of(assessed)
        peers.all_reduce(scores)
        return scores

    def _values(self, hidden: Tensor) -> Tensor:
        """The critic's value for each hidden state, or zeros if the policy has no critic."""
        head = self._policy.value_head
        if head is None:
            return torch.zeros(len(hidden), device=self._device)
        return head(hidden.float())[:, 0].float()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._bf16)
