"""The model's forward pass, with logits only at the positions where they are wanted.

Logits have the size of the vocabulary, so those of a prompt would take most of the memory. The
in-process engine samples through `LanguageNetwork.run`, and the learner uses `assess`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.chat.template import Tokens
from rllib_lite.language.model.few_rows import rows_that_gain, tune_for_few_rows
from rllib_lite.language.model.loading import context_limit
from rllib_lite.language.model.logits import SampledTokens, finished_logits, score_in_chunks
from rllib_lite.language.model.packing import PackedTokens, as_tree, laid_out, side_by_side

T = TypeVar("T")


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
    """A Hugging Face causal model, with or without an adapter, at the config's temperature.

    `sharded` is the model's `ShardedModel`, if it has one. All learners must then make each pass.
    """

    def __init__(self, model: Any, config: LanguageConfig, sharded: Any = None) -> None:
        self.model = model
        self._config = config
        self._sharded = sharded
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
        outputs, hidden = self._with_weights(partial(self._forward, cells, inputs))
        cache = getattr(outputs, "cache", None)
        # A model without attention masks its inputs in another way, so it is run without a cache.
        if not any(_key_value_layers(cache)):
            cache = None
        return self._at_temperature(outputs.logits[0]), hidden, cache

    def assess(self, rows: Sequence[Decisions], *, entropy_gradient: bool = False) -> Assessment:
        """Assess the sampled tokens of all `rows`, in order, in one forward pass.

        The entropy has a gradient only with `entropy_gradient`.
        """
        packed = laid_out([row.context for row in rows], self.shares)

        # Tokens that were sampled from the same distribution share one row of logits.
        distributions: dict[tuple[int, Tokens | None], int] = {}
        distribution_of_token = []
        for row, cells in zip(rows, packed.cells, strict=True):
            for position, allowed in zip(row.positions, row.allowed, strict=True):
                key = (cells[position - 1], allowed)
                distribution_of_token.append(distributions.setdefault(key, len(distributions)))
        cells = [cell for cell, _ in distributions]
        index = torch.tensor(distribution_of_token, device=self.device)
        tokens = index.new_tensor([token for row in rows for token in row.tokens])
        sampled = SampledTokens([allowed for _, allowed in distributions], index, tokens)
        has_known_logits = self.has_known_logits

        def compute() -> Assessment:
            if has_known_logits:
                # The model's own output layer gets no rows, since its logits are made in chunks.
                _, hidden = self._forward(cells, packed.inputs, lambda hidden: hidden[:0])
                scores = score_in_chunks(self._logits_of, hidden, sampled, entropy_gradient)
            else:
                outputs, hidden = self._forward(cells, packed.inputs)
                logits = outputs.logits[0]
                scores = score_in_chunks(self._at_temperature, logits, sampled, entropy_gradient)
            return Assessment(*scores, hidden.index_select(0, index))

        return self._with_weights(compute)

    @cached_property
    @torch.no_grad()
    def has_known_logits(self) -> bool:
        """Whether we can make this model's logits from its hidden states, outside its own pass.

        A trial must show that the model does nothing to them that `finished_logits` does not.
        """

        def trial() -> bool:
            # Large states, since a cap on the logits does not show in small ones.
            probe = 100 * torch.linspace(-1, 1, self.width, device=self.device)[None]
            inputs = side_by_side([(1, 2)]).inputs
            outputs, hidden = self._forward([1], inputs, probe.to)
            expected = self._at_temperature(outputs.logits[0])
            logits = self._logits_of(probe.to(hidden))
            return logits.shape == expected.shape and logits.allclose(expected, 1e-2, 1e-2)

        with torch.autocast(self.device.type, enabled=False):
            return self._with_weights(trial)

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
                tree_logits, _, _ = self._run_to_the_ends(as_tree(rows), use_cache=False)
                plain_logits, hidden, cache = self._run_to_the_ends(side_by_side(rows), True)
        except Exception:
            if self._sharded is not None:
                self._sharded.reset_iter_state()
            return False
        tolerance = 1e-4 if hidden.dtype == torch.float32 else 4e-2
        difference = (tree_logits - plain_logits).abs().max()
        is_same = bool(difference <= tolerance * plain_logits.abs().max())
        if self._sharded is not None:  # Learners on different cards may round differently.
            is_same = not self._sharded.peers.max_over_ranks(int(not is_same))
        return is_same and all(_key_value_layers(cache))

    def _run_to_the_ends(self, packed: PackedTokens, use_cache: bool) -> tuple[Tensor, Tensor, Any]:
        """What `run` gives after each row's last token."""
        last_cells = [cells[-1] for cells in packed.cells]
        return self.run(last_cells, **packed.inputs, use_cache=use_cache)

    def _with_weights(self, compute: Callable[[], T]) -> T:
        """Return `compute()`. Only inside it are a sharded model's weights usable."""
        return compute() if self._sharded is None else self._sharded(compute)

    def _forward(
        self,
        cells: Sequence[int],
        inputs: dict[str, Any],
        for_the_head: Callable[[Tensor], Tensor] = lambda hidden: hidden,
    ) -> tuple[Any, Tensor]:
        """The model's outputs for `inputs`, and its last hidden states at `cells`.

        The output layer gets only what `for_the_head` makes of those states. That is done by a
        hook, so that whatever a model does to its logits afterwards still happens.
        """
        inputs = {
            name: value.to(self.device) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
            if name != "position_ids" or self._takes_position_ids
        }
        mask = inputs.get("attention_mask")
        if mask is not None and mask.is_floating_point():
            inputs["attention_mask"] = mask.to(self._head.weight.dtype)
        hidden: list[Tensor] = []

        def pick(module: Any, args: tuple[Tensor, ...]) -> Tensor:
            hidden.append(args[0].flatten(0, 1)[list(cells)])
            return for_the_head(hidden[0])[None]

        with self._head.register_forward_pre_hook(pick):
            outputs = self.model(**{"use_cache": False, **inputs})
        return outputs, hidden[0]

    def _logits_of(self, hidden: Tensor) -> Tensor:
        return self._at_temperature(finished_logits(self._head(hidden), self._text_config))

    def _at_temperature(self, logits: Tensor) -> Tensor:
        return logits.float() / self._config.temperature


def _key_value_layers(cache: Any) -> list[bool]:
    """Whether each layer of a cache is keys and values, and nothing more. [False] without one."""
    kinds = (transformers.DynamicLayer, transformers.cache_utils.DynamicSlidingWindowLayer)
    layers = getattr(cache, "layers", None)
    if not layers:
        return [False]
    return [type(layer) in kinds for layer in layers]
