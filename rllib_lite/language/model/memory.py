"""Estimating how much memory each role of a language run takes on its device.

The model is built on torch's meta device from its settings alone, so no weights are loaded.
docs/gpus.md says how close the estimate has been found to be.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from rllib_lite.agents.memory_plan import GIB, Card
from rllib_lite.config import Config
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.model import adapters, loading
from rllib_lite.language.model.logits import CHUNK_ROWS
from rllib_lite.language.model.sharding import blocks_of

PROMPT_TOKENS = 256
"""The assumed length of each turn's prompt, unless `language.max_context` allows less."""
_FLOAT32_BYTES = 4
_BFLOAT16_BYTES = 2
_TRAINING_BYTES_PER_WEIGHT = 3 * _FLOAT32_BYTES
"""A trained weight has a gradient and Adam's two moments."""
_BYTES_PER_LOGIT = 4 * _FLOAT32_BYTES
"""Allows for four arrays as large as the logits at a time."""
_KEPT_SHARE = 0.3
"""For speed, a plain learner on a CPU keeps what it frees. This is what that was found to add."""
_SERVED_EPISODES = 4
"""vLLM makes requests wait for room in its cache. It should have room for this many at least."""


@dataclass(frozen=True)
class _Counts:
    """The numbers of weights in some part of a model."""

    trained: int
    frozen: int

    @classmethod
    def of(cls, parameters: Iterable[torch.nn.Parameter]) -> "_Counts":
        listed = list(parameters)
        trained = sum(weight.numel() for weight in listed if weight.requires_grad)
        return cls(trained, sum(weight.numel() for weight in listed) - trained)

    @property
    def all(self) -> int:
        return self.trained + self.frozen


@dataclass(frozen=True)
class _ModelShape:
    """What the estimate needs to know of a model and its adapter."""

    settings: Any
    whole: _Counts
    largest_block: _Counts
    outside_blocks: _Counts
    """Mainly the embeddings."""
    largest_trained: int
    """The size of the largest tensor that is trained."""


def cards_of(config: Config, language: LanguageConfig, device: str, is_served: bool) -> list[Card]:
    """What each `device` of a run holds. `is_served` says that vLLM generates its answers."""
    estimate = Estimate(config, language, device)
    learners = config.learner.learners
    learner = Card(role="a learner", count=learners, parts=estimate.learner())
    if not config.env.exists:  # Nothing is generated.
        return [learner]
    if is_served:
        servers = len(language.vllm.urls)
        generator = Card(role="a vLLM server", count=servers, parts=estimate.server())
    else:
        collectors = config.rollout.collectors
        generator = Card(role="a collector", count=collectors, parts=estimate.collector())
    if config.rollout.gpus == "own" or device == "cpu":
        return [learner, generator]

    shared_count = min(learners, generator["count"])
    role = f"a learner and {generator['role']}"
    cards = [Card(role=role, count=shared_count, parts=learner["parts"] | generator["parts"])]
    for card in (learner, generator):
        if card["count"] > shared_count:
            cards.append(card | {"count": card["count"] - shared_count})
    return cards


class Estimate:
    """The bytes that each role takes on its `device`, by a description of what takes them."""

    def __init__(self, config: Config, language: LanguageConfig, device: str) -> None:
        self._config = config
        self._language = language
        self._device = device
        self._shape = _shape_of(language)
        self._text_config = self._shape.settings.get_text_config()
        self._frozen_bytes = loading.dtype_on(device, language).itemsize
        self._is_half = config.computes_in_bfloat16(device)
        self._value_bytes = _BFLOAT16_BYTES if self._is_half else self._frozen_bytes
        """The size of a number in the model's computation."""

    def learner(self) -> dict[str, int]:
        """The memory of one learner, while it updates."""
        shape = self._shape
        learner = self._config.learner
        shards = learner.learners if learner.is_sharded else 1
        parts = {
            "the learner's weights": self._weight_bytes() // shards,
            "gradients and optimiser": shape.whole.trained * _TRAINING_BYTES_PER_WEIGHT // shards,
        }
        # With an adapter, the KL penalty's reference is the same model with the adapter turned off.
        if self._language.kl_coef and not self._language.lora_rank:
            reference_bytes = self._value_bytes if learner.is_sharded else _FLOAT32_BYTES
            parts["the reference model"] = shape.whole.all * reference_bytes // shards
        parts["the layers at work"] = self._sharded_work() if shards > 1 else self._plain_work()

        tokens_per_pass = max(self._language.token_budget, self._episode_tokens())
        logit_rows = min(tokens_per_pass, CHUNK_ROWS[self._device])
        parts["activations"] = tokens_per_pass * self._activation_bytes_per_token()
        parts["logits"] = logit_rows * self._text_config.vocab_size * _BYTES_PER_LOGIT
        if self._device == "cpu" and not learner.is_sharded:
            parts["freed memory that is kept"] = int(_KEPT_SHARE * sum(parts.values()))
        return parts

    def collector(self) -> dict[str, int]:
        """The memory of one collector that runs the model itself."""
        rollout = self._config.rollout
        episodes = min(rollout.envs, rollout.groups * rollout.group_size)
        slots = math.ceil(episodes / rollout.collectors)
        weight_bytes = self._weight_bytes()
        if loading.plays_in_bfloat16(self._config, self._language, self._device):
            weight_bytes = self._shape.whole.all * _BFLOAT16_BYTES
        return {
            "a collector's weights": weight_bytes,
            "its key-value cache": slots * self._episode_cache_bytes(self._value_bytes),
        }

    def server(self) -> dict[str, int]:
        """The least memory of one vLLM server. It takes more for its cache, if it is let."""
        weight_bytes = self._shape.whole.all * _BFLOAT16_BYTES
        cache_bytes = _SERVED_EPISODES * self._episode_cache_bytes(_BFLOAT16_BYTES)
        if self._device == "cuda" and self._config.rollout.gpus == "shared":
            # The command that we suggest reserves this much, which the learner then lacks.
            reserved = int(
                self._config.rollout.server_gpu_share * self._config.learner.gpu_gib * GIB
            )
            cache_bytes = max(cache_bytes, reserved - weight_bytes)
        return {
            "the server's weights": weight_bytes,
            "its key-value cache, at the least": cache_bytes,
        }

    def _weight_bytes(self) -> int:
        whole = self._shape.whole
        return whole.frozen * self._frozen_bytes + whole.trained * _FLOAT32_BYTES

    def _plain_work(self) -> int:
        """A new gradient of the largest tensor, and autocast's copies of the trained weights."""
        copies = self._shape.whole.trained * _BFLOAT16_BYTES if self._is_half else 0
        return self._shape.largest_trained * _FLOAT32_BYTES + copies

    def _sharded_work(self) -> int:
        """The whole weights and gradients of the units that FSDP2 has gathered at one time."""
        outside = self._shape.outside_blocks
        block = self._shape.largest_block
        # The next block is fetched while one computes, and each passes through a buffer.
        weights = (outside.all + 3 * block.all) * self._value_bytes
        # A gradient is computed, and then copied for the exchange as float32.
        gradients = (outside.trained + block.trained) * (self._value_bytes + _FLOAT32_BYTES)
        return weights + gradients

    def _episode_tokens(self) -> int:
        """The length of an episode that uses all of its turns, tool calls and answer tokens."""
        language = self._language
        answers = 1 if self._config.env.id.endswith(":Prompts") else language.max_turns
        if language.tools:
            answers *= language.max_tool_rounds + 1
        limit = loading.context_limit(self._shape.settings, language.max_context)
        return min(limit, answers * (PROMPT_TOKENS + language.max_new_tokens))

    def _activation_bytes_per_token(self) -> int:
        """What the forward pass keeps of one token for the backward pass."""
        width = self._text_config.hidden_size
        layers = self._text_config.num_hidden_layers
        mlp_width = getattr(self._text_config, "intermediate_size", 4 * width)
        layer_bytes = (10 * width + 3 * mlp_width) * self._value_bytes
        if self._language.lora_rank:
            # An adapter keeps each layer's input in float32, beside what the layer itself keeps.
            layer_bytes += (6 * width + mlp_width) * _FLOAT32_BYTES
        if self._language.gradient_checkpointing:
            return layer_bytes + layers * width * self._value_bytes
        return layers * layer_bytes

    def _episode_cache_bytes(self, value_bytes: int) -> int:
        """The size of one episode's keys and values in all layers."""
        text_config = self._text_config
        heads = getattr(text_config, "num_attention_heads", 1)
        head_width = getattr(text_config, "head_dim", None) or text_config.hidden_size // heads
        key_value_heads = getattr(text_config, "num_key_value_heads", None) or heads
        token_bytes = 2 * text_config.num_hidden_layers * key_value_heads * head_width * value_bytes
        return self._episode_tokens() * token_bytes


def _shape_of(language: LanguageConfig) -> _ModelShape:
    shaping = {"model", "adapter", "lora_rank", "lora_alpha", "lora_modules"}
    return _shape_of_json(language.model_dump_json(include=shaping))


@functools.lru_cache(4)  # The search for settings that fit asks for the same model many times.
def _shape_of_json(language_json: str) -> _ModelShape:
    language = LanguageConfig.model_validate_json(language_json)
    settings = loading.load_settings(language.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings)
        if language.lora_rank:
            lora = adapters.with_layers_named(adapters.lora_of(language), model)
            model = adapters.with_adapter(model, lora, language.model)
    blocks = blocks_of(model)
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    counts = [_Counts.of(block.parameters()) for block in blocks]
    return _ModelShape(
        settings=settings,
        whole=_Counts.of(model.parameters()),
        largest_block=max(counts, key=lambda block: block.all, default=_Counts(0, 0)),
        outside_blocks=_Counts.of(p for p in model.parameters() if p not in in_blocks),
        largest_trained=max(p.numel() for p in model.parameters() if p.requires_grad),
    )
