"""Finding the data that a setting such as `env.problems` names: a file, a folder, or a function.

A `DataSet` knows its files and their digest. `reading.py` reads problems from one, and the
`offline` package reads logged steps.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rllib_lite.base.encodings import known_encoding
from rllib_lite.base.file_digests import file_digests
from rllib_lite.base.import_strings import import_callable, is_import_string
from rllib_lite.errors import FAILURES, Error, InputError, did_you_mean, own_traceback
from rllib_lite.tables.lines import NumberedRow, TextFile

_log = logging.getLogger(__name__)
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
}
# A folder often has notes with these endings beside its data.
_IF_NAMED = {".txt": "delimited", ".json": "json"}
_FORMAT_NAMES = "CSV, TSV, JSON Lines (.jsonl), Parquet or Arrow"
_HIDDEN_PREFIXES = (".", "_", "~$")
"""How the names of hidden files, markers such as _SUCCESS, and Office's lock files begin."""


class MissingDataError(InputError):
    """The file or folder does not exist."""


@dataclass(frozen=True)
class DataSet:
    """A file, a folder of files, or a function that gives rows."""

    name: str
    """The path or the import string, as the user gave it."""
    key: str
    """The setting or option that named the data set."""
    files: tuple[Path, ...] = ()
    """The files to read. There are none if `name` is a function."""
    ignored: tuple[Path, ...] = ()
    """The files of a folder that are not read, because of their endings."""
    encoding: str | None = None
    """The encoding of the text files, or None to detect it."""

    @classmethod
    def find(cls, name: str, key: str, encoding: str | None = None) -> "DataSet":
        """The data set that `name` refers to. The arguments are the fields of the same names."""
        try:
            encoding = known_encoding(encoding) if encoding else None
        except ValueError as error:
            raise InputError(f"the encoding is {encoding}; {error}") from None
        path = Path(name).expanduser()
        if path.is_dir():
            visible = _visible_files(path)
            files = tuple(file for file in visible if file.suffix.lower() in FORMATS)
            if not files:
                raise InputError(f"{key} is the folder {name}, which holds no {_FORMAT_NAMES} file")
            ignored = tuple(file for file in visible if file.suffix.lower() not in FORMATS)
            return cls(name, key, files, ignored, encoding)
        if path.exists():
            if not path.is_file() or path.suffix.lower() not in FORMATS | _IF_NAMED:
                raise InputError(f"{key} is {name}; give a {_FORMAT_NAMES} file, with that ending")
            return cls(name, key, (path,), (), encoding)
        if name.lower().startswith("s3:/"):
            raise MissingDataError(
                f"{key} is {name}, but only run directories are read from a bucket; download it."
            )
        if is_import_string(name):
            return cls(name, key)
        siblings = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
        raise MissingDataError(
            f"{key} is {name}, and {path.absolute()} does not exist.{did_you_mean(name, siblings)}"
        )

    @cached_property
    def is_folder(self) -> bool:
        """Whether it is a folder, to which files may be added."""
        return Path(self.name).expanduser().is_dir()

    def digest(self) -> str:
        """The SHA-256 of the data, which does not depend on where the files lie."""
        digest = hashlib.sha256()
        with file_digests(self.name) as digests:
            for path in self.files:
                try:
                    digest.update(bytes.fromhex(digests.of(path)))
                except OSError as error:
                    raise InputError(f"cannot read {path}: {error.strerror}") from None
        if not self.files:
            for _, row in self.generated():
                digest.update(as_json(row).encode())
        return digest.hexdigest()

    def generated(self) -> Iterator[NumberedRow]:
        """The rows that the function gives."""
        function = import_callable(self.name, self.key)
        try:
            for number, row in enumerate(function(), 1):
                if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
                    raise InputError(f"{self.name} gave {row!r:.80}; give a dict for each problem")
                yield number, dict(row)
        except Error:
            raise
        except FAILURES as error:
            raise InputError(f"{self.key} {self.name} raised:\n{own_traceback(error)}") from error

    def text_file(self, path: Path) -> TextFile:
        """One of the data set's text files, with its encoding settled."""
        is_config_key = "." in self.key
        setting = f"{self.key}_encoding" if is_config_key else "--encoding"
        return TextFile.at(path, self.encoding, setting)

    def warn_of_ignored(self) -> None:
        """Tell the user about the files of the folder that are not read."""
        if not self.ignored:
            return
        more = f" and {len(self.ignored) - 1} more" if len(self.ignored) > 1 else ""
        _log.warning("Not read, since not a %s file: %s%s.", _FORMAT_NAMES, self.ignored[0], more)


def _visible_files(folder: Path) -> list[Path]:
    """The files and links at any depth of a folder that are not hidden, sorted."""
    files = []
    for path in folder.rglob("*"):
        is_hidden = any(
            part.startswith(_HIDDEN_PREFIXES) for part in path.relative_to(folder).parts
        )
        if not is_hidden and (path.is_symlink() or not path.is_dir()):
            files.append(path)
    return sorted(files)


def format_of(path: Path) -> str:
    """A data file's format, by its ending: "delimited", "json", "parquet" or "arrow"."""
    return (FORMATS | _IF_NAMED)[path.suffix.lower()]


def as_json(row: dict[str, Any]) -> str:
    """A row as JSON text, with arrays written as lists."""
    return json.dumps(row, default=_as_list)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise InputError(
            f"a problem holds a {type(value).__name__}; give numbers, text, lists, dicts or arrays"
        )
    return value.tolist()
