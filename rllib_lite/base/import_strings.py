"""`module:name` strings, by which a config names the user's own code."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rllib_lite.errors import FAILURES, InputError, did_you_mean, own_traceback


def is_import_string(text: str) -> bool:
    module, colon, name = text.partition(":")
    return bool(colon) and all(part.isidentifier() for part in f"{module}.{name}".split("."))


def look_in_working_directory() -> str:
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.insert(0, here)
    importlib.invalidate_caches()
    return here


def import_module(name: str, key: str) -> Any:
    """Import `name`, looking in the working directory too. `key` is the setting that named it."""
    here = look_in_working_directory()
    try:
        return importlib.import_module(name)
    except FAILURES as error:
        raise InputError(
            f"{key} names the module {name}, which cannot be imported from {here}: "
            + own_traceback(error).replace("Traceback (most", "\nTraceback (most", 1)
        ) from error


def import_callable(text: str, key: str) -> Callable[..., Any]:
    """The function or class that `text` names."""
    module, _, path = text.partition(":")
    found = import_module(module, key)
    for name in path.split("."):
        if not hasattr(found, name):
            raise InputError(
                f"{key} is {text}, but {module} has no {name}.{did_you_mean(name, dir(found))}"
            )
        found = getattr(found, name)
    if not callable(found):
        raise InputError(f"{key} is {text}, a {type(found).__name__}; name a function or a class")
    return found


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise InputError(
            f"this needs {' and '.join(missing)}, of the extra {extra}; in a clone of rllib-lite, "
            f"run pip install '.[{extra}]'"
        )
