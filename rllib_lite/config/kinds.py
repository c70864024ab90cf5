"""The three kinds of setting, which say what a change of a setting means for a stored run.

A run's identity, its cache keys and the changes that it refuses all derive from the kinds. A field
is defining unless it, or its section, is annotated with `Steering` or `Operating`.
"""

from enum import StrEnum
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

T = TypeVar("T")


class Kind(StrEnum):
    """What a change of a setting means for a run that has begun."""

    DEFINING = "defining"
    """A change of the setting makes another run."""
    STEERING = "steering"
    """The setting affects the result, but stored weights and batches keep their meaning when it
    changes."""
    OPERATING = "operating"
    """The setting says where, for how long and with what care a run goes on. At most it alters
    rounding."""


Steering = Annotated[T, Kind.STEERING]
Operating = Annotated[T, Kind.OPERATING]


def kind_of(field: FieldInfo) -> Kind:
    """Return the kind that `field` itself is annotated with, whatever its section's is."""
    for annotation in field.metadata:
        if isinstance(annotation, Kind):
            return annotation
    return Kind.DEFINING


def operating(section: BaseModel) -> dict[str, Any]:
    """Return the operating settings of `section`, in the form of `model_dump`'s `exclude`."""
    excluded: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if kind_of(field) == Kind.OPERATING:
            excluded[name] = True
        elif isinstance(value, BaseModel):
            excluded[name] = operating(value)
    return excluded


def kind_at(section: BaseModel, key: str) -> Kind:
    """The kind of the setting that a dotted `key` names, or names a part of."""
    name, _, inner_key = key.partition(".")
    field = type(section).model_fields.get(name)
    if not field:
        return Kind.DEFINING
    kind = kind_of(field)
    value = getattr(section, name)
    if kind == Kind.DEFINING and inner_key and isinstance(value, BaseModel):
        return kind_at(value, inner_key)
    return kind
