"""An algorithm's attributes as named tensors, and back, so that it need not save itself.

Whatever is no tensor goes into an outline of the attribute, which is JSON in a tensor of bytes.
An attribute whose `state_dict` is tensors by name needs no outline.
"""

import json
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from pydantic import BaseModel
from torch import Tensor

from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import redacted

_OUTLINE = "@outline"
_SEQUENCES = {"list": list, "tuple": tuple, "deque": deque}
_CONSTANTS = (BaseModel, Space, torch.device, torch.dtype)


class AlgorithmState:
    """`given` are the objects that the algorithm was built with, which others save."""

    def __init__(self, algorithm: object, given: Collection[object]) -> None:
        self._algorithm, self._given = algorithm, {id(one) for one in given}
        self._tensors: dict[str, Tensor] = {}
        self._stateful: set[str] = set()
        """The paths of what has a `state_dict`. Only a new instance's can be loaded."""
        self._is_new = True
        self.save()
        self._is_new = False

    def save(self) -> dict[str, Tensor]:
        self._tensors = {}
        for name, value in vars(self._algorithm).items():
            # The prefix `policy` is the policy's own.
            outline = self._outline(value, path := name + "_" * (name == "policy"))
            if outline != ["constant"] and outline != ["stateful", ["tensors"]]:
                text = bytearray(json.dumps(outline).encode())
                self._tensors[f"{path}.{_OUTLINE}"] = torch.frombuffer(text, dtype=torch.uint8)
        return self._tensors

    def load(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        for path in {name.partition(".")[0] for name in tensors} - {"policy"}:
            text, name = tensors.get(f"{path}.{_OUTLINE}"), "policy" if path == "policy_" else path
            outline = json.loads(text.numpy().tobytes()) if text is not None else None
            current = getattr(self._algorithm, name, None)
            restored = self._restored(outline or ["stateful", ["tensors"]], path, current)
            setattr(self._algorithm, name, restored)

    def _outline(self, value: Any, path: str) -> list[Any]:
        if id(value) in self._given:
            return ["constant"]
        if isinstance(value, np.generic):
            return ["numpy", value.dtype.name, value.item()]
        if isinstance(value, str) and redacted(value) != value:
            # It holds a secret, which the algorithm sets again when it is made.
            return ["constant"]
        if value is None or isinstance(value, bool | int | float | str):
            return ["value", value]
        if isinstance(value, Tensor | np.ndarray):
            self._tensors[path] = torch.as_tensor(value).detach()
            return ["tensor" if isinstance(value, Tensor) else "array"]
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return ["stateful", self._outline_state(value.state_dict(), path)]
        if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
            return ["dict", [[k, self._outline(v, f"{path}.{k}")] for k, v in value.items()]]
        if type(value) in _SEQUENCES.values():
            parts = [self._outline(one, f"{path}.{at}") for at, one in enumerate(value)]
            return [type(value).__name__, parts, getattr(value, "maxlen", None)]
        if callable(value) or isinstance(value, _CONSTANTS):
            return ["constant"]
        raise InputError(
            f"the algorithm's attribute {path} is a {type(value).__name__}, which cannot be saved "
            "for resuming; hold tensors, numbers, lists and dicts, or objects with state_dict and "
            "load_state_dict. For random numbers use torch's, NumPy's or Python's global "
            "generator, which are seeded before each update"
        )

    def _outline_state(self, state: Any, path: str) -> list[Any]:
        if self._is_new:
            self._stateful.add(path)
        elif path not in self._stateful:
            raise InputError(
                f"the algorithm made {path} in an update, so a resumed run would lack it; make it "
                "in __init__"
            )
        if state and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
            self._tensors |= {f"{path}.{name}": tensor for name, tensor in state.items()}
            return ["tensors"]
        return self._outline(state, path)

    def _restored(self, outline: list[Any], path: str, current: Any) -> Any:
        """The saved value. It is `current`, changed in place, wherever others may refer to that."""
        match outline:
            case ["constant"]:
                return current
            case ["value", value]:
                return value
            case ["numpy", dtype, value]:
                return np.dtype(dtype).type(value)
            case ["array"]:
                return self._tensors[path].cpu().numpy()
            case ["tensor"]:
                saved = self._tensors[path]
                if not isinstance(current, Tensor) or current.shape != saved.shape:
                    return saved.to(self._device) if saved.ndim else saved
                current.detach().copy_(saved)
                return current
            case ["tensors"]:
                own = (name for name in self._tensors if name.startswith(f"{path}."))
                return {name.removeprefix(f"{path}."): self._tensors[name] for name in own}
            case ["stateful", state]:
                if not hasattr(current, "load_state_dict"):
                    raise InputError(
                        f"the checkpoint holds the algorithm's {path}, which its class no longer "
                        "makes; restore the class, or start a new run with --from"
                    )
                current.load_state_dict(self._restored(state, path, None))
                return current
            case ["dict", items]:
                known = current if isinstance(current, dict) else {}
                found = {k: self._restored(own, f"{path}.{k}", known.get(k)) for k, own in items}
                known.clear()
                known.update(found)
                return known
        kind, parts, most = outline
        before = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
        values = [
            self._restored(own, f"{path}.{at}", before.get(at)) for at, own in enumerate(parts)
        ]
        return deque(values, most) if kind == "deque" else _SEQUENCES[kind](values)
