"""The key-value cache of the in-process engine.

While a batch is generated, its rows fork when the answers of a group begin to differ, and drop out
when they end. The keys and values of ended rows are kept for the next batch, whose prompts often
continue them by a turn.
"""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from rllib_lite.language.chat.template import Tokens, common_length
from rllib_lite.language.model.network import LanguageNetwork

_LEAST_TOKENS_SAVED = 16
"""How many tokens a separate forward pass for the batch's common prefix must save."""
_MOST_KEPT_BYTES = 2**31
"""The memory for the keys and values of finished rows. Further rows are computed again."""


class _Match(NamedTuple):
    """The longest prefix of a context whose keys and values have been kept."""

    prefix: Tokens
    source: Tokens
    """The finished context that begins with `prefix`."""


class Contexts:
    """A batch of growing contexts, of which the model is fed only what it has not yet seen.

    Rows may grow by different numbers of tokens. Each call's new tokens are then padded on the
    left, which leaves holes in the cache, and the attention mask hides those.
    """

    _cache: Any
    """The model's key-value cache, or None if it has not given one."""
    _fed: list[Tokens]
    """For each row, the tokens that are in the cache."""
    _mask: Tensor
    """[rows, cache length]: 1 for a token, and 0 for padding."""

    def __init__(self, network: LanguageNetwork) -> None:
        self._network = network
        self._finished: dict[Tokens, list[Tensor]] = {}
        """By finished context, each layer's keys and values in turn, as [heads, tokens, size]."""
        self._kept_bytes = 0
        self._clear(0)

    def advance(self, contexts: Sequence[Tokens], parents: Sequence[int] | None) -> Tensor:
        """The logits of the token that follows each of `contexts`.

        `parents` has, for each context, the row of the last call that it continues. None begins
        a new batch.
        """
        if parents is None:
            self._begin(contexts)
        elif parents != list(range(len(self._fed))):
            self._select_rows(parents)
        new_token_counts = {
            len(context) - len(fed) for context, fed in zip(contexts, self._fed, strict=True)
        }
        leaves_holes = len(new_token_counts) > 1
        # Only a model that can share prefixes is known to take holes in the middle.
        if self._cache is None or (leaves_holes and not self._network.shares):
            self._clear(len(contexts))
        return self._feed(contexts)

    def remember(self, rows: Iterable[int]) -> None:
        """Keep the keys and values of these rows until the next batch has begun."""
        if not self._network.shares:
            return
        for row in rows:
            if self._kept_bytes >= _MOST_KEPT_BYTES:
                return
            token_columns = self._mask[row].nonzero()[:, 0].to(self._network.device)
            tensors = []
            for layer in self._cache.layers:
                tensors.append(layer.keys[row].index_select(1, token_columns))
                tensors.append(layer.values[row].index_select(1, token_columns))
            self._finished[self._fed[row]] = tensors
            self._kept_bytes += sum(tensor.nbytes for tensor in tensors)

    def _select_rows(self, rows: Sequence[int]) -> None:
        """Make the batch these of its rows. A row that is named twice forks."""
        self._fed = [self._fed[row] for row in rows]
        self._mask = self._mask[list(rows)]
        if self._cache is not None:
            self._cache.reorder_cache(torch.tensor(rows, device=self._network.device))

    def _begin(self, contexts: Sequence[Tokens]) -> None:
        """Start a batch, with as much of each context in the cache as can be reused."""
        self._clear(len(contexts))
        if not self._network.shares:
            return
        self._compute_common_prefix(contexts)
        # At least one token of each context is left to feed, for its logits.
        self._restore([context[:-1] for context in contexts])
        self._finished = {}
        self._kept_bytes = 0

    def _compute_common_prefix(self, contexts: Sequence[Tokens]) -> None:
        """Feed and remember the prefix that all contexts have, if that saves enough tokens."""
        # What the first and the last in sorted order have in common, all have.
        first = min(contexts)
        shortest = min(len(context) for context in contexts)
        prefix = first[: common_length(first, max(contexts))]
        prefix = prefix[: shortest - 1]

        remembered = _longest_match(sorted(self._finished), prefix).prefix
        tokens_saved = (len(prefix) - len(remembered)) * (len(contexts) - 1)
        if tokens_saved >= _LEAST_TOKENS_SAVED:
            self._restore([prefix])
            self._feed([prefix])
            self._kept_bytes = 0  # The prefix is kept even if the finished rows are at the limit.
            self.remember([0])

    def _restore(self, contexts: Sequence[Tokens]) -> None:
        """Fill the cache with the longest remembered prefix of each context."""
        self._clear(len(contexts))
        finished = sorted(self._finished)
        matches = [_longest_match(finished, context) for context in contexts]
        if not any(match.prefix for match in matches):
            return
        self._fed = [match.prefix for match in matches]
        _, self._mask = _left_padded(self._fed)
        self._cache = transformers.DynamicCache()
        layers = len(self._finished[finished[0]]) // 2
        for layer in range(layers):
            # These are passed without names, so that they are freed as soon as they are copied.
            self._cache.update(
                self._stacked(matches, 2 * layer), self._stacked(matches, 2 * layer + 1), layer
            )

    def _stacked(self, matches: Sequence[_Match], index: int) -> Tensor:
        """The kept tensor number `index` of each match, as a batch that is padded on the left."""
        example = self._finished[matches[0].source][index]
        heads, _, size = example.shape
        width = max(len(match.prefix) for match in matches)
        batch = example.new_zeros(len(matches), heads, width, size)
        for row, match in enumerate(matches):
            length = len(match.prefix)
            batch[row, :, width - length :] = self._finished[match.source][index][:, :length]
        return batch

    def _feed(self, contexts: Sequence[Tokens]) -> Tensor:
        """Run the model on the tokens that are not in the cache. Returns each row's last logits."""
        new_tokens = [context[len(fed) :] for context, fed in zip(contexts, self._fed, strict=True)]
        input_ids, new_mask = _left_padded(new_tokens)
        self._fed = list(contexts)
        self._mask = torch.cat([self._mask, new_mask], 1)
        width = input_ids.shape[1]
        last_cells = range(width - 1, input_ids.numel(), width)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        logits, _, self._cache = self._network.run(
            last_cells,
            input_ids=input_ids,
            attention_mask=self._mask,
            position_ids=positions[:, -width:],
            cache=self._cache,
            use_cache=True,
        )
        return logits

    def _clear(self, rows: int) -> None:
        self._cache = None
        self._fed = [()] * rows
        self._mask = torch.zeros(rows, 0, dtype=torch.long)


def _longest_match(finished: list[Tokens], context: Tokens) -> _Match:
    """The longest prefix that `context` shares with any of `finished`, which is sorted."""
    # In sorted order, the longest common prefix is with one of the two neighbours.
    index = bisect.bisect(finished, context)
    neighbours = finished[max(index - 1, 0) : index + 1]
    source = max(neighbours, key=lambda other: common_length(other, context), default=())
    return _Match(context[: common_length(source, context)], source)


def _left_padded(rows: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    """The token ids of `rows`, padded on the left to one length, and their attention mask."""
    width = max(len(row) for row in rows)
    padded = torch.tensor([(-1,) * (width - len(row)) + row for row in rows])
    return padded.clamp(min=0), (padded >= 0).long()
