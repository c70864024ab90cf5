"""The files of the user's own code that a run depends on, found without running any of it."""

import ast
import contextlib
import hashlib
import importlib.util
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from rllib_lite.base.import_strings import look_in_working_directory

_NOT_THEIRS = {"rllib_lite", "gymnasium", *sys.stdlib_module_names} - {"__main__"}
_INSTALLED = {"site-packages", "dist-packages"}
SHIPPED = ".rllib-lite-code"
"""Marks the folder in which a cluster's nodes get it."""
_MOST_SHIPPED_BYTES = 50 * 2**20


class SourceFile(NamedTuple):
    path: Path
    digest: str


Code = dict[str, SourceFile]
"""By module, so that a project can move."""


def code_of(modules: Iterable[str], used: Iterable[str] = ()) -> Code:
    """`modules`, and all that they import, at any depth, from outside the installed packages.

    The modules that are `used` count like imported ones.
    """
    look_in_working_directory()
    named, found = set(modules), dict[str, SourceFile]()
    seen = named | set(filter(None, used))
    waiting = sorted(seen)
    for name in waiting:
        if not (spec := _find(name)) or not spec.has_location:
            continue
        path = Path(str(spec.origin))
        is_installed = not _INSTALLED.isdisjoint(path.parts)
        if (is_installed and name not in named) or not path.is_file():
            continue
        source = path.read_bytes()
        found[name] = SourceFile(path, _digest(source))
        new = set() if is_installed else set(_imports(source, spec.parent or "")) - seen
        waiting += sorted(new)
        seen |= new
    return found


def digests_of(code: Code) -> dict[str, str]:
    return {name: file.digest for name, file in sorted(code.items())}


def imported_by(script: Path) -> list[str]:
    """Every name that may be a module which the file `script` imports."""
    try:
        return list(_imports(script.read_bytes(), ""))
    except OSError:
        return []


def is_unchanged(code: Code) -> bool:
    """Whether this machine has the same files at the same paths."""
    with contextlib.suppress(OSError):
        return all(_digest(own.path.read_bytes()) == own.digest for own in code.values())
    return False


def pack(code: Code, folder: Path) -> bool:
    """Copy what is not installed, with all of each package. Returns whether there was any."""
    tops = {}
    for name, (path, _) in code.items():
        if name != "__main__" and _INSTALLED.isdisjoint(path.parts):
            depth = name.count(".") + (path.stem == "__init__")
            top = path.parents[depth - 1] if depth else path
            tops[top.name] = top
    for top in tops.values():
        every = [own for own in top.rglob("*") if own.is_file()] if top.is_dir() else [top]
        files = [
            own
            for own in every
            if not any(part.startswith((".", "__pycache__")) for part in own.relative_to(top).parts)
        ]
        is_large = sum(own.stat().st_size for own in files) > _MOST_SHIPPED_BYTES
        for file in (own for own in files if own.suffix == ".py" or not is_large):
            (target := folder / file.relative_to(top.parent)).parent.mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(file, target)
    (folder / SHIPPED).touch()
    return bool(tops)


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def _find(name: str) -> ModuleSpec | None:
    top, *rest = name.split(".")
    if top == "__main__":  # A script that registers its environment. A notebook has no file.
        script = getattr(sys.modules[top], "__file__", None)
        return importlib.util.spec_from_file_location(top, script) if script else None
    try:
        spec = None if top in _NOT_THEIRS else importlib.util.find_spec(top)
    except (ValueError, ImportError):
        return None
    for part in rest:  # `find_spec` would import the packages on the way.
        folders = spec and spec.submodule_search_locations
        found = PathFinder.find_spec(part, list(folders)) if folders else None
        if spec and found:
            found.name = f"{spec.name}.{part}"
        spec = found
    return spec


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module which `source` imports, also inside a function."""
    nodes: Iterable[ast.AST] = ()
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        nodes = ast.walk(ast.parse(source))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
