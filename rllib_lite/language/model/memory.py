"""How much memory a language run takes on its device, from the model's settings alone."""

import torch
import transformers

from rllib_lite.config import Config
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.model import adapters, loading

PROMPT_TOKENS = 256
"""Assumed for each turn, unless `language.max_context` allows less."""


def estimate(
    config: Config, language: LanguageConfig, device: str, collector_has_model: bool
) -> dict[str, int]:
    """Bytes, by what takes them."""
    settings = loading.load_settings(language.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings)
        if language.lora_rank:
            lora = adapters.with_layers_named(adapters.lora_of(language), model)
            model = adapters.with_adapter(model, lora, language.model)
    facts, size = settings.get_text_config(), loading.dtype_on(device, language).itemsize
    trained = sum(own.numel() for own in model.parameters() if own.requires_grad)
    frozen = sum(own.numel() for own in model.parameters()) - trained
    weights, width, layers = frozen * size + trained * 4, facts.hidden_size, facts.num_hidden_layers

    turns = 1 if config.env.id.endswith(":Prompts") else language.max_turns
    turns *= language.max_tool_rounds + 1 if language.tools else 1
    limit = loading.context_limit(settings, language.max_context)
    row = min(limit, turns * (PROMPT_TOKENS + language.max_new_tokens))
    tokens, inner = max(language.token_budget, row), getattr(facts, "intermediate_size", 4 * width)
    # An adapter keeps each layer's input in float32, beside what the layer itself keeps.
    layer = (10 * width + 3 * inner) * size + (6 * width + inner) * 4 * bool(language.lora_rank)
    kept = layer + layers * width * size if language.gradient_checkpointing else layers * layer
    has_reference = language.kl_coef and not language.lora_rank
    parts = {
        "the learner's weights": weights * (2 if has_reference else 1),
        "gradients and optimiser": trained * 12,
        "activations and logits": tokens * (kept + facts.vocab_size * 16),
    }
    if not collector_has_model:
        return parts
    heads = getattr(facts, "num_attention_heads", 1)
    head = getattr(facts, "head_dim", None) or width // heads
    cached = 2 * layers * (getattr(facts, "num_key_value_heads", None) or heads) * head * size
    rollout = config.rollout
    slots = min(rollout.envs, rollout.groups * rollout.group_size) // max(rollout.workers, 1)
    return parts | {"a collector's weights": weights, "its key-value cache": slots * row * cached}
