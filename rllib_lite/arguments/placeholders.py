"""Finding the arguments of the user's code in a config, and filling in their placeholders.

`${secret:NAME}` stands for the environment variable NAME, and `${literal:TEXT}` for TEXT.
A config keeps the placeholders. `resolved` fills them in where the user's code is called.

The functions here work on settings as JSON: what `Config.model_dump(mode="json")` gives.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rllib_lite.base.import_strings import is_import_string
from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import hide

Key = tuple[str | int, ...]
"""The names and list positions that lead to a value, such as ("env", "kwargs", "api_key")."""
Settings = Mapping[str, Any]

SECRET = re.compile(r"\$\{secret:([A-Za-z_][A-Za-z0-9_]*)\}")
LITERAL = re.compile(r"\$\{literal:(.*)\}", re.DOTALL)
_ANY_SECRET = "${secret}"


def dotted(key: Key) -> str:
    """`key` as a user writes it, such as env.kwargs.api_key."""
    return ".".join(map(str, key))


def texts_in(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """Every text inside the lists and mappings of `value`, with its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from texts_in(item, (*key, name))
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from texts_in(item, (*key, position))


def map_texts(value: Any, change: Callable[[Key, str], str], key: Key = ()) -> Any:
    """A copy of `value` in which each text is replaced by `change(key, text)`."""
    if type(value) is str:
        return change(key, value)
    if type(value) is dict:
        return {name: map_texts(item, change, (*key, name)) for name, item in value.items()}
    if type(value) in (list, tuple):
        items = [map_texts(item, change, (*key, position)) for position, item in enumerate(value)]
        return type(value)(items)
    return value


def is_argument(key: Key, settings: Settings) -> bool:
    """Whether the value at `key` goes to the user's environment, wrapper, model or algorithm."""
    match key:
        case ("env", "kwargs", *_) | ("env", "wrappers", _, "kwargs", *_):
            return True
        case ("evaluation", "env", *rest):
            return is_argument(("env", *rest), settings)
        case ("model", "kwargs", *_):
            return True
        case ("algorithm", name, *_):
            return name != "type" and is_import_string(settings["algorithm"].get("type", ""))
    return False


def arguments_in(settings: Settings) -> dict[Key, str]:
    """Every text among the arguments of the user's code, by its key."""
    return {key: text for key, text in texts_in(settings) if is_argument(key, settings)}


def map_arguments(settings: Settings, change: Callable[[Key, str], str]) -> dict[str, Any]:
    """A copy of `settings` in which each text argument is replaced by `change(key, text)`."""

    def change_if_argument(key: Key, text: str) -> str:
        return change(key, text) if is_argument(key, settings) else text

    return map_texts(dict(settings), change_if_argument)


def resolved(arguments: Any) -> Any:
    """A copy of `arguments` as the user's code is to get them, with placeholders filled in."""

    def fill_in(key: Key, text: str) -> str:
        literal = LITERAL.fullmatch(text)
        if literal:
            return literal[1]
        return SECRET.sub(lambda secret: read_secret(secret[1]), text)

    return map_texts(arguments, fill_in)


def read_secret(name: str) -> str:
    """The value of the environment variable `name`, which is masked in all output from now on."""
    value = os.environ.get(name)
    if not value:
        raise InputError(
            f"the config has ${{secret:{name}}}, but the environment variable {name} is not set. "
            "Set it where the command runs, and on each node of a cluster"
        )
    hide(value)
    return value


def secret_names(settings: Settings) -> list[str]:
    """The environment variables that the `${secret:NAME}` arguments read."""
    names: set[str] = set()
    for text in arguments_in(settings).values():
        if not LITERAL.fullmatch(text):
            names.update(SECRET.findall(text))
    return sorted(names)


def comparable(settings: Settings) -> dict[str, Any]:
    """`settings` as a run's identity sees them: all secrets are alike, and a literal is text."""

    def normalize(key: Key, text: str) -> str:
        literal = LITERAL.fullmatch(text)
        return literal[1] if literal else SECRET.sub(_ANY_SECRET, text)

    return map_arguments(settings, normalize)


def with_placeholders_of(stored: Settings, current: Settings) -> dict[str, Any]:
    """`stored`, with the placeholders that `current` has put in place of its text.

    So a run stays the same run when its key is replaced by `${secret:NAME}`, or NAME changes.
    """
    replacements = arguments_in(current)

    def replace(key: Key, text: str) -> str:
        replacement = replacements.get(key, text)
        return replacement if _stands_for(replacement, text) else text

    return map_arguments(stored, replace)


def _stands_for(template: str, text: str) -> bool:
    """Whether filling in the placeholders of `template` could give `text`."""
    literal = LITERAL.fullmatch(template)
    if literal:
        return literal[1] == text
    fixed_parts = SECRET.split(template)[::2]  # The odd places hold the secrets' names.
    pattern = ".+".join(re.escape(part) for part in fixed_parts)
    return bool(re.fullmatch(pattern, text, re.DOTALL))
