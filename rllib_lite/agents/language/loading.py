"""Loading a Hugging Face model, with or without an adapter."""

import contextlib
import hashlib
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from rllib_lite.config.language import LanguageConfig
from rllib_lite.errors import InputError


def load_tokenizer(name: str) -> Any:
    return _from_pretrained(transformers.AutoTokenizer, name)


def load_model(name: str) -> Any:
    """In float32 and without dropout, so that an update sees the policy that collected."""
    config = _from_pretrained(transformers.AutoConfig, name)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    kind = transformers.AutoModelForCausalLM
    return _from_pretrained(kind, name, config=config, dtype=torch.float32).eval()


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


def with_adapter(model: Any, config: LanguageConfig) -> Any:
    assert config.lora_rank
    lora = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        target_modules=list(config.lora_modules) or "all-linear",
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # peft tells how it handles GPT-2's layers.
            return peft.get_peft_model(model, lora).eval()
    except ValueError as error:
        raise InputError(f"language.lora_modules do not suit {config.model}: {error}") from None


def fingerprint(model: Any, tokenizer: Any) -> str:
    """A digest of the template and the first values of every weight, to tell releases apart."""
    digest = hashlib.sha256(f"{len(tokenizer)} {tokenizer.chat_template}".encode())
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.detach().flatten()[:256].numpy().data)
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
