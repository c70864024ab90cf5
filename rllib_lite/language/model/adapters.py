"""LoRA adapters: their settings, putting one on a model, and reading and writing their files.

The work is done by PEFT. `finding.py` has the checks of an adapter's folder that need no torch.
"""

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
Weights = dict[str, torch.Tensor]
"""A checkpoint's tensors, by name."""
_IGNORED_SETTINGS = {
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "init_lora_weights",
    "lora_dropout",
    "peft_type",
    "peft_version",
    "revision",
    "task_type",
}
"""Settings in an adapter's folder that say nothing of its shape, and are not taken over."""
_ALL_LINEAR = "all-linear"
_ROUTERS = ("gate", "router", "shared_expert_gate")
"""Names of the linear layers that choose the experts in a mixture of experts."""


def lora_of(config: LanguageConfig) -> Lora:
    """The settings of a new run's adapter: those of `language.adapter`, or else the config's."""
    if not config.adapter:
        modules = list(config.lora_modules) or _ALL_LINEAR
        return {"r": config.lora_rank, "lora_alpha": config.lora_alpha, "target_modules": modules}
    stored = adapter_settings(config.adapter)
    defaults = peft.LoraConfig().to_dict()
    lora = {key: stored.get(key, defaults[key]) for key in ("r", "lora_alpha")}
    for key, value in stored.items():
        if key not in defaults or key in _IGNORED_SETTINGS:
            continue
        if value != defaults[key] and value not in ([], {}):
            lora[key] = value
    return lora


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
    names = []
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear) or module is head or module not in decoder:
            continue
        if ".experts." not in name and name.split(".")[-1] not in _ROUTERS:
            names.append(name)
    return lora | {"target_modules": names}


def trains_the_base(lora: Lora) -> bool:
    """Whether the adapter also trains weights of the base model, which then need float32."""
    return any(lora.get(key) for key in ("modules_to_save", "trainable_token_indices", "bias"))


def with_adapter(model: Any, lora: Lora, name: str) -> Any:
    """Wrap `model` in a new adapter. `name` is the model's name, for messages."""
    if lora.get("target_modules") == _ALL_LINEAR:
        # A mixture's router can be a linear layer that returns several things.
        routers = [
            path for path, module in model.named_modules() if "Router" in type(module).__name__
        ]
        if routers:
            lora = lora | {"exclude_modules": routers}
    try:
        with warnings.catch_warnings(action="ignore"):  # peft tells how it handles GPT-2's layers.
            return peft.get_peft_model(model, peft.LoraConfig(**lora, task_type="CAUSAL_LM")).eval()
    except ValueError as error:
        raise InputError(f"language.lora_modules do not suit {name}: {error}") from None


def take_adapter(model: Any, config: LanguageConfig) -> None:
    """Load the weights of `language.adapter` into the adapter of `model`."""
    path = Path(str(config.adapter), ADAPTER_WEIGHTS)
    try:
        result = peft.set_peft_model_state_dict(model, safetensors.torch.load_file(path))
        missing = [key for key in result.missing_keys if "lora_" in key]
        mismatches = [*result.unexpected_keys, *missing]
    except (RuntimeError, KeyError, safetensors.SafetensorError) as error:
        mismatches = [" ".join(str(error).split())]
    if mismatches:
        raise InputError(
            f"language.adapter {config.adapter} does not fit {config.model} "
            f"({mismatches[0]:.200}); set language.model to the one that it was trained on"
        )


def layer_kind(name: str) -> str:
    """The last name of the layer that an adapter's tensor belongs to, such as `q_proj`."""
    layer_path = name.partition(".lora_")[0]
    return layer_path.rpartition(".")[2]


def write_adapter(lora: Lora, weights: Weights, folder: Path, *, root: str = "model") -> None:
    """Write a checkpoint's `weights` into `folder` in PEFT's format, without loading the model.

    `root` is the name under which the reader knows the module that holds the layers.
    """
    tensors = {}
    for name, tensor in weights.items():
        if name.startswith("model."):  # This leaves out the value head.
            peft_name = name.removeprefix("model.").replace(".default", "")
            peft_name = peft_name.replace(".model.layers.", f".{root}.layers.", 1)
            tensors[peft_name] = tensor
    # Not `save_file`, whose file only its owner may read: vLLM may run as another user.
    (folder / ADAPTER_WEIGHTS).write_bytes(safetensors.torch.save(tensors))
    settings = lora | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": sorted({layer_kind(name) for name in tensors}),
    }
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(settings))
