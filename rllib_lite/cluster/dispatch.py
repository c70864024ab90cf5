"""How a call on a group reaches its workers, and how the results come back.

`@register` marks a worker's method with a `Dispatch` mode, and `RayWorkerGroup` then offers a
method of the same name. `scatter` and `gather` split and join the data for the SCATTER mode.
"""

import enum
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

Method = TypeVar("Method", bound=Callable[..., Any])


class Arguments(NamedTuple):
    """The arguments of one call on one worker."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Dispatch(enum.Enum):
    """Which workers a registered method is called on, and with what."""

    BROADCAST = "broadcast"
    """Every worker gets the same arguments. Returns a list in rank order."""
    RANK_ZERO = "rank_zero"
    """Only rank 0 is called. Returns its result."""
    SCATTER = "scatter"
    """Every worker gets a slice of the rows, perhaps empty. Returns their results joined."""
    ONE_TO_ALL = "broadcast"
    """verl's name for BROADCAST."""
    DP_COMPUTE_PROTO = "scatter"
    """verl's name for SCATTER."""


@dataclass(frozen=True)
class Registration:
    """What `@register` records of a method."""

    mode: Dispatch
    signature: inspect.Signature
    split: tuple[str, ...]
    """The parameters that SCATTER cuts up."""


def register(
    dispatch_mode: Dispatch = Dispatch.BROADCAST, *, split: Sequence[str] = ()
) -> Callable[[Method], Method]:
    """Expose a worker's method as a method of its group.

    `split` names the parameters that SCATTER cuts up; by default the first. The others reach
    every worker whole, whatever their length.
    """
    if not isinstance(dispatch_mode, Dispatch):
        raise TypeError("write @register(Dispatch.BROADCAST), or RANK_ZERO or SCATTER")

    def decorate(method: Method) -> Method:
        signature = inspect.signature(method)
        parameters = list(signature.parameters)[1:]  # Without `self`.
        names = (split,) if isinstance(split, str) else tuple(split or parameters[:1])
        can_scatter = bool(names) and set(names) <= set(parameters)
        if dispatch_mode is Dispatch.SCATTER and not can_scatter:
            raise ValueError(
                f"{method.__name__} cannot scatter {list(names)}: it takes {parameters}"
            )
        vars(method)["_registration"] = Registration(dispatch_mode, signature, names)
        return method

    return decorate


def registrations(cls: type) -> dict[str, Registration]:
    """The registered methods of the worker class `cls`, by name."""
    methods = inspect.getmembers(cls, lambda member: hasattr(member, "_registration"))
    return {name: method._registration for name, method in methods}


def scatter(registration: Registration, call: Arguments, count: int) -> list[Arguments]:
    """Split `call` into one for each of `count` workers. Lower ranks take the leftover rows."""
    bound = registration.signature.bind(None, *call.args, **call.kwargs)  # None stands for `self`.
    bound.apply_defaults()
    to_split = {name: bound.arguments[name] for name in registration.split}
    lengths = {name: len(rows) for name, rows in to_split.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"scattered arguments must be equally long, but have lengths {lengths}")
    rows_each, leftover = divmod(max(lengths.values()), count)
    boundaries = [rank * rows_each + min(rank, leftover) for rank in range(count + 1)]
    calls = []
    for start, stop in itertools.pairwise(boundaries):
        for name, rows in to_split.items():
            bound.arguments[name] = _slice(rows, start, stop)
        calls.append(Arguments(bound.args[1:], bound.kwargs))
    return calls


def _slice(rows: Any, start: int, stop: int) -> Any:
    part = rows[start:stop]
    # Pickling a view of a tensor would send the whole tensor.
    return part.clone() if hasattr(part, "clone") else part


def gather(parts: Sequence[Any]) -> Any:
    """Join lists, arrays, tensors, TensorDicts and types with a `concat` class method.

    Anything else, such as a number from each worker, stays a list in rank order.
    """
    first = parts[0]
    if not hasattr(first, "__len__") or getattr(first, "shape", None) == ():
        return list(parts)
    # What a worker makes of no rows may have another dtype, or lack fields.
    filled = [part for part in parts if part is not None and len(part)] or [first]
    if isinstance(first, list | tuple):
        return list(itertools.chain.from_iterable(filled))
    if isinstance(first, np.ndarray):
        return np.concatenate(filled)
    if hasattr(first, "__torch_function__"):
        return sys.modules["torch"].cat(filled)
    return type(first).concat(filled) if hasattr(first, "concat") else list(parts)
