"""The files and folders that the arguments of the user's code name, and their digests.

Any text may be a path. Where one leads nowhere, that is recorded too, since the file may appear.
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
_SOURCE_FILE = re.compile(
    r".*\.(py|pyx|ipynb|sh|[cm]?js|ts|lua|[rR]|jl|c|cc|cpp|cu|h|hpp|rs|go|java)"
)
_NAMES_A_PLACE = re.compile(r"dir|path|folder|root|data", re.IGNORECASE)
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
    text: str
    """As the config spells it."""
    setting: str
    root: Path
    """The file or folder. For a pattern such as data/*.csv, the folder before the wildcard."""
    pattern: str = ""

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
    for key, text in sorted(texts, key=lambda pair: pair[0][0] == "evaluation"):
        path = _as_path(key, text)
        if path:
            paths.setdefault(text, path)
    return list(paths.values())


def list_files(paths: Iterable[NamedPath]) -> Listing:
    """The digests of all files at `paths`, as they are now."""
    listing: Listing = {}
    for path in paths:
        files = listing[path.text] = {}
        with file_digests(path.text) as digests:
            for name in _names_at(path):
                try:
                    files[name] = digests.of(path.root / name)[:32]
                except OSError:
                    continue  # The user's code cannot read it either.
    return listing


def is_source_file(name: str) -> bool:
    return bool(_SOURCE_FILE.fullmatch(name))


def joined(text: str, name: str) -> str:
    """The file `name` of the named path `text`, as one path for a message or a comparison."""
    if not name:
        return text
    folder, _ = _split_at_wildcard(text)
    return f"{folder.rstrip('/')}/{name}" if folder else name


def _mapping_keys(settings: Settings) -> Iterator[tuple[Key, str]]:
    for section in ("env", "model"):
        for argument, value in settings[section]["kwargs"].items():
            if isinstance(value, dict):
                yield from (((section, "kwargs", argument), name) for name in value)


def _as_path(key: Key, text: str) -> NamedPath | None:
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
    """("data", "*/a.csv") for data/*/a.csv, and (text, "") if it is no pattern of file names."""
    match = re.fullmatch(r"([^*?[]*/)?([^/]*[*?[].*)", text)
    if not match or not (match[1] or re.search(r"\.\w+$", text)):
        return text, ""
    return match[1] or "", match[2]


def _names_at(path: NamedPath) -> list[str]:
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
    found = []
    for name in names:
        found.append(name)
        if len(found) > MOST_FILES:
            raise InputError(
                f"{path.setting} names {path.text}, which holds more than the limit of "
                f"{MOST_FILES:,} files. Name a smaller folder, or write ${{literal:{path.text}}} "
                "to have changes in it go unnoticed"
            )
    return sorted(found)


def _walk(root: Path) -> Iterator[str]:
    """The files below `root`, without virtual environments and our own runs, jobs and sweeps."""
    visited = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        real_folder = os.path.realpath(folder)
        is_nested = folder != str(root)
        if real_folder in visited or (is_nested and {".lock", "pyvenv.cfg"} & set(files)):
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
