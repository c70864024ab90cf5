"""Reading a data set of problems, in any format, as a stream of small checked Arrow tables.

Each table has the columns `problem_id` and `row`, as a run's own copy of its problems stores them.
Text formats go through `delimited.py` and `json_files.py`. Parquet and Arrow files are read here.
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rllib_lite.errors import InputError
from rllib_lite.tables.data_set import DataSet, as_json, format_of
from rllib_lite.tables.delimited import Tables
from rllib_lite.tables.ids import whole_number
from rllib_lite.tables.json_files import read_json
from rllib_lite.tables.lines import RECORD_LIMIT, TOO_LARGE, NumberedRow, is_id

_PIECE_ROWS = 256
_ABSENT = object()
"""Stands for the id of a problem that has no id column. None would be an id that is null."""
_STORABLE_TYPES = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.duration("ns"): pa.duration("us"),
    pa.time64("ns"): pa.time64("us"),
}


class Reading:
    """One pass over a data set. Iterating gives tables in which `row` is JSON text or a struct.

    Only one such table is held at a time, and the ids seen so far.
    """

    def __init__(self, data_set: DataSet) -> None:
        self._data_set = data_set
        self._places: dict[str, tuple[str, int]] = {}
        """Where each id so far was seen, such as ("a.csv, line", 2)."""
        self._has_ids: bool | None = None
        self.integer_ids = True
        """Whether every id so far is an integer that fits an int64."""

    def __iter__(self) -> Iterator[pa.Table]:
        data_set = self._data_set
        data_set.warn_of_ignored()
        text_files = [path for path in data_set.files if format_of(path) in ("delimited", "json")]
        if not data_set.files:
            yield from self._from_records(f"{data_set.name}, problem", data_set.generated())
        elif not text_files:
            yield from self._from_columnar_files()
        elif len(text_files) == len(data_set.files):
            yield from self._from_text_files()
        else:
            raise InputError(
                f"{data_set.name} mixes text files with Parquet or Arrow files; keep one kind there"
            )
        if not self._places:
            raise InputError(f"{data_set.name} holds no problems; give one on each row")

    def _from_text_files(self) -> Iterator[pa.Table]:
        data_set = self._data_set
        delimited = [path for path in data_set.files if format_of(path) == "delimited"]
        with explaining(Path(data_set.name)):
            tables = Tables(data_set.text_file(path) for path in delimited)
        for path in data_set.files:
            count_before = len(self._places)
            with explaining(path):
                if format_of(path) == "json":
                    unit, rows = read_json(data_set.text_file(path))
                else:
                    unit = "line"
                    rows = tables.read(path)
                yield from self._from_records(f"{path}, {unit}", rows)
            if len(self._places) == count_before:
                raise InputError(f"{path} holds no problems; give one on each row")

    def _from_columnar_files(self) -> Iterator[pa.Table]:
        schema = _common_schema(self._data_set.files)
        # An empty file is no error: writers of a Parquet folder leave them as a matter of course.
        for path in self._data_set.files:
            with explaining(path):
                yield from self._from_columnar_file(path, schema)

    def _from_records(self, where: str, records: Iterable[NumberedRow]) -> Iterator[pa.Table]:
        """Tables of rows as JSON text. `where` comes before a row's number in messages."""
        ids: list[str] = []
        rows: list[str] = []
        size = 0
        for line, row in records:
            id_key = _id_key(row, f"{where} {line}")
            raw_id = row[id_key] if id_key else _ABSENT
            ids.append(self._register_id(raw_id, where, line))
            rows.append(as_json(row))
            if len(rows[-1]) > 6 * RECORD_LIMIT:  # JSON spends up to six characters on one.
                raise InputError(f"{where} {line}: {TOO_LARGE}")
            size += len(rows[-1])
            if len(rows) == _PIECE_ROWS or size > RECORD_LIMIT:
                yield _piece(ids, pa.array(rows, pa.large_string()))
                ids = []
                rows = []
                size = 0
        if rows:
            yield _piece(ids, pa.array(rows, pa.large_string()))

    def _from_columnar_file(self, path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
        """Tables of rows as structs with the fields of `schema`."""
        where = f"{path}, row"
        id_key = _id_key(schema.names, str(path))
        first_row = 1
        for batch in record_batches(path, _PIECE_ROWS):
            batch = batch.select(schema.names).cast(schema, safe=False)
            if batch.nbytes > RECORD_LIMIT:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > RECORD_LIMIT:
                        raise InputError(f"{where} {first_row + index}: {TOO_LARGE}")
            raw_ids = batch[id_key].to_pylist() if id_key else [_ABSENT] * len(batch)
            ids = [
                self._register_id(raw_id, where, number)
                for number, raw_id in enumerate(raw_ids, first_row)
            ]
            first_row += len(batch)
            if ids:
                yield _piece(ids, batch.to_struct_array())

    def _register_id(self, raw_id: Any, where: str, number: int) -> str:
        """Check that a problem's id is valid and new, and return it as text.

        Problems without ids are numbered from 0.
        """
        has_id = raw_id is not _ABSENT
        if self._has_ids is None:
            self._has_ids = has_id
        if has_id != self._has_ids:
            fault = "has no id, but the first has one" if self._has_ids else "alone has an id"
            raise InputError(f"{where} {number}: this problem {fault}; give all an id, or none")
        value = _normalized_id(raw_id) if has_id else len(self._places)
        if type(value) not in (int, str) or not str(value).strip():
            raise InputError(
                f"{where} {number}: the id is {value!r:.40}; give text or a whole number"
            )
        text = str(value).encode(errors="backslashreplace").decode()
        if text in self._places:
            first_where, first_number = self._places[text]
            if first_where == where:  # In the same file, "line" or "row" is enough.
                first_where = where.rpartition(" ")[2]
            raise InputError(
                f"{where} {number}: the id {text:.80} is taken by {first_where} {first_number}; "
                "give each problem its own"
            )
        self._places[text] = (where, number)
        if not isinstance(value, int) or abs(value) >= 2**63:
            self.integer_ids = False
        return text


def _normalized_id(value: Any) -> Any:
    """An id as a Python value, with 1.0 turned into 1, and "1.0" into "1"."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    integer = whole_number(value)
    if integer is None:
        return value
    return str(integer) if isinstance(value, str) else integer


def _id_key(names: Iterable[str], where: str) -> str | None:
    """The name of the id column, if there is one. The exact spelling "id" wins over others."""
    keys = [name for name in names if is_id(name)]
    if "id" in keys:
        return "id"
    if len(keys) > 1:
        raise InputError(f"{where}: both {keys[0]} and {keys[1]} could be the id; rename one")
    return keys[0] if keys else None


def _piece(ids: list[str], rows: pa.Array) -> pa.Table:
    return pa.table({"problem_id": pa.array(ids, pa.large_string()), "row": rows})


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turn a failure of the file system or of Arrow into an `InputError` that names `path`."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"cannot read {path}: {cause}") from None


def _open_arrow(file: pa.NativeFile) -> Any:
    """A reader for Arrow's file format or its stream format, which have the same endings."""
    is_file = file.size() >= 6 and file.read_at(6, 0) == b"ARROW1"
    file.seek(0)
    return pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)


def record_batches(path: Path, rows: int) -> Iterator[pa.RecordBatch]:
    """The contents of a Parquet or Arrow file, in batches of at most `rows` rows."""
    if format_of(path) == "parquet":
        # With a buffer, not even a row group is held whole.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield from parquet.iter_batches(rows, use_threads=False)
        return
    with pa.memory_map(str(path)) as file:
        reader = _open_arrow(file)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            reader = map(reader.get_batch, range(reader.num_record_batches))
        for batch in reader:
            for start in range(0, len(batch), rows):
                yield batch.slice(start, rows)


def _common_schema(paths: Iterable[Path]) -> pa.Schema:
    """The schema that all of the files can be cast to. They must have the same column names."""
    common = None
    for path in paths:
        with explaining(path), pa.OSFile(str(path)) as file:
            if format_of(path) == "parquet":
                file_schema = pq.read_schema(file)
            else:
                file_schema = _open_arrow(file).schema
            names = file_schema.names
            if not names or len(set(names)) < len(names):
                raise InputError(f"{path} has the columns {names}; give each its own name")
            schema = pa.schema((field.name, _storable(field.type)) for field in file_schema)
            if common is None:
                common = schema
            differing = set(common.names) ^ set(names)
            if differing:
                raise InputError(
                    f"{path} and the files before it differ in the column {min(differing)}; "
                    "give all files the same columns"
                )
            common = pa.unify_schemas([common, schema], promote_options="permissive")
    return common


def _storable(kind: pa.DataType) -> pa.DataType:
    """`kind` without what a copy in small pieces, or Python, cannot hold.

    Each piece would carry a whole dictionary or view buffer, and `datetime` has no nanoseconds.
    """
    types = pa.types
    if types.is_dictionary(kind):
        return _storable(kind.value_type)
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(_storable(kind.value_type))
    if types.is_fixed_size_list(kind):
        return pa.list_(_storable(kind.value_type), kind.list_size)
    if types.is_map(kind):
        return pa.map_(_storable(kind.key_type), _storable(kind.item_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, _storable(field.type)) for field in kind])
    if types.is_timestamp(kind) and kind.unit == "ns":
        return pa.timestamp("us", kind.tz)
    if isinstance(kind, pa.BaseExtensionType):
        return kind
    return _STORABLE_TYPES.get(kind, kind)
