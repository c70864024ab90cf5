"""Digests of classes and functions that have no source file, such as those in a notebook's cells.

They are read from the live objects: the compiled code, its constants, and the variables that it
uses. For code in files, `modules.py` digests the source instead.
"""

import contextlib
import dis
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

_MAIN = "__main__"
_KEPT_BY_PYTHON = {
    "__dict__",
    "__weakref__",
    "__module__",
    "__doc__",
    "__firstlineno__",
    "__slotnames__",
    "__annotations__",
    "__static_attributes__",
    "_abc_impl",
}
"""The attributes that Python itself puts into a class, which are left out of its digests."""
_TYPE_MEMBER = "(its kind)"
"""The member under which an object's type, or a class's bases, get a digest. Runs store it."""
_DEEPEST = 24
"""How many levels of nested objects a description follows."""
_MOST_MEMBERS = 1000
"""A larger dict gets one digest as a whole, and not one for each key."""


def is_in_a_notebook() -> bool:
    """Whether the main module has no file, as in Jupyter and in Python's own prompt."""
    file = getattr(sys.modules[_MAIN], "__file__", None)
    return file in (None, "<stdin>")


def changed_definitions(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    """The names whose digests differ, and the members that a class or a dict has gained or lost."""
    shared = before.keys() & after.keys()
    changed = {name for name in shared if before[name] != after[name]}
    for name in before.keys() ^ after.keys():
        container = name.rpartition(".")[0]
        if f"{container}.{_TYPE_MEMBER}" in shared:
            changed.add(name)
    return {name for name in changed if name.startswith(f"{_MAIN}:")}


class Definitions:
    """Collects a digest for each of a notebook's names that the given objects depend on.

    Each member of a class, a dict or a plain object gets a digest of its own, as NAME.MEMBER,
    since the code may count in one of them as it runs.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.modules: set[str] = set()
        """The modules that those definitions use."""

    def add(self, name: str, value: Any) -> None:
        """Record a digest of `value` under `name`, and of the notebook's names that it uses."""
        if name in self.digests:
            return
        self.digests[name] = ""  # A definition may refer to itself.
        if _is_small_dict_of_names(value):
            self._add_members(name, dict, value)
        elif _is_plain_object(value):
            self._add_members(name, type(value), vars(value))
        else:
            description = repr(self._describe(value, ()))
            self.digests[name] = hashlib.sha256(description.encode()).hexdigest()[:16]

    def _add_members(self, name: str, value_type: object, members: Mapping[str, Any]) -> None:
        self.add(f"{name}.{_TYPE_MEMBER}", value_type)
        for member, value in list(members.items()):
            self.add(f"{name}.{member.replace('.', '_')}", value)

    def _describe(self, value: Any, parents: tuple[int, ...]) -> object:
        """Plain values that change if and only if `value` does, in this process or another.

        `parents` are the ids of the objects that led here.
        """
        if value is None or type(value) in (bool, int, float, complex, str):
            return value
        if type(value) is bytes:
            return hashlib.sha256(value).hexdigest()
        if id(value) in parents or len(parents) > _DEEPEST:
            return None
        describe = functools.partial(self._describe, parents=(*parents, id(value)))
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, type | types.FunctionType):
            return describe(self._definition(value))
        if type(value) in (list, tuple):
            return [describe(item) for item in value]
        if type(value) in (set, frozenset):
            return sorted(repr(describe(item)) for item in value)
        return describe(_parts_of(value))

    def _definition(self, value: type | types.FunctionType) -> object:
        """What a class or a function consists of. The names that it uses are added."""
        name = f"{value.__module__}:{value.__qualname__}"
        if value.__module__ != _MAIN:
            self.modules.add(value.__module__ or "")
            return name
        if isinstance(value, type):
            if f"{name}.{_TYPE_MEMBER}" not in self.digests:
                members = {
                    attribute: member
                    for attribute, member in vars(value).items()
                    if attribute not in _KEPT_BY_PYTHON
                }
                self._add_members(name, value.__bases__, members)
            return name
        for variable in _global_names(value.__code__):
            if variable in value.__globals__:
                self.add(f"{_MAIN}:{variable}", value.__globals__[variable])
        return (value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value))


def _is_small_dict_of_names(value: object) -> bool:
    if type(value) is not dict or len(value) > _MOST_MEMBERS:
        return False
    return all(type(key) is str for key in value)


def _is_plain_object(value: object) -> bool:
    """Whether `value` is of a notebook's own class, and has all its state in attributes."""
    value_type = type(value)
    if value_type.__module__ != _MAIN or value_type.__bases__ != (object,):
        return False
    return hasattr(value, "__dict__")


def _parts_of(value: Any) -> object:
    """Simpler values that together say what `value` is."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return value.func
    if type(value) is dict:
        return list(value.items())
    attributes = getattr(value, "__dict__", {})
    for wrapped in ("__wrapped__", "py_func", "pyfunc"):  # By functools, Numba or np.vectorize.
        if wrapped in attributes:
            return attributes[wrapped]
    if type(value).__module__.startswith("gymnasium.spaces"):
        return repr(value)  # Without its random generator, which sampling changes.
    try:
        if hasattr(type(value), "detach"):  # A tensor's pickle holds its address.
            return value.detach().cpu().numpy()
        recipe = value.__reduce_ex__(2)  # What pickle would store of it.
        if isinstance(recipe, str):
            return recipe
        return [list(part) if isinstance(part, Iterator) else part for part in recipe]
    except Exception:  # Such as an open file.
        return type(value).__name__


def _global_names(code: types.CodeType) -> Iterator[str]:
    """The global variables that `code` reads, also in the functions nested in it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _closure(function: types.FunctionType) -> Iterator[object]:
    """The values of the enclosing functions' variables that `function` uses."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
