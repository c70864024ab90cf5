"""What a setting such as `env.problems` names: a file, a folder of them, or a function."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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
_KNOWN = "CSV, TSV, JSON Lines (.jsonl), Parquet or Arrow"


class MissingDataError(InputError):
    """The file or folder does not exist."""


@dataclass(frozen=True)
class DataSet:
    name: str
    key: str
    """The setting or option that named it."""
    files: tuple[Path, ...] = ()
    """None of them if `name` is a function."""
    ignored: tuple[Path, ...] = ()
    encoding: str | None = None

    @classmethod
    def find(cls, name: str, key: str, encoding: str | None = None) -> "DataSet":
        try:
            encoding = known_encoding(encoding) if encoding else None
        except ValueError as error:
            raise InputError(f"the encoding is {encoding}; {error}") from None
        path = Path(name).expanduser()
        if path.is_dir():
            inside = sorted(
                file
                for file in path.rglob("*")
                if not any(
                    part.startswith((".", "_", "~$")) for part in file.relative_to(path).parts
                )
                if file.is_symlink() or not file.is_dir()
            )
            files = tuple(file for file in inside if file.suffix.lower() in FORMATS)
            if not files:
                raise InputError(f"{key} is the folder {name}, which holds no {_KNOWN} file")
            return cls(name, key, files, tuple(sorted(set(inside) - set(files))), encoding)
        if path.exists():
            if not path.is_file() or path.suffix.lower() not in FORMATS | _IF_NAMED:
                raise InputError(f"{key} is {name}; give a {_KNOWN} file, with that ending")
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

    def digest(self) -> str:
        """SHA-256 of the data, wherever it lies."""
        digest = hashlib.sha256()
        with file_digests(self.name) as digests:
            for path in self.files:
                try:
                    digest.update(bytes.fromhex(digests.of(path)))
                except OSError as error:
                    raise InputError(f"cannot read {path}: {error.strerror}") from None
        for _, row in () if self.files else self.generated():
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
        return TextFile.at(
            path, self.encoding, f"{self.key}_encoding" if "." in self.key else "--encoding"
        )

    def warn_of_ignored(self) -> None:
        if self.ignored:
            more = f" and {len(self.ignored) - 1} more" if self.ignored[1:] else ""
            _log.warning("Not read, since not a %s file: %s%s.", _KNOWN, self.ignored[0], more)


def format_of(path: Path) -> str:
    return (FORMATS | _IF_NAMED)[path.suffix.lower()]


def as_json(row: dict[str, Any]) -> str:
    return json.dumps(row, default=_as_list)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise InputError(
            f"a problem holds a {type(value).__name__}; give numbers, text, lists, dicts or arrays"
        )
    return value.tolist()
