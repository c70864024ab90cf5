"""Any data set as a stream of checked tables, with the columns `problem_id` and `row`."""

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


class Reading:
    """Holds a piece at a time, and the ids seen so far. `row` is JSON text or a struct."""

    def __init__(self, data_set: DataSet) -> None:
        self._data_set = data_set
        self._places: dict[str, tuple[str, int]] = {}
        self._has_ids: bool | None = None
        self.integer_ids = True

    def __iter__(self) -> Iterator[pa.Table]:
        data_set = self._data_set
        data_set.warn_of_ignored()
        is_text = {format_of(path) in ("delimited", "json") for path in data_set.files}
        if len(is_text) > 1:
            raise InputError(
                f"{data_set.name} mixes text files with Parquet or Arrow files; keep one kind there"
            )
        schema = _common_schema(data_set.files) if is_text == {False} else None
        with explaining(Path(data_set.name)):
            tables = Tables(
                data_set.text_file(path)
                for path in data_set.files
                if format_of(path) == "delimited"
            )
        for path in data_set.files or (None,):
            before = len(self._places)
            if path is None:
                yield from self._from_records(f"{data_set.name}, problem", data_set.generated())
            elif schema is None:
                with explaining(path):
                    is_json = format_of(path) == "json"
                    unit, rows = (
                        read_json(data_set.text_file(path))
                        if is_json
                        else ("line", tables.read(path))
                    )
                    yield from self._from_records(f"{path}, {unit}", rows)
            else:
                with explaining(path):
                    yield from self._from_columns(path, schema)
            # Writers of a Parquet folder leave empty parts as a matter of course.
            if len(self._places) == before and schema is None:
                raise InputError(f"{path or data_set.name} holds no problems; give one on each row")
        if not self._places:
            raise InputError(f"{data_set.name} holds no problems; give one on each row")

    def _from_records(self, where: str, records: Iterable[NumberedRow]) -> Iterator[pa.Table]:
        ids, rows, size = [], [], 0
        for line, row in records:
            given = row[key] if (key := _id_key(row, f"{where} {line}")) else _ABSENT
            ids.append(self._admit(given, where, line))
            rows.append(as_json(row))
            if len(rows[-1]) > 6 * RECORD_LIMIT:  # JSON spends up to six characters on one.
                raise InputError(f"{where} {line}: {TOO_LARGE}")
            size += len(rows[-1])
            if len(rows) == _PIECE_ROWS or size > RECORD_LIMIT:
                yield _piece(ids, pa.array(rows, pa.large_string()))
                ids, rows, size = [], [], 0
        if rows:
            yield _piece(ids, pa.array(rows, pa.large_string()))

    def _from_columns(self, path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
        where, key, done = f"{path}, row", _id_key(schema.names, str(path)), 0
        for batch in record_batches(path, _PIECE_ROWS):
            batch = batch.select(schema.names).cast(schema, safe=False)
            for at in range(len(batch)) if batch.nbytes > RECORD_LIMIT else ():
                if batch.slice(at, 1).nbytes > RECORD_LIMIT:
                    raise InputError(f"{where} {done + at + 1}: {TOO_LARGE}")
            given = batch[key].to_pylist() if key else [_ABSENT] * len(batch)
            ids = [self._admit(value, where, row) for row, value in enumerate(given, done + 1)]
            done += len(batch)
            if ids:
                yield _piece(ids, batch.to_struct_array())

    def _admit(self, given: Any, where: str, number: int) -> str:
        """The problem's id as text."""
        if self._has_ids is None:
            self._has_ids = given is not _ABSENT
        if self._has_ids == (given is _ABSENT):
            found = "has no id, but the first has one" if self._has_ids else "alone has an id"
            raise InputError(f"{where} {number}: this problem {found}; give all an id, or none")
        value = len(self._places) if given is _ABSENT else given
        value = value.tolist() if hasattr(value, "tolist") else value
        integer = whole_number(value)
        if integer is not None:
            value = str(integer) if isinstance(value, str) else integer
        if type(value) not in (int, str) or not (text := str(value)).strip():
            raise InputError(
                f"{where} {number}: the id is {value!r:.40}; give text or a whole number"
            )
        text = text.encode(errors="backslashreplace").decode()
        if first := self._places.get(text):
            earlier = first[0].rpartition(" ")[2] if first[0] == where else first[0]
            raise InputError(
                f"{where} {number}: the id {text:.80} is taken by {earlier} {first[1]}; "
                "give each problem its own"
            )
        self._places[text] = where, number
        self.integer_ids &= isinstance(value, int) and abs(value) < 2**63
        return text


def _id_key(names: Iterable[str], where: str) -> str | None:
    keys = [name for name in names if is_id(name)]
    if len(keys) > 1 and "id" not in keys:
        raise InputError(f"{where}: both {keys[0]} and {keys[1]} could be the id; rename one")
    return "id" if "id" in keys else next(iter(keys), None)


def _piece(ids: list[str], rows: pa.Array) -> pa.Table:
    return pa.table({"problem_id": pa.array(ids, pa.large_string()), "row": rows})


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"cannot read {path}: {cause}") from None


def _open_arrow(file: pa.NativeFile) -> Any:
    """Arrow has a file format and a stream format, under the same endings."""
    is_file = file.read_at(6, 0) == b"ARROW1" if file.size() >= 6 else False
    file.seek(0)
    return pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)


def record_batches(path: Path, rows: int) -> Iterator[pa.RecordBatch]:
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
    common = None
    for path in paths:
        with explaining(path), pa.OSFile(str(path)) as file:
            found = (
                pq.read_schema(file) if format_of(path) == "parquet" else _open_arrow(file).schema
            )
            if not found.names or len(set(found.names)) < len(found.names):
                raise InputError(f"{path} has the columns {found.names}; give each its own name")
            schema = pa.schema((field.name, _storable(field.type)) for field in found)
            if common and (odd := set(common.names) ^ set(schema.names)):
                raise InputError(
                    f"{path} and the files before it differ in the column {min(odd)}; "
                    "give all files the same columns"
                )
            common = pa.unify_schemas([common or schema, schema], promote_options="permissive")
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
    return (
        {
            pa.string_view(): pa.large_string(),
            pa.binary_view(): pa.large_binary(),
            pa.duration("ns"): pa.duration("us"),
            pa.time64("ns"): pa.time64("us"),
        }.get(kind, kind)
        if not isinstance(kind, pa.BaseExtensionType)
        else kind
    )
