"""Finding out, without calling it, whether a user's function can set an alarm with `signal`.

Python lets only the main thread set a signal handler, so `envs/text/calls.py` keeps such a function
out of its threads. The scan follows what the function's bytecode refers to. It cannot see names
that are computed at run time, and it goes only a few calls deep into installed libraries.
"""

import contextlib
import dis
import functools
import importlib.util
import signal
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from rllib_lite.errors import FAILURES

_ALARM_SETTERS = (signal.signal, signal.alarm, signal.setitimer)
_SKIPPED_PACKAGES = sys.stdlib_module_names | {"torch", "transformers"}
"""Packages whose code is not followed. torch and transformers use signals in corners that ordinary
use stays out of, such as data loaders' workers and the prompt to trust remote code."""
_MOST_LIBRARY_DEPTH = 4
"""How many calls deep installed libraries are followed. math_verify's alarm is two deep."""
_MOST_FUNCTIONS = 500
"""How many functions a scan reads, which takes about a millisecond for each."""
_MOST_VALUES = 50_000
_MOST_CONTAINER_ITEMS = 100
"""A small dict or list may be a table of graders. A larger one is taken to be data."""
_IMPLICIT_ATTRIBUTES = frozenset(
    {"__call__", "__init__", "__post_init__", "__enter__", "__aenter__", "__wrapped__"}
)
"""Attributes that are used without the calling code naming them."""


class _Reference(NamedTuple):
    """A value that the scanned function can reach."""

    value: Any
    attributes: frozenset[str]
    """The attribute names in the code that refers to the value. Only these are looked up on it."""
    library_depth: int
    """How many functions of installed libraries lie on the way to the value."""


def can_set_alarm(function: object) -> bool:
    """Whether `function` can reach `signal.signal`, `signal.alarm` or `signal.setitimer`.

    Nothing is called, but modules that the user's code imports inside functions are imported.
    """
    queue = deque([_Reference(function, _IMPLICIT_ATTRIBUTES, library_depth=0)])
    visited: dict[object, _Reference] = {}  # Holds the values, so that no id is used again.
    functions_read = 0
    while queue and functions_read < _MOST_FUNCTIONS and len(visited) < _MOST_VALUES:
        reference = queue.popleft()
        if any(reference.value is setter for setter in _ALARM_SETTERS):
            return True
        key = _identity(reference)
        if key in visited:
            continue
        visited[key] = reference
        if type(reference.value) in (FunctionType, MethodType):
            functions_read += 1
        with contextlib.suppress(Exception):  # An odd object must not stop the run.
            for successor in _successors(reference):
                if successor.library_depth == 0:  # The user's code comes first in the budget.
                    queue.appendleft(successor)
                else:
                    queue.append(successor)
    return False


def _identity(reference: _Reference) -> object:
    """A key that is equal for references that lead to the same values."""
    value = reference.value
    if type(value) is FunctionType:
        return id(value)
    if type(value) is MethodType:
        return id(value.__func__), id(value.__self__)
    return id(value), reference.attributes


def _successors(reference: _Reference) -> Iterator[_Reference]:
    """The values that are one step further on from `reference`."""
    value = reference.value
    if type(value) is FunctionType:
        yield from _used_by(value, None, reference.library_depth)
    elif type(value) is MethodType and type(value.__func__) is FunctionType:
        yield from _used_by(value.__func__, value.__self__, reference.library_depth)
    else:
        for part in _parts_of(value, reference.attributes):
            yield reference._replace(value=part)


def _used_by(function: FunctionType, owner: object, library_depth: int) -> Iterator[_Reference]:
    """The globals, imports, closure and defaults of a function, and the `owner` of a method."""
    wrapped = vars(function).get("__wrapped__")
    if wrapped is not None:
        yield _Reference(_bound(wrapped, owner), _IMPLICIT_ATTRIBUTES, library_depth)

    # A decorator may have overwritten `__module__`, but not the globals.
    if _is_skipped(function.__globals__.get("__name__")):
        return
    may_import = library_depth == 0
    filename = function.__code__.co_filename
    if "site-packages" in filename or "dist-packages" in filename:
        library_depth += 1
    if library_depth > _MOST_LIBRARY_DEPTH:
        return

    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is still empty.
            values.append(_bound(cell.cell_contents, owner))

    attributes: set[str] = set()
    instructions = list(_instructions(function.__code__))
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            values.append(function.__globals__.get(name))
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(name)
        elif instruction.opname == "IMPORT_NAME":
            # The two instructions before it load the number of leading dots and the names.
            dots = "." * instructions[index - 2].argval
            from_names = instructions[index - 1].argval
            values.append(_imported(function, dots + name, from_names, may_import))

    if owner is not None:
        yield _Reference(owner, frozenset(attributes), library_depth)
    attribute_names = _IMPLICIT_ATTRIBUTES | attributes
    for value in values:
        if value is not None:
            yield _Reference(value, attribute_names, library_depth)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code`, and of the functions and classes that are defined inside it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname != "EXTENDED_ARG":
            yield instruction
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported(
    function: FunctionType, name: str, from_names: tuple[str, ...] | None, may_import: bool
) -> ModuleType | None:
    """The module that an import statement in `function` starts from. None if there is none.

    Without `may_import`, only modules that are already loaded count: libraries put imports inside
    functions because they are optional or slow.
    """
    try:
        name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        if may_import:
            return __import__(name, fromlist=from_names or ())
    except FAILURES:
        return None
    return sys.modules.get(name if from_names else name.partition(".")[0])


def _parts_of(value: Any, attributes: frozenset[str]) -> Iterator[Any]:
    """What a container, partial, module, class or instance holds. None of its code is run."""
    kind = type(value)  # `isinstance` would make a lazy proxy load its target.
    if kind in (dict, list, tuple):
        if len(value) <= _MOST_CONTAINER_ITEMS:
            yield from list(value.values() if kind is dict else value)
        return
    if issubclass(kind, functools.partial):
        yield from (value.func, value.args, value.keywords)
        return

    is_class = issubclass(kind, type)
    # Every base class counts, since an override may call `super()`.
    for base in value.__mro__ if is_class else kind.__mro__:
        if not _is_skipped(base.__module__):
            for name in sorted(attributes & vars(base).keys()):
                yield _bound(vars(base)[name], value)
    if not is_class and kind.__dictoffset__:
        namespace = object.__getattribute__(value, "__dict__")
        for name in sorted(attributes & namespace.keys()):
            yield namespace[name]


def _bound(member: Any, owner: object) -> Any:
    """`member` as a method of `owner` if it is a function, so that `self.other` is followed."""
    if type(member) in (staticmethod, classmethod):
        member = member.__func__
    elif type(member) is property:
        member = member.fget
    is_function = type(member) is FunctionType and member is not signal.signal
    return MethodType(member, owner) if is_function and owner is not None else member


def _is_skipped(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _SKIPPED_PACKAGES
