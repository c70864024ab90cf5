"""Digests of classes and functions that have no source file, as those of a notebook's cells.

They are read from the live objects: compiled code, constants, and the variables that it uses.
"""

import contextlib
import dis
import functools
import hashlib
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

_MAIN = "__main__"
_KEPT_BY_PYTHON = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__"}
_KEPT_BY_PYTHON |= {"__slotnames__", "__annotations__", "__static_attributes__", "_abc_impl"}
_DEEPEST = 20


def is_in_a_notebook() -> bool:
    """Whether the main module has no file, as in Jupyter and in Python's own prompt."""
    file = getattr(sys.modules[_MAIN], "__file__", None)
    return file in (None, "<stdin>")


class Definitions:
    """Collects a digest for each of a notebook's names that the given objects depend on."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.modules: set[str] = set()
        """The modules that those definitions use."""
        self._described: set[int] = set()

    def add(self, name: str, value: object) -> None:
        if name not in self.digests:
            self.digests[name] = ""  # A definition may refer to itself.
            description = repr(self._describe(value, _DEEPEST))
            self.digests[name] = hashlib.sha256(description.encode()).hexdigest()[:16]

    def _describe(self, value: Any, depth: int) -> object:
        """Plain values that change if and only if `value` does, in this process or another."""
        if value is None or isinstance(value, bool | int | float | complex | str | bytes):
            return value
        if depth == 0:
            return None
        describe = functools.partial(self._describe, depth=depth - 1)
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, type | types.FunctionType):
            return self._describe_definition(value, depth)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, describe(value.co_consts)
        if isinstance(value, staticmethod | classmethod | types.MethodType):
            return describe(value.__func__)
        if isinstance(value, property):
            return describe((value.fget, value.fset))
        if isinstance(value, functools.partial):
            return describe((value.func, value.args, value.keywords))
        if isinstance(value, functools.cached_property):
            return describe(value.func)
        if type(value) is dict:
            return [describe(item) for item in value.items()]
        if type(value) in (list, tuple):
            return [describe(item) for item in value]
        if type(value) in (set, frozenset):
            return sorted(repr(describe(item)) for item in value)
        return self._describe_object(value, depth)

    def _describe_object(self, value: Any, depth: int) -> object:
        kind = type(value)
        attributes = getattr(value, "__dict__", {})
        for wrapped in ("__wrapped__", "py_func"):  # A function under functools.cache or Numba.
            if wrapped in attributes:
                return self._describe(attributes[wrapped], depth - 1)
        if kind.__module__ == _MAIN:
            return self._describe((kind, dict(attributes)), depth - 1)
        if kind.__module__.startswith("gymnasium.spaces"):
            return repr(value)  # Without its random generator, which sampling changes.
        with contextlib.suppress(Exception):  # Arrays and tables, but no open files.
            return hashlib.sha256(pickle.dumps(value)).hexdigest()
        return kind.__name__

    def _describe_definition(self, value: type | types.FunctionType, depth: int) -> object:
        name = f"{value.__module__}:{value.__qualname__}"
        if value.__module__ != _MAIN:
            self.modules.add(value.__module__ or "")
            return name
        if isinstance(value, type):
            self._add_class(name, value)
            return name
        for variable in _global_names(value.__code__):
            if variable in value.__globals__:
                self.add(f"{_MAIN}:{variable}", value.__globals__[variable])
        parts = (value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value))
        return self._describe(parts, depth - 1)

    def _add_class(self, name: str, kind: type) -> None:
        """Each attribute gets a digest of its own, since the class may count in one as it runs."""
        if id(kind) in self._described:
            return
        self._described.add(id(kind))
        attributes: Mapping[str, Any] = vars(kind)
        names = sorted(attributes.keys() - _KEPT_BY_PYTHON)
        for attribute in names:
            self.add(f"{name}.{attribute}", attributes[attribute])
        methods = [attribute for attribute in names if hasattr(attributes[attribute], "__get__")]
        self.add(f"{name} (its bases and methods)", (kind.__bases__, methods))


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _closure(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
