"""Estimating how much memory a language run takes on its device.

The model is built on torch's meta device from its settings alone, so no weights are loaded.
"""

from typing import Any

import torch
import transformers

from rllib_lite.config import Config
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.model import adapters, loading

PROMPT_TOKENS = 256
"""The assumed length of each turn's prompt, unless `language.max_context` allows less."""
_FLOAT32_BYTES = 4
_TRAINING_BYTES_PER_WEIGHT = 3 * _FLOAT32_BYTES
"""A trained weight has a gradient and Adam's two moments."""
_BYTES_PER_LOGIT = 4 * _FLOAT32_BYTES
"""Allows for four arrays as large as the logits at a time."""


def estimate(
    config: Config, language: LanguageConfig, device: str, collector_has_model: bool
) -> dict[str, int]:
    """The bytes that a run takes on `device`, by a description of what takes them.

    With `collector_has_model`, one collector's copy of the model and its cache are counted too.
    """
    settings = loading.load_settings(language.model)
    model = _model_without_weights(settings, language)
    text_config = settings.get_text_config()
    value_bytes = loading.dtype_on(device, language).itemsize

    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = sum(weight.numel() for weight in model.parameters()) - trained
    weight_bytes = frozen * value_bytes + trained * _FLOAT32_BYTES
    # With an adapter, the KL penalty's reference is the same model with the adapter turned off.
    has_reference_copy = language.kl_coef and not language.lora_rank

    episode_tokens = _episode_tokens(config, language, settings)
    tokens_per_pass = max(language.token_budget, episode_tokens)
    activation_bytes = _activation_bytes_per_token(text_config, language, value_bytes)
    logit_bytes = text_config.vocab_size * _BYTES_PER_LOGIT
    parts = {
        "the learner's weights": 2 * weight_bytes if has_reference_copy else weight_bytes,
        "gradients and optimiser": trained * _TRAINING_BYTES_PER_WEIGHT,
        "activations and logits": tokens_per_pass * (activation_bytes + logit_bytes),
    }
    if collector_has_model:
        rollout = config.rollout
        slots = min(rollout.envs, rollout.groups * rollout.group_size) // rollout.collectors
        cache_bytes = _cache_bytes_per_token(text_config, value_bytes)
        parts["a collector's weights"] = weight_bytes
        parts["its key-value cache"] = slots * episode_tokens * cache_bytes
    return parts


def _model_without_weights(settings: Any, language: LanguageConfig) -> Any:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings)
        if language.lora_rank:
            lora = adapters.with_layers_named(adapters.lora_of(language), model)
            model = adapters.with_adapter(model, lora, language.model)
    return model


def _episode_tokens(config: Config, language: LanguageConfig, settings: Any) -> int:
    """The length of an episode that uses all of its turns, tool calls and answer tokens."""
    answers = 1 if config.env.id.endswith(":Prompts") else language.max_turns
    if language.tools:
        answers *= language.max_tool_rounds + 1
    limit = loading.context_limit(settings, language.max_context)
    return min(limit, answers * (PROMPT_TOKENS + language.max_new_tokens))


def _activation_bytes_per_token(
    text_config: Any, language: LanguageConfig, value_bytes: int
) -> int:
    """What the forward pass keeps of one token for the backward pass."""
    width = text_config.hidden_size
    layers = text_config.num_hidden_layers
    mlp_width = getattr(text_config, "intermediate_size", 4 * width)
    layer_bytes = (10 * width + 3 * mlp_width) * value_bytes
    if language.lora_rank:
        # An adapter keeps each layer's input in float32, beside what the layer itself keeps.
        layer_bytes += (6 * width + mlp_width) * _FLOAT32_BYTES
    if language.gradient_checkpointing:
        return layer_bytes + layers * width * value_bytes
    return layers * layer_bytes


def _cache_bytes_per_token(text_config: Any, value_bytes: int) -> int:
    """The size of one token's keys and values in all layers."""
    heads = getattr(text_config, "num_attention_heads", 1)
    head_width = getattr(text_config, "head_dim", None) or text_config.hidden_size // heads
    key_value_heads = getattr(text_config, "num_key_value_heads", None) or heads
    return 2 * text_config.num_hidden_layers * key_value_heads * head_width * value_bytes
