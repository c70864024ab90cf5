"""The three kinds of setting. Identity, refusals and cache keys all derive from a field's kind.

A field is defining unless its type says otherwise, or that of its section.
"""

from enum import StrEnum
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

T = TypeVar("T")


class Kind(StrEnum):
    DEFINING = "defining"
    """A change makes another run."""
    STEERING = "steering"
    """It enters into the result, but stored weights and batches keep their meaning under it."""
    OPERATING = "operating"
    """It says where, for how long and with what care a run goes on, and at most alters rounding."""


Steering = Annotated[T, Kind.STEERING]
Operating = Annotated[T, Kind.OPERATING]


def kind_of(field: FieldInfo) -> Kind:
    return next((mark for mark in field.metadata if isinstance(mark, Kind)), Kind.DEFINING)


def operating(section: BaseModel) -> dict[str, Any]:
    """The operating settings of `section`, in the form that `model_dump` excludes."""
    found: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        if kind_of(field) == Kind.OPERATING:
            found[name] = True
        elif isinstance(inner := getattr(section, name), BaseModel):
            found[name] = operating(inner)
    return found


def kind_at(section: BaseModel, key: str) -> Kind:
    """The kind of the setting that a dotted `key` names, or names a part of."""
    name, _, rest = key.partition(".")
    if not (field := type(section).model_fields.get(name)):
        return Kind.DEFINING
    if kind_of(field) == Kind.DEFINING and rest and isinstance(getattr(section, name), BaseModel):
        return kind_at(getattr(section, name), rest)
    return kind_of(field)
