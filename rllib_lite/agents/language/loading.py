"""Loading a Hugging Face model, with or without an adapter."""

import contextlib
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers

from rllib_lite.agents.language.finding import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, adapter_settings
from rllib_lite.config.language import LanguageConfig
from rllib_lite.errors import InputError

Lora = dict[str, Any]
"""Arguments of `peft.LoraConfig`, as JSON."""
_NOT_ITS_SHAPE = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "init_lora_weights"),
    *("lora_dropout", "peft_type", "peft_version", "revision", "task_type"),
}


def load_tokenizer(name: str) -> Any:
    return _from_pretrained(transformers.AutoTokenizer, name)


def load_settings(name: str) -> Any:
    return _from_pretrained(transformers.AutoConfig, name)


def dtype_on(device: str, config: LanguageConfig) -> torch.dtype:
    """Of the base model. What is trained stays in float32."""
    is_half = config.dtype == "bfloat16" or (config.dtype == "auto" and device == "cuda")
    return torch.bfloat16 if is_half and config.lora_rank else torch.float32


def load_model(name: str, dtype: torch.dtype = torch.float32) -> Any:
    """Without dropout, so that an update sees the policy that collected."""
    config = load_settings(name)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    kind = transformers.AutoModelForCausalLM
    return _from_pretrained(kind, name, config=config, dtype=dtype).eval()


def locate(name: str) -> str:
    """A stored model. A folder that moved with its project is found by the end of its path."""
    stored = Path(name)
    if not stored.is_absolute() or stored.is_dir():
        return name
    for start in range(1, len(stored.parts)):
        if (folder := Path(*stored.parts[start:])).is_dir():
            return str(folder.absolute())
    raise InputError(
        f"this run's base model was in {name}, which is gone; put it back, or work in the folder "
        f"that now holds {stored.name}"
    )


def lora_of(config: LanguageConfig) -> Lora:
    """The shape of a new run's adapter."""
    if not config.adapter:
        modules = list(config.lora_modules) or "all-linear"
        return {"r": config.lora_rank, "lora_alpha": config.lora_alpha, "target_modules": modules}
    given, usual = adapter_settings(config.adapter), peft.LoraConfig().to_dict()
    own = {k: v for k, v in given.items() if k in usual and v != usual[k] and v not in ([], {})}
    shape = {key: given.get(key, usual[key]) for key in ("r", "lora_alpha")}
    return shape | {key: value for key, value in own.items() if key not in _NOT_ITS_SHAPE}


def trains_the_base(lora: Lora) -> bool:
    """Such an adapter has copies of whole layers, which would be trained in their precision."""
    return any(lora.get(key) for key in ("modules_to_save", "trainable_token_indices", "bias"))


def with_adapter(model: Any, lora: Lora, name: str) -> Any:
    if lora.get("target_modules") == "all-linear":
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


def write_adapter(lora: Lora, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """A PEFT folder from a checkpoint's tensors, without the model."""
    tensors = {
        name.removeprefix("model.").replace(".modules_to_save", "").replace(".default", ""): own
        for name, own in weights.items()
        if name.startswith("model.")
    }
    safetensors.torch.save_file(tensors, folder / ADAPTER_WEIGHTS)
    layers = {name.partition(".lora_")[0].rpartition(".")[2] for name in tensors if "lora_" in name}
    settings = lora | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": sorted(layers),
    }
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(settings))


def fingerprint(model: Any, tokenizer: Any, *, rounded: bool) -> str:
    """A digest of the template and the first values of every weight, to tell releases apart.

    `rounded` makes it the same in bfloat16 as in float32.
    """
    digest = hashlib.sha256(f"{len(tokenizer)} {tokenizer.chat_template}".encode())
    for _, weight in sorted(model.named_parameters()):
        first = weight.detach().flatten()[:256]
        digest.update((first.bfloat16().float() if rounded else first).numpy().data)
    return digest.hexdigest()[:32]


def _from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """From the local cache if it is there, so that a run does not change with the hub."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options["trust_remote_code"] = False
    with contextlib.suppress(Exception):
        found = kind.from_pretrained(name, local_files_only=True, **options)
        # Without its files a tokenizer loads all the same, with next to no vocabulary.
        if kind is not transformers.AutoTokenizer or found.encode("a", add_special_tokens=False):
            return found
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"language.model {name} cannot be loaded as a causal model: {cause}"
        ) from None
