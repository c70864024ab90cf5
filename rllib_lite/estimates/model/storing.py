"""A `LogModel` as one safetensors file, whose metadata has all that is no tensor.

A tensor is named by the fields that lead to it, as in `dynamics.columns.choices.0.outcomes`.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any, get_args, get_origin

import safetensors.torch
from torch import Tensor

from rllib_lite.errors import InputError
from rllib_lite.estimates.model.log_model import LogModel
from rllib_lite.policies.ensemble import Ensemble
from rllib_lite.storage.checkpoints import section
from rllib_lite.storage.state_files import METADATA

VERSION = 1
Tensors = dict[str, Tensor]


def model_bytes(model: LogModel) -> bytes:
    """The contents of the file of `model`."""
    tensors: Tensors = {}
    description = {"format": "log model", "version": VERSION}
    description["model"] = _described(model, "model", tensors)
    # Copies, since safetensors refuses views.
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, {METADATA: json.dumps(description)})


def read_model(path: Path) -> LogModel:
    """Read the file that `model_bytes` made."""
    with safetensors.safe_open(path, "pt") as stored:
        description = json.loads(stored.metadata()[METADATA])
    if description["version"] > VERSION:
        raise InputError(
            f"{path} has format version {description['version']}, and this rllib-lite reads up to "
            f"{VERSION}; upgrade rllib-lite"
        )
    return _restored(LogModel, description["model"], "model", safetensors.torch.load_file(path))


def _described(value: Any, name: str, tensors: Tensors) -> Any:
    """`value` as JSON, with null for each tensor. Those are added to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return None
    if isinstance(value, Ensemble):
        tensors |= value.state_dict(prefix=f"{name}.")
        return value.arguments
    if isinstance(value, tuple):
        return [_described(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return {
            key: _described(item, f"{name}.{key}", tensors) for key, item in vars(value).items()
        }
    return value


def _restored(kind: Any, description: Any, name: str, tensors: Tensors) -> Any:
    """The inverse of `_described`, for a value of the type `kind`."""
    if kind is Tensor:
        return tensors[name]
    if kind is Ensemble:
        ensemble = Ensemble(**description)
        ensemble.load_state_dict(section(tensors, name))
        return ensemble
    if get_origin(kind) is tuple:
        item_kind = get_args(kind)[0]
        return tuple(
            _restored(item_kind, item, f"{name}.{index}", tensors)
            for index, item in enumerate(description)
        )
    if dataclasses.is_dataclass(kind):
        values = {
            field.name: _restored(
                field.type, description[field.name], f"{name}.{field.name}", tensors
            )
            for field in dataclasses.fields(kind)
        }
        return kind(**values)  # type: ignore[operator]
    return description
