"""Putting a run's model together: the base model, its tokenizer and any adapter.

The policy and the export both begin here.
"""

from dataclasses import dataclass
from typing import Any

import torch

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError
from rllib_lite.language.model import adapters, loading
from rllib_lite.policies.policy import seeded
from rllib_lite.storage.state_files import PolicySpec


@dataclass(frozen=True)
class AssembledModel:
    """A model on the CPU, with a new adapter if the run has one."""

    model: Any
    tokenizer: Any
    lora: adapters.Lora | None
    base_dtype: str
    """The precision in which `base` was taken."""
    base: str
    """The fingerprint of the base model, by which a checkpoint knows it again."""


def frozen_dtype(config: LanguageConfig, like: PolicySpec | None, device: str) -> torch.dtype:
    """The precision that the base model needs in order to be trained on `device`."""
    lora = _lora_of(config, like)
    if lora and adapters.trains_the_base(lora):
        return torch.float32
    return torch.promote_types(loading.dtype_on(device, config), getattr(torch, _base_dtype(like)))


def assemble(
    config: LanguageConfig, like: PolicySpec | None, dtype: torch.dtype | None, seed: int = 0
) -> AssembledModel:
    """Load the model of `config`.

    Args:
        config: The section `language` of the run's config.
        like: The policy spec of stored weights that are going to be loaded into the model.
        dtype: The precision of the base model. With None it has that of its files, and stays mapped
            from them, so that only what is used gets read.
        seed: Seeds the first weights of the adapter.
    """
    base_dtype = _base_dtype(like)
    model = loading.load_model(config.model, dtype, config.max_context)
    tokenizer = loading.load_tokenizer(config.model)
    base = loading.fingerprint(model, tokenizer, getattr(torch, base_dtype))
    lora = _lora_of(config, like)
    if lora:
        if not (like and like.get("lora")):
            lora = adapters.with_layers_named(lora, model)
        with seeded(seed):
            model = adapters.with_adapter(model, lora, config.model)
        for parameter in model.parameters():
            if parameter.requires_grad:  # PEFT leaves a whole layer that it trains as it was.
                parameter.data = parameter.data.float()
    if config.adapter and like is None:
        adapters.take_adapter(model, config)
    return AssembledModel(model, tokenizer, lora, base_dtype, base)


def check_base(base: str, config: LanguageConfig, spec: PolicySpec) -> None:
    """Refuse a model whose fingerprint `base` is not that which the policy `spec` was made on."""
    if base != spec["base"]:
        raise InputError(
            f"{config.model} no longer has the weights or template that this run began with; "
            "put those back, or start a new run"
        )


def _lora_of(config: LanguageConfig, like: PolicySpec | None) -> adapters.Lora | None:
    if not config.lora_rank:
        return None
    stored_lora = like.get("lora") if like else None
    return stored_lora or adapters.lora_of(config)


def _base_dtype(like: PolicySpec | None) -> str:
    return like["base_dtype"] if like else "bfloat16"
