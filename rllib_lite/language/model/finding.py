"""Checking that a config's model and adapter are there, without loading them or torch.

The flow's process uses these before any worker starts.
"""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from rllib_lite.base.import_strings import require_extra
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError
from rllib_lite.tables.data_set import MissingDataError

_log = logging.getLogger(__name__)
ADAPTER_SETTINGS = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""Values of PEFT's `init_lora_weights` whose adapters do not fit the unchanged base model."""
_PEFT_NAMES = {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_modules": ""}
"""The settings that `language.adapter` decides, each with the key that it may repeat from the
adapter's file. `lora_modules` has none, so it is always refused."""


def find_model(name: str) -> None:
    """Refuse a model that is neither a folder, nor in the hub's local cache, nor on the hub."""
    require_extra("llm", "transformers", "peft")
    import huggingface_hub as hub

    if Path(name, "config.json").is_file():
        return
    try:
        if not isinstance(hub.try_to_load_from_cache(name, "config.json"), str):
            hub.hf_hub_download(name, "config.json")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"language.model is {name}, which is no folder with a config.json, and the hub does "
            f"not give it either ({cause:.200})"
        ) from None


def adapter_digest(folder: str) -> str:
    """A digest of the settings and the weights in an adapter's folder."""
    digest = hashlib.sha256()
    for name in (ADAPTER_SETTINGS, ADAPTER_WEIGHTS):
        path = Path(folder, name)
        if not path.is_file():
            raise MissingDataError(
                f"language.adapter is {folder}, which has no {path.name}; give a folder that "
                "PEFT's save_pretrained wrote."
            )
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def adapter_settings(folder: str) -> dict[str, Any]:
    """The contents of an adapter's settings file. Refuses all but a plain LoRA adapter."""
    try:
        settings = dict(json.loads(Path(folder, ADAPTER_SETTINGS).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"the {ADAPTER_SETTINGS} of {folder} cannot be read: {error}") from None
    init = str(settings.get("init_lora_weights"))
    if settings.get("peft_type") != "LORA" or init.startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise InputError(
            f"language.adapter {folder} is no plain LoRA adapter; merge it into its model, and "
            "give that as language.model"
        )
    return settings


def stated_shape(config: LanguageConfig) -> dict[str, Any]:
    """The settings of the run's adapter under PEFT's names, as far as files and config tell."""
    if config.adapter and Path(config.adapter, ADAPTER_SETTINGS).is_file():
        return {"r": config.lora_rank} | adapter_settings(config.adapter)
    return {"r": config.lora_rank}


def check_adapter(config: LanguageConfig) -> None:
    """Refuse settings that contradict `language.adapter`, and warn if it is for another model."""
    if not (config.adapter and Path(config.adapter, ADAPTER_SETTINGS).is_file()):
        return
    settings = adapter_settings(config.adapter)
    changed = config.model_dump(exclude_defaults=True)
    for key, peft_name in _PEFT_NAMES.items():
        if key in changed and changed[key] != settings.get(peft_name):
            raise InputError(f"language.adapter decides language.{key}; leave that out")
    base = settings.get("base_model_name_or_path")
    if base and Path(base).name != Path(config.model).name:
        _log.warning("%s was trained on %s, and is put on %s.", config.adapter, base, config.model)
