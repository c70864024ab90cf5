"""The model's forward pass, with logits only where they are wanted."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from rllib_lite.base.cpu import is_intel
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.chat.template import Tokens
from rllib_lite.language.model.few_rows import tune_for_few_rows
from rllib_lite.language.model.loading import context_limit
from rllib_lite.language.model.packing import as_tree, side_by_side


@dataclass(frozen=True)
class Decisions:
    """A row's tokens before its last sampled one, and what was sampled along the way."""

    context: Tokens
    positions: Sequence[int]
    """The position of each sampled token. The one before it predicts it."""
    tokens: Sequence[int]
    allowed: Sequence[Tokens | None]
    """What each was chosen among, if not the whole vocabulary."""


class LanguageNetwork:
    def __init__(self, model: Any, config: LanguageConfig) -> None:
        self.model, self._config = model, config
        if is_intel():
            tune_for_few_rows(model)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._head, self._facts = base.get_output_embeddings(), base.config.get_text_config()
        self._takes = inspect.signature(base.forward).parameters
        self.width: int = self._head.weight.shape[1]
        self.max_context = context_limit(base.config, config.max_context)

    @property
    def device(self) -> torch.device:
        return self._head.weight.device

    def run(self, cells: Sequence[int], **inputs: Any) -> tuple[Tensor, Tensor, Any]:
        """Logits and last hidden states at `cells` of the flattened inputs, and the cache."""
        if "position_ids" not in self._takes:
            inputs.pop("position_ids", None)
        inputs = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        if (mask := inputs.get("attention_mask")) is not None and mask.is_floating_point():
            inputs["attention_mask"] = mask.to(self._head.weight.dtype)
        with self._only(cells) as hidden:
            outputs = self.model(**{"use_cache": False, **inputs})
        logits = outputs.logits[0].float() / self._config.temperature
        cache = getattr(outputs, "cache", None)
        # A model without attention masks its inputs in another way, so it is run without a cache.
        return logits, hidden[0], cache if any(_key_value_layers(cache)) else None

    @contextlib.contextmanager
    def _only(self, cells: Sequence[int]) -> Iterator[list[Tensor]]:
        """A hook, so that whatever a model does to its logits afterwards still happens."""
        hidden: list[Tensor] = []

        def pick(module: Any, args: tuple[Tensor, ...]) -> Tensor:
            hidden.append(args[0].flatten(0, 1)[list(cells)])
            return hidden[0][None]

        with self._head.register_forward_pre_hook(pick):
            yield hidden

    def assess(self, rows: Sequence[Decisions], *, entropy_gradient: bool = False) -> list[Tensor]:
        """The log-probability, entropy and hidden state of each sampled token, in one pass."""
        layout = (as_tree if self.shares else side_by_side)([row.context for row in rows])
        distinct: dict[tuple[int, Tokens | None], int] = {}
        which = [
            distinct.setdefault((cells[position - 1], allowed), len(distinct))
            for row, cells in zip(rows, layout.cells, strict=True)
            for position, allowed in zip(row.positions, row.allowed, strict=True)
        ]
        logits, hidden, _ = self.run([cell for cell, _ in distinct], **layout.inputs)
        log_probs = restricted(logits, [allowed for _, allowed in distinct])
        entropy = _entropy_of(log_probs if entropy_gradient else log_probs.detach())
        # Indexing would add up the gradients of repeated entries in an order that varies.
        index = torch.tensor(which, device=self.device)
        tokens = index.new_tensor([token for row in rows for token in row.tokens])
        taken = log_probs.flatten().index_select(0, index * log_probs.shape[1] + tokens)
        return [taken, entropy.index_select(0, index), hidden.index_select(0, index)]

    @cached_property
    @torch.no_grad()
    def shares(self) -> bool:
        """Whether a trial shows that the model takes a tree, and has a plain key-value cache."""
        # A window counts places in the cache or the tree, which are not positions in the text.
        windowed = any(getattr(self._facts, key, None) for key in ("sliding_window", "window_size"))
        if windowed or not self._config.share_prefixes:
            return False
        rows = [(1, 2, 3, 4, 5), (1, 2, 6, 7)]
        try:
            with torch.autocast(self.device.type, enabled=False):
                (tree, _, _), (plain, _, cache) = (
                    self.run([cells[-1] for cells in layout.cells], **layout.inputs, use_cache=keep)
                    for layout, keep in ((as_tree(rows), False), (side_by_side(rows), True))
                )
        except Exception:
            return False
        rounding = 1e-4 if self._head.weight.dtype == torch.float32 else 4e-2
        is_same = bool((tree - plain).abs().max() <= rounding * plain.abs().max())
        return is_same and all(_key_value_layers(cache))


def _key_value_layers(cache: Any) -> list[bool]:
    """Whether each layer of a cache is keys and values, and nothing more."""
    kinds = transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer
    return [type(layer) in kinds for layer in getattr(cache, "layers", None) or [None]]


def restricted(logits: Tensor, allowed: Sequence[Tokens | None]) -> Tensor:
    """Log-probabilities, [n, vocabulary], with each row's mass on its allowed tokens."""
    if any(allowed):
        barred = torch.zeros_like(logits, dtype=torch.bool)
        for row, tokens in enumerate(allowed):
            if tokens:
                barred[row] = True
                barred[row, list(tokens)] = False
        logits = logits.masked_fill(barred, -1e30)  # Finite, so that the entropy is too.
    return logits.log_softmax(1)


def _entropy_of(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(1)
