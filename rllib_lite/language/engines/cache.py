"""The key-value cache of a batch of contexts, which fork, finish, and come back a turn later."""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from rllib_lite.language.chat.template import Tokens, common_length
from rllib_lite.language.model.network import LanguageNetwork

_WORTH_A_PASS = 16
"""Tokens that sharing a prefix must save."""
_MOST_KEPT_BYTES = 2**31
"""Of finished rows. Any more are computed again in their next turn."""


class Contexts:
    """Rows are padded on the left of whatever is fed, and a mask hides those holes."""

    _cache: Any
    _fed: list[Tokens]
    _mask: Tensor

    def __init__(self, network: LanguageNetwork) -> None:
        self._network = network
        self._finished: dict[Tokens, list[Tensor]] = {}
        """Keys and values of each layer in turn, [heads, tokens, size]."""
        self._kept_bytes = 0
        self._clear(0)

    def advance(self, contexts: Sequence[Tokens], parents: Sequence[int] | None) -> Tensor:
        """The next token's logits. `parents` are the rows of the last call that these continue."""
        if parents is None:
            self._begin(contexts)
        elif parents != list(range(len(self._fed))):
            self._fed, self._mask = [self._fed[row] for row in parents], self._mask[list(parents)]
            if self._cache is not None:
                self._cache.reorder_cache(torch.tensor(parents, device=self._network.device))
        # Only a model that shares is known to take holes in the middle.
        uneven = (
            len({len(new) - len(old) for new, old in zip(contexts, self._fed, strict=True)}) > 1
        )
        if self._cache is None or (uneven and not self._network.shares):
            self._clear(len(contexts))
        return self._feed(contexts)

    def remember(self, rows: Iterable[int]) -> None:
        """Keep these rows until the next batch has begun."""
        for row in rows if self._network.shares else ():
            if self._kept_bytes >= _MOST_KEPT_BYTES:
                return
            real = self._mask[row].nonzero()[:, 0].to(self._network.device)
            self._finished[self._fed[row]] = parts = [
                part[row].index_select(1, real)
                for layer in self._cache.layers
                for part in (layer.keys, layer.values)
            ]
            self._kept_bytes += sum(part.nbytes for part in parts)

    def _begin(self, contexts: Sequence[Tokens]) -> None:
        self._clear(len(contexts))
        if not self._network.shares:
            return
        # At least one token of each is left to feed, for its logits.
        stem = min(contexts)[: common_length(min(contexts), max(contexts))][
            : min(map(len, contexts)) - 1
        ]
        if (len(stem) - len(self._longest(sorted(self._finished), stem)[0])) * (
            len(contexts) - 1
        ) >= _WORTH_A_PASS:
            self._recall([stem])
            self._feed([stem])
            self._kept_bytes = 0
            self.remember([0])
        self._recall([context[:-1] for context in contexts])
        self._finished, self._kept_bytes = {}, 0

    def _longest(self, known: list[Tokens], wanted: Tokens) -> tuple[Tokens, Tokens]:
        """As much of `wanted` as is remembered, and the context that has it."""
        at = bisect.bisect(known, wanted)
        near = known[max(at - 1, 0) : at + 1]
        best = max(near, key=lambda other: common_length(other, wanted), default=())
        return wanted[: common_length(best, wanted)], best

    def _recall(self, contexts: Sequence[Tokens]) -> None:
        self._clear(len(contexts))
        known = sorted(self._finished)
        found = [self._longest(known, context) for context in contexts]
        if not (width := max(len(prefix) for prefix, _ in found)):
            return
        self._fed = [prefix for prefix, _ in found]
        self._mask = _left_padded(self._fed)[1]
        self._cache, likes = transformers.DynamicCache(), self._finished[known[0]]

        def gathered(at: int) -> Tensor:
            heads, _, size = likes[at].shape
            part = likes[at].new_zeros(len(found), heads, width, size)
            for row, (prefix, source) in enumerate(found):
                part[row, :, width - len(prefix) :] = self._finished[source][at][:, : len(prefix)]
            return part

        for layer in range(len(likes) // 2):
            self._cache.update(gathered(2 * layer), gathered(2 * layer + 1), layer)

    def _feed(self, contexts: Sequence[Tokens]) -> Tensor:
        ids, real = _left_padded(
            [new[len(old) :] for new, old in zip(contexts, self._fed, strict=True)]
        )
        self._fed, self._mask = list(contexts), torch.cat([self._mask, real], 1)
        width = ids.shape[1]
        logits, _, self._cache = self._network.run(
            range(width - 1, ids.numel(), width),
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -width:],
            cache=self._cache,
            use_cache=True,
        )
        return logits

    def _clear(self, rows: int) -> None:
        self._cache, self._fed = None, [()] * rows
        self._mask = torch.zeros(rows, 0, dtype=torch.long)


def _left_padded(rows: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    width = max(map(len, rows))
    ids = torch.tensor([(-1,) * (width - len(row)) + row for row in rows])
    return ids.clamp(min=0), (ids >= 0).long()
