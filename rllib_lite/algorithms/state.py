"""Saving an algorithm's attributes as named tensors, and restoring them, so that it need not.

A tensor is stored under its path, such as `optimizer.steps`. Everything else about an attribute
goes into its outline: a nested list such as `["dict", [["count", ["value", 3]]]]`, which is stored
as JSON in a tensor of bytes. An attribute whose `state_dict` is tensors by name needs no outline.
"""

import json
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from pydantic import BaseModel
from torch import Tensor

from rllib_lite.base.sharding import copy_into, is_sharded
from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import redacted
from rllib_lite.storage.checkpoints import section

Outline = list[Any]
"""The kind of a value, followed by whatever restoring that kind needs."""

_OUTLINE_KEY = "@outline"
_CONSTANT: Outline = ["constant"]
"""A value that is not saved, since the algorithm's `__init__` makes it again."""
_FLAT_STATE: Outline = ["stateful", ["tensors"]]
"""An object whose `state_dict` is tensors by name. This is assumed where no outline is stored."""
_SEQUENCES = {"list": list, "tuple": tuple, "deque": deque}
_CONSTANT_TYPES = (BaseModel, Space, torch.device, torch.dtype)


class AlgorithmState:
    """Saves and restores the attributes of one algorithm.

    Args:
        algorithm: A newly built algorithm. An attribute that cannot be saved is refused at once.
        saved_elsewhere: Objects that are skipped wherever they appear, such as the policy.
    """

    def __init__(self, algorithm: object, saved_elsewhere: Collection[object]) -> None:
        self._algorithm = algorithm
        self._skipped_ids = {id(skipped) for skipped in saved_elsewhere}
        self._tensors: dict[str, Tensor] = {}
        """The tensors that are being saved."""
        self._stored: Mapping[str, Tensor] = {}
        """The tensors that are being loaded."""
        self._stateful_paths: set[str] = set()
        """The paths of the objects with a `state_dict` that a new instance has.

        Only those can be restored, since loading needs an object to load into."""
        self._is_new = True
        self.save()
        self._is_new = False

    def save(self) -> dict[str, Tensor]:
        """The algorithm's state, by path. The tensors are not copied."""
        self._tensors = {}
        for name, value in vars(self._algorithm).items():
            path = "policy_" if name == "policy" else name  # `policy` is for the policy's weights.
            outline = self._outline(value, path)
            if outline not in (_CONSTANT, _FLAT_STATE):
                text = bytearray(json.dumps(outline).encode())
                self._tensors[f"{path}.{_OUTLINE_KEY}"] = torch.frombuffer(text, dtype=torch.uint8)
        return self._tensors

    def load(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        """Restore the attributes from a checkpoint's `tensors`. New tensors go to `device`."""
        self._stored = tensors
        self._device = device
        paths = {key.partition(".")[0] for key in tensors} - {"policy"}
        for path in paths:
            name = "policy" if path == "policy_" else path
            text = tensors.get(f"{path}.{_OUTLINE_KEY}")
            outline = _FLAT_STATE if text is None else json.loads(text.numpy().tobytes())
            current = getattr(self._algorithm, name, None)
            setattr(self._algorithm, name, self._restored(outline, path, current))
        self._stored = {}

    def _outline(self, value: Any, path: str) -> Outline:
        """The outline of `value`. The tensors in it are added to `_tensors`."""
        if id(value) in self._skipped_ids:
            return _CONSTANT
        if isinstance(value, np.generic):
            return ["numpy", value.dtype.name, value.item()]
        if isinstance(value, str) and redacted(value) != value:
            # It holds a secret, which the algorithm sets again when it is made.
            return _CONSTANT
        if value is None or isinstance(value, bool | int | float | str):
            return ["value", value]
        if isinstance(value, Tensor | np.ndarray):
            self._tensors[path] = torch.as_tensor(value).detach()
            return ["tensor" if isinstance(value, Tensor) else "array"]
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return ["stateful", self._outline_state(value.state_dict(), path)]
        if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
            items = [[key, self._outline(item, f"{path}.{key}")] for key, item in value.items()]
            return ["dict", items]
        if type(value) in _SEQUENCES.values():
            items = [self._outline(item, f"{path}.{index}") for index, item in enumerate(value)]
            return [type(value).__name__, items, getattr(value, "maxlen", None)]
        if callable(value) or isinstance(value, _CONSTANT_TYPES):
            return _CONSTANT
        raise InputError(
            f"the algorithm's attribute {path} is a {type(value).__name__}, which cannot be saved "
            "for resuming; hold tensors, numbers, lists and dicts, or objects with state_dict and "
            "load_state_dict. For random numbers use torch's, NumPy's or Python's global "
            "generator, which are seeded before each update"
        )

    def _outline_state(self, state: Any, path: str) -> Outline:
        """The outline of the `state_dict` of the object at `path`."""
        if self._is_new:
            self._stateful_paths.add(path)
        elif path not in self._stateful_paths:
            raise InputError(
                f"the algorithm made {path} in an update, so a resumed run would lack it; make it "
                "in __init__"
            )
        if state and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
            for name, tensor in state.items():
                self._tensors[f"{path}.{name}"] = tensor
            return ["tensors"]
        return self._outline(state, path)

    def _restored(self, outline: Outline, path: str, current: Any) -> Any:
        """The saved value that `outline` describes.

        `current` is the new instance's value at `path`. A tensor, a dict or an object with a
        `state_dict` is changed in place, since other objects may refer to it.
        """
        match outline:
            case ["constant"]:
                return current
            case ["value", value]:
                return value
            case ["numpy", dtype, value]:
                return np.dtype(dtype).type(value)
            case ["array"]:
                return self._stored[path].cpu().numpy()
            case ["tensor"]:
                return self._restored_tensor(path, current)
            case ["tensors"]:
                return section(self._stored, path)
            case ["stateful", state_outline]:
                if not hasattr(current, "load_state_dict"):
                    raise InputError(
                        f"the checkpoint holds the algorithm's {path}, which its class no longer "
                        "makes; restore the class, or start a new run with --from"
                    )
                current.load_state_dict(self._restored(state_outline, path, None))
                if isinstance(current, torch.optim.Optimizer):
                    _shard_like_parameters(current)
                return current
            case ["dict", items]:
                return self._restored_dict(items, path, current)
        return self._restored_sequence(outline, path, current)

    def _restored_tensor(self, path: str, current: Any) -> Tensor:
        saved = self._stored[path]
        if isinstance(current, Tensor) and current.shape == saved.shape:
            copy_into(current, saved)
            return current
        if saved.ndim == 0:  # A scalar works with tensors of any device.
            return saved
        return saved.to(self._device)

    def _restored_dict(self, items: list[Any], path: str, current: Any) -> dict[Any, Any]:
        mapping = current if isinstance(current, dict) else {}
        restored = {
            key: self._restored(item_outline, f"{path}.{key}", mapping.get(key))
            for key, item_outline in items
        }
        mapping.clear()
        mapping.update(restored)
        return mapping

    def _restored_sequence(self, outline: Outline, path: str, current: Any) -> Any:
        kind, item_outlines, max_length = outline
        is_sequence = isinstance(current, list | tuple | deque)
        current_items = dict(enumerate(current)) if is_sequence else {}
        items = [
            self._restored(item_outline, f"{path}.{index}", current_items.get(index))
            for index, item_outline in enumerate(item_outlines)
        ]
        if kind == "deque":
            return deque(items, max_length)
        return _SEQUENCES[kind](items)


def _shard_like_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Shard the moments of sharded parameters, which are whole if a single learner stored them."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_moment = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_moment and is_sharded(parameter) and not is_sharded(value):
                state[name] = torch.zeros_like(parameter)
                copy_into(state[name], value)
