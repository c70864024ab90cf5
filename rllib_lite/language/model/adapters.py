"""LoRA adapters: their shape, putting one on a model, and their files."""

import json
import warnings
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError
from rllib_lite.language.model.finding import (
    ADAPTER_SETTINGS,
    ADAPTER_WEIGHTS,
    adapter_settings,
)

Lora = dict[str, Any]
"""Arguments of `peft.LoraConfig`, as JSON."""
_NOT_ITS_SHAPE = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "init_lora_weights"),
    *("lora_dropout", "peft_type", "peft_version", "revision", "task_type"),
}
Weights = dict[str, torch.Tensor]
_ALL_LINEAR = "all-linear"
_ROUTERS = ("gate", "router", "shared_expert_gate")


def lora_of(config: LanguageConfig) -> Lora:
    """The shape of a new run's adapter."""
    if not config.adapter:
        modules = list(config.lora_modules) or _ALL_LINEAR
        return {"r": config.lora_rank, "lora_alpha": config.lora_alpha, "target_modules": modules}
    given, usual = adapter_settings(config.adapter), peft.LoraConfig().to_dict()
    own = {k: v for k, v in given.items() if k in usual and v != usual[k] and v not in ([], {})}
    shape = {key: given.get(key, usual[key]) for key in ("r", "lora_alpha")}
    return shape | {key: value for key, value in own.items() if key not in _NOT_ITS_SHAPE}


def with_layers_named(lora: Lora, model: Any) -> Lora:
    """`lora` for a new run, with a list of layers where "all linear ones" would be too many.

    PEFT takes in a mixture's router and experts in some of its versions, and the layers that read
    images in all of them. Neither belongs to what is trained here, or to what vLLM applies.
    """
    if lora.get("target_modules") != _ALL_LINEAR:
        return lora
    is_mixture = any(name.endswith(".experts") for name, _ in model.named_modules())
    has_other_inputs = model.config.get_text_config() is not model.config
    if not (is_mixture or has_other_inputs):
        return lora
    decoder = set(model.get_decoder().modules())
    head = model.get_output_embeddings()
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not head
    }
    names = [
        name
        for name, module in linear.items()
        if module in decoder and ".experts." not in name and name.split(".")[-1] not in _ROUTERS
    ]
    return lora | {"target_modules": names}


def trains_the_base(lora: Lora) -> bool:
    """Whether the adapter also trains weights of the base model, which then need float32."""
    return any(lora.get(key) for key in ("modules_to_save", "trainable_token_indices", "bias"))


def with_adapter(model: Any, lora: Lora, name: str) -> Any:
    if lora.get("target_modules") == _ALL_LINEAR:
        # A mixture's router can be a linear layer that returns several things.
        routers = [at for at, own in model.named_modules() if "Router" in type(own).__name__]
        lora = lora | ({"exclude_modules": routers} if routers else {})
    try:
        with warnings.catch_warnings(action="ignore"):  # peft tells how it handles GPT-2's layers.
            return peft.get_peft_model(model, peft.LoraConfig(**lora, task_type="CAUSAL_LM")).eval()
    except ValueError as error:
        raise InputError(f"language.lora_modules do not suit {name}: {error}") from None


def take_adapter(model: Any, config: LanguageConfig) -> None:
    weights = Path(str(config.adapter), ADAPTER_WEIGHTS)
    try:
        found = peft.set_peft_model_state_dict(model, safetensors.torch.load_file(weights))
        odd = [*found.unexpected_keys, *(key for key in found.missing_keys if "lora_" in key)]
    except (RuntimeError, KeyError, safetensors.SafetensorError) as error:
        odd = [" ".join(str(error).split())]
    if odd:
        raise InputError(
            f"language.adapter {config.adapter} does not fit {config.model} ({odd[0]:.200}); set "
            "language.model to the one that it was trained on"
        )


def layer_kind(name: str) -> str:
    """The last name of the layer that an adapter's tensor belongs to, such as `q_proj`."""
    return name.partition(".lora_")[0].rpartition(".")[2]


def write_adapter(lora: Lora, weights: Weights, folder: Path, *, root: str = "model") -> None:
    """A PEFT folder from a checkpoint's tensors, without the model.

    `root` is the name of the module that holds the layers.
    """
    tensors = {}
    for name, tensor in weights.items():
        if name.startswith("model."):
            name = name.removeprefix("model.").replace(".default", "")
            tensors[name.replace(".model.layers.", f".{root}.layers.", 1)] = tensor
    safetensors.torch.save_file(tensors, folder / ADAPTER_WEIGHTS)
    settings = lora | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": sorted({layer_kind(name) for name in tensors}),
    }
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(settings))
