"""Importing the user's code, which a config names by `module:name` strings, and our extras."""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rllib_lite.errors import FAILURES, InputError, did_you_mean, own_traceback

_CHANGING_IMPORT_PATH = threading.Lock()
"""A sweep opens runs in threads, and `invalidate_caches` raises KeyError if two are in it."""


def is_import_string(text: str) -> bool:
    """Whether `text` has the form `package.module:name`. Nothing is imported."""
    module, colon, name = text.partition(":")
    if not colon:
        return False
    return all(part.isidentifier() for part in f"{module}.{name}".split("."))


def look_in_working_directory() -> str:
    """Make modules in the working directory importable, and return that directory."""
    directory = str(Path.cwd())
    with _CHANGING_IMPORT_PATH:
        if directory not in sys.path:
            sys.path.insert(0, directory)
        importlib.invalidate_caches()
    return directory


def import_module(name: str, key: str) -> Any:
    """Import `name`, looking in the working directory too. `key` is the setting that named it."""
    directory = look_in_working_directory()
    try:
        return importlib.import_module(name)
    except FAILURES as error:
        cause = own_traceback(error).replace("Traceback (most", "\nTraceback (most", 1)
        raise InputError(
            f"{key} names the module {name}, which cannot be imported from {directory}: {cause}"
        ) from error


def import_callable(text: str, key: str) -> Callable[..., Any]:
    """Import the function or class that `text` names. `key` is the setting that holds `text`."""
    module, _, path = text.partition(":")
    target = import_module(module, key)
    for name in path.split("."):
        if not hasattr(target, name):
            # The file tells the user if another module of that name has been found first.
            advice = did_you_mean(name, dir(target)) or _origin_of(module)
            raise InputError(f"{key} is {text}, but {module} has no {name}.{advice}")
        target = getattr(target, name)
    if not callable(target):
        raise InputError(f"{key} is {text}, a {type(target).__name__}; name a function or a class")
    return target


def _origin_of(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None)
    return f" That module was imported from {file}." if file else ""


def require_extra(extra: str, *modules: str) -> None:
    """Raise an InputError that says to install the pip extra `extra`, if a module is missing."""
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    if missing:
        raise InputError(
            f"this needs {' and '.join(missing)}, of the extra {extra}; in a clone of rllib-lite, "
            f"run pip install '.[{extra}]'"
        )
