"""The model's forward pass, with logits only at the positions where they are wanted.

Logits have the size of the vocabulary, so those of a prompt would take most of the memory. The
in-process engine samples through `LanguageNetwork.run`, and the learner uses `assess`.
"""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.chat.template import Tokens
from rllib_lite.language.model.few_rows import rows_that_gain, tune_for_few_rows
from rllib_lite.language.model.loading import context_limit
from rllib_lite.language.model.packing import PackedTokens, as_tree, side_by_side


@dataclass(frozen=True)
class Decisions:
    """A row's tokens before its last sampled one, and what was sampled along the way."""

    context: Tokens
    positions: Sequence[int]
    """The position of each sampled token. The one before it predicts it."""
    tokens: Sequence[int]
    allowed: Sequence[Tokens | None]
    """For each sampled token, those that it was chosen among. None for the whole vocabulary."""


class Assessment(NamedTuple):
    """What the model makes of sampled tokens. Each tensor has an entry for each token."""

    log_probs: Tensor
    entropy: Tensor
    hidden: Tensor
    """The last hidden state from which the token was predicted."""


class LanguageNetwork:
    """A Hugging Face causal model, with or without an adapter, at the config's temperature."""

    def __init__(self, model: Any, config: LanguageConfig) -> None:
        self.model = model
        self._config = config
        tune_for_few_rows(model, rows_that_gain())
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._head = base.get_output_embeddings()
        self._text_config = base.config.get_text_config()
        self._takes_position_ids = "position_ids" in inspect.signature(base.forward).parameters
        self.width: int = self._head.weight.shape[1]
        self.max_context = context_limit(base.config, config.max_context)

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return self._head.weight.device

    def run(self, cells: Sequence[int], **inputs: Any) -> tuple[Tensor, Tensor, Any]:
        """Run the model on `inputs`, the keyword arguments of its forward pass.

        Returns the logits and the last hidden states at `cells`, which are indices into the
        flattened input ids, and the key-value cache if there is one.
        """
        if not self._takes_position_ids:
            inputs.pop("position_ids", None)
        inputs = {
            name: value.to(self.device) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }
        mask = inputs.get("attention_mask")
        if mask is not None and mask.is_floating_point():
            inputs["attention_mask"] = mask.to(self._head.weight.dtype)
        with self._logits_only_at(cells) as hidden:
            outputs = self.model(**{"use_cache": False, **inputs})
        logits = outputs.logits[0].float() / self._config.temperature
        cache = getattr(outputs, "cache", None)
        # A model without attention masks its inputs in another way, so it is run without a cache.
        if not any(_key_value_layers(cache)):
            cache = None
        return logits, hidden[0], cache

    @contextlib.contextmanager
    def _logits_only_at(self, cells: Sequence[int]) -> Iterator[list[Tensor]]:
        """Feed only `cells` to the output layer. The list that is yielded gets their hidden states.

        This is a hook, so that whatever a model does to its logits afterwards still happens.
        """
        hidden: list[Tensor] = []

        def pick(module: Any, args: tuple[Tensor, ...]) -> Tensor:
            hidden.append(args[0].flatten(0, 1)[list(cells)])
            return hidden[0][None]

        with self._head.register_forward_pre_hook(pick):
            yield hidden

    def assess(self, rows: Sequence[Decisions], *, entropy_gradient: bool = False) -> Assessment:
        """Assess the sampled tokens of all `rows`, in order, in one forward pass.

        The entropy has a gradient only with `entropy_gradient`.
        """
        contexts = [row.context for row in rows]
        packed = as_tree(contexts) if self.shares else side_by_side(contexts)

        # Tokens that were sampled from the same distribution share one row of logits.
        distributions: dict[tuple[int, Tokens | None], int] = {}
        distribution_of_token = []
        for row, cells in zip(rows, packed.cells, strict=True):
            for position, allowed in zip(row.positions, row.allowed, strict=True):
                key = (cells[position - 1], allowed)
                distribution_of_token.append(distributions.setdefault(key, len(distributions)))

        logits, hidden, _ = self.run([cell for cell, _ in distributions], **packed.inputs)
        log_probs = restricted(logits, [allowed for _, allowed in distributions])
        entropy = _entropy_of(log_probs if entropy_gradient else log_probs.detach())

        # Unlike `index_select`, indexing adds up repeated entries' gradients in a varying order.
        index = torch.tensor(distribution_of_token, device=self.device)
        tokens = index.new_tensor([token for row in rows for token in row.tokens])
        vocabulary_size = log_probs.shape[1]
        return Assessment(
            log_probs=log_probs.flatten().index_select(0, index * vocabulary_size + tokens),
            entropy=entropy.index_select(0, index),
            hidden=hidden.index_select(0, index),
        )

    @cached_property
    @torch.no_grad()
    def shares(self) -> bool:
        """Whether rows with a common prefix can share its computation.

        A trial must show that the model gives the same logits for a prefix tree as for a plain
        batch, and that its cache holds nothing but keys and values.
        """
        # A window counts places in the cache or the tree, which are not positions in the text.
        window_keys = ("sliding_window", "window_size")
        has_window = any(getattr(self._text_config, key, None) for key in window_keys)
        if has_window or not self._config.share_prefixes:
            return False
        rows = [(1, 2, 3, 4, 5), (1, 2, 6, 7)]
        try:
            with torch.autocast(self.device.type, enabled=False):
                tree_logits, _ = self._last_logits(as_tree(rows), use_cache=False)
                plain_logits, cache = self._last_logits(side_by_side(rows), use_cache=True)
        except Exception:
            return False
        tolerance = 1e-4 if self._head.weight.dtype == torch.float32 else 4e-2
        difference = (tree_logits - plain_logits).abs().max()
        is_same = bool(difference <= tolerance * plain_logits.abs().max())
        return is_same and all(_key_value_layers(cache))

    def _last_logits(self, packed: PackedTokens, use_cache: bool) -> tuple[Tensor, Any]:
        """The logits after each row's last token, and the cache."""
        last_cells = [cells[-1] for cells in packed.cells]
        logits, _, cache = self.run(last_cells, **packed.inputs, use_cache=use_cache)
        return logits, cache


def _key_value_layers(cache: Any) -> list[bool]:
    """Whether each layer of a cache is keys and values, and nothing more. [False] without one."""
    kinds = (transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer)
    layers = getattr(cache, "layers", None)
    if not layers:
        return [False]
    return [type(layer) in kinds for layer in layers]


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
