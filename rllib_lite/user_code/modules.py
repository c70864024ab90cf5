"""The source files of the user's own code that a run depends on, found without running any of it.

Imports are followed by parsing. The files' digests show whether the code has changed, and `pack`
copies the files for the nodes of a cluster.
"""

import ast
import contextlib
import hashlib
import importlib.util
import shutil
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from rllib_lite.base.import_strings import look_in_working_directory
from rllib_lite.base.python_text import parse_statements

_NOT_USER_CODE = {"rllib_lite", "gymnasium", *sys.stdlib_module_names} - {"__main__"}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
SHIPPED = ".rllib-lite-code"
"""An empty file that marks the folder in which a cluster's nodes get the user's code."""
_MOST_SHIPPED_BYTES = 50 * 2**20
"""If a package is larger than this, only its .py files are sent to a cluster."""


class SourceFile(NamedTuple):
    """The file of one module, and a short digest of its contents."""

    path: Path
    digest: str


Code = dict[str, SourceFile]
"""Source files by the name of their module and not by path, so that a project can move."""


def code_of(modules: Iterable[str], used: Iterable[str] = ()) -> Code:
    """The files of `modules`, and of all that they import from outside the installed packages.

    Args:
        modules: The modules that the user names. These count even if they are installed.
        used: Further modules, which count like imported ones.
    """
    look_in_working_directory()
    named_modules = set(modules)
    seen = named_modules | {name for name in used if name}
    waiting = deque(sorted(seen))
    code: Code = {}
    while waiting:
        name = waiting.popleft()
        spec = _find(name)
        if not spec or not spec.has_location:
            continue
        path = Path(str(spec.origin))
        is_installed = _is_installed(path)
        if (is_installed and name not in named_modules) or not path.is_file():
            continue
        source = path.read_bytes()
        code[name] = SourceFile(path, _digest(source))
        if not is_installed:
            new_imports = set(_imports(source, spec.parent or "")) - seen
            waiting.extend(sorted(new_imports))
            seen |= new_imports
    return code


def digests_of(code: Code) -> dict[str, str]:
    """The digest of each module, sorted by name."""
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
        return all(_digest(file.path.read_bytes()) == file.digest for file in code.values())
    return False


def pack(code: Code, folder: Path) -> bool:
    """Copy the packages that are not installed to `folder`. Returns whether there were any."""
    top_levels = {}
    for name, source_file in code.items():
        if name != "__main__" and not _is_installed(source_file.path):
            top_level = _top_level_of(name, source_file.path)
            top_levels[top_level.name] = top_level
    for top_level in top_levels.values():
        for file in _files_to_ship(top_level):
            target = folder / file.relative_to(top_level.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    (folder / SHIPPED).touch()
    return bool(top_levels)


def _top_level_of(module: str, path: Path) -> Path:
    """The folder of the outermost package of `module`, or its file `path` if it is in none."""
    depth = module.count(".")
    if path.stem == "__init__":
        depth += 1
    return path.parents[depth - 1] if depth else path


def _files_to_ship(top_level: Path) -> list[Path]:
    """A module's file, or a package's files without hidden ones and bytecode."""
    if top_level.is_dir():
        candidates = [path for path in top_level.rglob("*") if path.is_file()]
    else:
        candidates = [top_level]
    files = []
    for file in candidates:
        parts = file.relative_to(top_level).parts
        if not any(part.startswith((".", "__pycache__")) for part in parts):
            files.append(file)
    if sum(file.stat().st_size for file in files) > _MOST_SHIPPED_BYTES:
        return [file for file in files if file.suffix == ".py"]
    return files


def _is_installed(path: Path) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(path.parts)


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def _find(name: str) -> ModuleSpec | None:
    """The spec of the module `name`, found without importing it. None if it is not the user's."""
    top, *rest = name.split(".")
    if top == "__main__":  # A script that registers its environment. A notebook has no file.
        script = getattr(sys.modules[top], "__file__", None)
        return importlib.util.spec_from_file_location(top, script) if script else None
    if top in _NOT_USER_CODE:
        return None
    try:
        spec = importlib.util.find_spec(top)
    except (ValueError, ImportError):
        return None
    for part in rest:  # `find_spec` would import the packages on the way.
        if not spec or not spec.submodule_search_locations:
            return None
        submodule = PathFinder.find_spec(part, list(spec.submodule_search_locations))
        if submodule:
            submodule.name = f"{spec.name}.{part}"
        spec = submodule
    return spec


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module which `source` imports, also inside a function."""
    nodes: Iterable[ast.AST] = ()
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        nodes = ast.walk(parse_statements(source))
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                relative_name = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative_name, package)
                yield module
                for alias in node.names:
                    yield f"{module}.{alias.name}"
