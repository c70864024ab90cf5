"""Pydantic's findings, put as the key, the value found and the way out."""

import json
from collections.abc import Iterator, Mapping
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from rllib_lite.errors import did_you_mean

_WAYS_OUT = {
    "greater_than": "give more than {gt:g}",
    "greater_than_equal": "give {ge:g} or more",
    "less_than": "give less than {lt:g}",
    "less_than_equal": "give {le:,} or less",
    "literal_error": "give {expected}",
    "int_parsing": "give a whole number",
    "int_type": "give a whole number",
    "int_from_float": "give a whole number",
    "float_parsing": "give a number, with a point for decimals",
    "float_type": "give a number",
    "finite_number": "give a finite number",
    "bool_parsing": "give true or false",
    "bool_type": "give true or false",
    "string_type": "give text, in quotes if it looks like a number",
    "string_too_short": "give some text",
    "string_pattern_mismatch": "use up to 80 letters, digits, dots, dashes and underscores",
    "tuple_type": "give a list in brackets, with commas between its entries",
    "too_long": "give at most {max_length} entries",
    "dict_type": "give keys with values",
    "model_type": "it is a section, so set the keys inside it",
}


Sections = Mapping[str, type[BaseModel]]
"""The classes of those sections whose class depends on their contents, by key."""


def walk_fields(
    model: type[BaseModel], prefix: str = "", sections: Sections | None = None
) -> Iterator[tuple[str, FieldInfo]]:
    """Every field below `model`, sections included, by its dotted key."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        chosen = (sections or {}).get(name)
        for kind in (chosen, type(field.default), field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from walk_fields(kind, f"{prefix}{name}.")
                break


def explain(
    error: ValidationError,
    model: type[BaseModel],
    whole: str = "A config",
    sections: Sections | None = None,
) -> str:
    """One line for each thing that is wrong."""
    fields = dict(walk_fields(model, sections=sections))
    return "\n".join(_line(details, fields, whole) for details in error.errors())


def _line(details: ErrorDetails, fields: dict[str, FieldInfo], whole: str) -> str:
    key = ".".join(map(str, details["loc"]))
    kind, value, context = details["type"], details["input"], details.get("ctx", {})
    if kind in ("extra_forbidden", "invalid_key"):
        return f"{key} is not a setting.{_nearest_key(key, value, fields, whole)}"
    if kind == "missing":
        key = "env.id" if key == "env" else key
        return f"{key} is missing. {(key in fields and fields[key].description) or ''}".rstrip()
    if kind == "value_error" and isinstance(value, dict):
        return str(context["error"])
    if kind == "value_error":
        way_out = str(context["error"])
    elif kind in _WAYS_OUT:
        bounds = {name: _plain(bound) for name, bound in context.items()}
        way_out = _WAYS_OUT[kind].format(**bounds)
    else:
        way_out = details["msg"]
    if key.endswith("kwargs"):  # What was meant for the user's code may hold a credential.
        return f"{key} is a {type(value).__name__}; {way_out}"
    return f"{key} is {json.dumps(value, default=str, ensure_ascii=False)[:80]}; {way_out}"


def _plain(bound: object) -> object:
    """1 for 1.0."""
    return int(bound) if isinstance(bound, float) and bound.is_integer() else bound


def _nearest_key(key: str, value: object, fields: dict[str, FieldInfo], whole: str) -> str:
    section, _, last = key.rpartition(".")
    if elsewhere := [known for known in fields if known.endswith(f".{last}") or known == last]:
        return f" Did you mean {' or '.join(elsewhere)}?"
    siblings = [known.rpartition(".")[2] for known in fields if known.rpartition(".")[0] == section]
    if hint := did_you_mean(last, siblings):
        return hint.replace("mean ", f"mean {section}.") if section else hint
    inner = f"{key}.{next(iter(value))}" if isinstance(value, dict) and value else key
    return did_you_mean(inner, fields) or f" {section or whole} takes {', '.join(siblings)}."
