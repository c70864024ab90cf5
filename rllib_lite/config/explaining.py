"""Turns pydantic's validation errors into messages for the user.

Each message names the setting, the value found and a way to correct it. An unknown key gets a
suggestion of the nearest real one.
"""

import json
from collections.abc import Iterator, Mapping
from typing import get_args, get_origin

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
"""The advice for each of pydantic's error types. The placeholders come from the error's context."""


Sections = Mapping[str, type[BaseModel]]
"""The class of each section whose class depends on its contents, such as `algorithm`, by key."""


def walk_fields(
    model: type[BaseModel], prefix: str = "", sections: Sections | None = None
) -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every setting and section below `model`.

    Args:
        model: The class whose fields are walked.
        prefix: Text to put before each key, with its final dot.
        sections: Classes to walk in place of those that the fields of `model` declare.
    """
    for name, field in model.model_fields.items():
        yield prefix + name, field
        chosen_class = sections.get(name) if sections else None
        for candidate in [chosen_class, type(field.default), *types_in(field.annotation)]:
            if isinstance(candidate, type) and issubclass(candidate, BaseModel):
                yield from walk_fields(candidate, f"{prefix}{name}.")
                break


def types_in(annotation: object) -> Iterator[object]:
    """`annotation` and all that it is made of, such as the section in `SomeSection | None`."""
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)


def explain(
    error: ValidationError,
    model: type[BaseModel],
    subject: str = "A config",
    sections: Sections | None = None,
) -> str:
    """Return a message with one line for each thing that is wrong.

    Args:
        error: What pydantic raised.
        model: The class that was validated.
        subject: What the message calls the top level, as in "A config takes ...".
        sections: The classes that sections were validated with, where those are not the declared
            ones.
    """
    fields = dict(walk_fields(model, sections=sections))
    return "\n".join(_line(details, fields, subject) for details in error.errors())


def _line(details: ErrorDetails, fields: dict[str, FieldInfo], subject: str) -> str:
    """Explain one validation error."""
    key = ".".join(str(part) for part in details["loc"])
    error_type = details["type"]
    value = details["input"]
    context = details.get("ctx", {})
    fields = _named_after_entry(fields, key)
    if error_type in ("extra_forbidden", "invalid_key"):
        return f"{key} is not a setting.{_suggestion(key, value, fields, subject)}"
    if error_type == "missing":
        if key == "env":
            key = "env.id"
        description = fields[key].description if key in fields else None
        return f"{key} is missing. {description or ''}".rstrip()
    if error_type == "value_error" and isinstance(value, dict):
        return str(context["error"])  # A check of a whole section names the keys itself.

    if error_type == "value_error":
        way_out = str(context["error"])
    elif error_type in _WAYS_OUT:
        bounds = {name: _int_if_whole(bound) for name, bound in context.items()}
        way_out = _WAYS_OUT[error_type].format(**bounds)
    else:
        way_out = details["msg"]
    if key.endswith("kwargs"):  # What was meant for the user's code may hold a credential.
        return f"{key} is a {type(value).__name__}; {way_out}"
    value_text = json.dumps(value, default=str, ensure_ascii=False)
    return f"{key} is {value_text[:80]}; {way_out}"


def _named_after_entry(fields: dict[str, FieldInfo], key: str) -> dict[str, FieldInfo]:
    """`fields`, with the entry's name in their keys if `key` lies in an entry of a list or a dict.

    So for the key `env.wrappers.0.kwargs`, the field `env.wrappers.id` becomes `env.wrappers.0.id`.
    """
    for name, field in fields.items():
        prefix = f"{name}."
        has_entries = any(get_origin(each) in (dict, tuple) for each in types_in(field.annotation))
        if has_entries and key.startswith(prefix):
            entry, _, _ = key.rpartition(".")
            return {
                f"{entry}.{each.removeprefix(prefix)}" if each.startswith(prefix) else each: value
                for each, value in fields.items()
            }
    return fields


def _int_if_whole(bound: object) -> object:
    """Turn 1.0 into 1, which reads better in a message."""
    if isinstance(bound, float) and bound.is_integer():
        return int(bound)
    return bound


def _suggestion(key: str, value: object, fields: dict[str, FieldInfo], subject: str) -> str:
    """A sentence, after a space, that suggests what was meant by the unknown `key`."""
    section, _, name = key.rpartition(".")
    in_other_sections = [field for field in fields if field.rpartition(".")[2] == name]
    if in_other_sections:
        return f" Did you mean {' or '.join(in_other_sections)}?"

    siblings = []
    for field in fields:
        field_section, _, field_name = field.rpartition(".")
        if field_section == section:
            siblings.append(field_name)
    hint = did_you_mean(name, siblings)
    if hint:
        return hint.replace("mean ", f"mean {section}.") if section else hint

    # An unknown section may be recognised by the first key inside it.
    full_key = key
    if isinstance(value, dict) and value:
        full_key = f"{key}.{next(iter(value))}"
    return did_you_mean(full_key, fields) or f" {section or subject} takes {', '.join(siblings)}."
