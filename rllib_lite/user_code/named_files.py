"""The data files and folders that the arguments of the user's code name, and their digests.

A run records these so that it notices when its data changes. Any text argument may be a path. Where
one leads nowhere, that is recorded too, since the file may appear.
"""

import fnmatch
import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rllib_lite.arguments.placeholders import LITERAL, SECRET, Key, Settings, arguments_in, dotted
from rllib_lite.base.file_digests import file_digests
from rllib_lite.config import Config
from rllib_lite.errors import InputError

MOST_FILES = 1_000_000
"""A named path with more files than this is refused, since each file gets a digest."""
_SOURCE_FILE = re.compile(
    r".*\.(py|pyx|ipynb|sh|[cm]?js|ts|lua|[rR]|jl|c|cc|cpp|cu|h|hpp|rs|go|java)"
)
_NAMES_A_PLACE = re.compile(r"dir|path|folder|root|data", re.IGNORECASE)
"""Matches the settings under which a bare "." or "~" is taken for a path."""
_NOT_DATA = (
    ".*",
    "~$*",
    "__pycache__",
    "node_modules",
    "mlruns",
    "mlflow.db",
    "wandb",
    "nohup.out",
)
"""Names that are passed over inside a folder, since tools write there."""
_LONGEST_PATH = 4096

Listing = dict[str, dict[str, str]]
"""For each path as the config spells it, the digests of its files by their names inside it.

A path that is itself a file has the one name "".
"""


@dataclass(frozen=True)
class NamedPath:
    """A text in the config that may be the path of a file, a folder or a pattern of files."""

    text: str
    """The path as the config spells it."""
    setting: str
    """The dotted key of the setting that names it."""
    root: Path
    """The file or folder. For a pattern such as data/*.csv, the folder before the wildcard."""
    pattern: str = ""
    """The pattern below `root`, or empty if the path has no wildcard."""

    @property
    def is_for_evaluation(self) -> bool:
        """Whether only `evaluation.env` names it, so that training does not depend on it."""
        return self.setting.startswith("evaluation.")


def named_paths(config: Config) -> list[NamedPath]:
    """Every text among the arguments of the user's code that could be a path."""
    settings = config.model_dump(mode="json")
    texts = list(arguments_in(settings).items())
    # A mapping may go from paths to their weights, and a local language model is data too.
    texts += [(key, name) for key, name in _mapping_keys(settings) if "." in name or "/" in name]
    if config.base_model:
        texts.append((("language.model",), config.base_model))
    paths: dict[str, NamedPath] = {}
    # Evaluation's come last, so that a path which training names too counts as training's.
    for key, text in sorted(texts, key=_is_under_evaluation):
        path = _as_path(key, text)
        if path:
            paths.setdefault(text, path)
    return list(paths.values())


def list_files(paths: Iterable[NamedPath]) -> Listing:
    """The digests of all files at `paths`, as they are now."""
    listing: Listing = {}
    for path in paths:
        files: dict[str, str] = {}
        listing[path.text] = files
        with file_digests(path.text) as digests:
            for name in _names_at(path):
                try:
                    files[name] = digests.of(path.root / name)[:32]
                except OSError:
                    continue  # The user's code cannot read it either.
    return listing


def is_source_file(name: str) -> bool:
    """Whether `name` has the suffix of a programming language, and so is code and not data."""
    return bool(_SOURCE_FILE.fullmatch(name))


def joined(text: str, name: str) -> str:
    """The file `name` of the named path `text`, as one path for a message or a comparison."""
    if not name:
        return text
    folder, _ = _split_at_wildcard(text)
    return f"{folder.rstrip('/')}/{name}" if folder else name


def _is_under_evaluation(argument: tuple[Key, str]) -> bool:
    key, _ = argument
    return key[0] == "evaluation"


def _mapping_keys(settings: Settings) -> Iterator[tuple[Key, str]]:
    """The keys of each mapping in `env.kwargs` and `model.kwargs`, with that argument's key."""
    for section in ("env", "model"):
        for argument, value in settings[section]["kwargs"].items():
            if isinstance(value, dict):
                for name in value:
                    yield (section, "kwargs", argument), name


def _as_path(key: Key, text: str) -> NamedPath | None:
    """The path that the argument `text` may be, or None if it cannot be the user's data."""
    if not 0 < len(text) <= _LONGEST_PATH or not text.isprintable():
        return None
    if LITERAL.fullmatch(text) or SECRET.search(text):
        return None
    # A dot may as well be a decimal point.
    if not text.strip("./~*") and not _NAMES_A_PLACE.search(dotted(key)):
        return None
    location = re.sub(r"^(file://|sqlite:///)", "", text)
    folder, pattern = _split_at_wildcard(location)
    if os.path.lexists(location):
        folder = location
        pattern = ""
    root = Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111
    shared_by_all = ("/", os.path.expanduser("~"), tempfile.gettempdir())  # noqa: PTH111
    if not pattern and str(root) in map(os.path.realpath, shared_by_all):
        return None
    return NamedPath(text, dotted(key), root, pattern)


def _split_at_wildcard(text: str) -> tuple[str, str]:
    """Split data/*/a.csv into ("data/", "*/a.csv"). A text that is no pattern gives (text, "")."""
    match = re.fullmatch(r"([^*?[]*/)?([^/]*[*?[].*)", text)
    if not match:
        return text, ""
    folder = match[1] or ""
    has_suffix = re.search(r"\.\w+$", text)
    if not folder and not has_suffix:
        return text, ""
    return folder, match[2]


def _names_at(path: NamedPath) -> list[str]:
    """The sorted names of the files at `path`, relative to its root."""
    names: Iterable[str]
    if path.pattern:
        matches = glob.iglob(path.pattern, root_dir=path.root, recursive=True)  # noqa: PTH207
        names = (name for name in matches if (path.root / name).is_file())
    elif os.path.isfile(path.root):  # noqa: PTH113 - pathlib's raises on a name that is too long.
        return [""]
    elif os.path.isfile(path.root / "journal.jsonl") and (path.root / "checkpoints").is_dir():  # noqa: PTH113
        # Of another run, such as an opponent, only the weights count: evaluating it adds files.
        weights = path.root.glob("checkpoints/*/state.safetensors")
        names = (str(file.relative_to(path.root)) for file in weights)
    else:
        names = _walk(path.root)
    listed_names = []
    for name in names:
        listed_names.append(name)
        if len(listed_names) > MOST_FILES:
            raise InputError(
                f"{path.setting} names {path.text}, which holds more than the limit of "
                f"{MOST_FILES:,} files. Name a smaller folder, or write ${{literal:{path.text}}} "
                "to have changes in it go unnoticed"
            )
    return sorted(listed_names)


def _walk(root: Path) -> Iterator[str]:
    """The files below `root`, without virtual environments and our own runs, jobs and sweeps."""
    visited = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        real_folder = os.path.realpath(folder)
        is_nested = folder != str(root)
        is_run_or_venv = ".lock" in files or "pyvenv.cfg" in files
        if real_folder in visited or (is_nested and is_run_or_venv):
            folders.clear()
            continue
        visited.add(real_folder)
        folders[:] = sorted(filter(_may_be_data, folders))
        for name in filter(_may_be_data, files):
            file = Path(folder, name)
            if file.is_file():  # Reading a pipe or a device would never end.
                yield str(file.relative_to(root))


def _may_be_data(name: str) -> bool:
    return not any(fnmatch.fnmatchcase(name, pattern) for pattern in _NOT_DATA)
