import datetime
import json
import re

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rllib_lite.errors import InputError
from rllib_lite.pipeline.datasets import import_problems
from rllib_lite.problems.data_set import DataSet
from rllib_lite.problems.lines import RECORD_LIMIT
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.local import LocalStorage

CLEAN = 'id,unit_price,size,note\n007,1.5,10,café\n008,-20.25,2000,"a, b"\n'
SEMICOLONS = "id;unit_price;size;note\n007;1,5;10;café\n008;-20,25;2000;a, b\n"
ROWS = [
    {"id": "007", "unit_price": 1.5, "size": 10, "note": "café"},
    {"id": "008", "unit_price": -20.25, "size": 2000, "note": "a, b"},
]


def problems(path, folder):
    (kept,) = import_problems(LocalStorage(folder), DataSet.find(str(path), "problems"), "copy")
    table = ProblemTable(folder / "copy")
    assert len(table) == kept.count
    return [table[number] for number in range(len(table))]


@pytest.fixture
def read(tmp_path):
    def rows(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [problem.row for problem in problems(tmp_path / name, tmp_path)]

    return rows


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "semicolons": SEMICOLONS,
    "thousands": SEMICOLONS.replace("2000", "2.000"),
    "declared": "sep=;\n" + SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t").replace('"a\t b"', "a, b"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Orders\n" + CLEAN,
    "padded title": "Orders;;;\n;;;\n" + SEMICOLONS,
    "title with a comma": "Orders, May 2026\n" + SEMICOLONS,
    "title as wide as the table": "Orders,of,this,May\n\n" + CLEAN,
    "blank row below the header": CLEAN.replace("\n", "\n\n", 1),
    "title block": "Orders\nSaved by,me\n\n" + CLEAN,
    "headers": CLEAN.replace("id,unit_price,size,note", " ID , Unit  Price,SIZE ,Note"),
    "spaces": CLEAN.replace(",", ", ").replace("a,  b", "a, b"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, how):
    assert json.dumps(read(SAVED[how])) == json.dumps(ROWS)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "NA"], [1, None, None]),
        (["1", "2.5", "1e3", "+.5"], [1.0, 2.5, 1000.0, 0.5]),
        (["1.234", "2"], [1.234, 2.0]),
        (['"1,234"', '"1,234,567"'], [1234, 1234567]),
        (["TRUE", "false", ""], [True, False, None]),
        (["12E345", "2"], ["12E345", "2"]),
        (["+15551234567", "2"], ["+15551234567", "2"]),
        (["caf\ufffd"], ["caf\ufffd"]),
        (["01", "2"], ["01", "2"]),
        (["12345678901234567890", "2"], ["12345678901234567890", "2"]),
        (["NA", "None", ""], ["NA", "None", ""]),
        (['"two\r\nlines"', '5" disk', "=1+1"], ["two\nlines", '5" disk', "=1+1"]),
    ],
)
def test_a_column_has_one_type(read, cells, values):
    rows = read("name,x\n" + "".join(f"a,{cell}\n" for cell in cells))
    assert json.dumps([row["x"] for row in rows]) == json.dumps(values)


def test_what_is_guessed_is_said(read, caplog):
    assert [row["x"] for row in read("Title\nname,x\na,1\nb,2\nTotal,3kg\n")] == ["1", "2", "3kg"]
    assert "line 2 is taken for the header (name, x), and what stands above" in caplog.text
    assert "line 5: this looks like a total" in caplog.text
    assert "line 5: x is '3kg', so that whole column is read as text" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv holds no problems"),
        ("a.csv", "id,x\n\n", "a.csv holds no problems"),
        ("a.jsonl", "\n", "a.jsonl holds no problems"),
        ("a.csv", "id,x\n1,a\n\n1,b\n", "a.csv, line 4: the id 1 is taken by line 2"),
        ("a.csv", "id,x\n1,a\n,b\n", "a.csv, line 3: the id is ''"),
        ("a.csv", 'id,x\n1,"a\nb"\n2\n', "a.csv, line 4: the row has 1 cell, but the header"),
        ("a.csv", "id,x\n1,2,5\n2,3,5\n", "a.csv, line 2: the row has 3 cells"),
        ("a.csv", "id;x\na;1,5\nb\nc;2,5\n", "a.csv, line 3: the row has 1 cell"),
        ("a.csv", 'id,x\n1,a\n2,"b\n3,c\n', "a.csv, line 3: a quoted cell is never closed"),
        ("a.csv", "id,x\n1,a\nid,x\n", "a.csv, line 3: the header occurs again"),
        ("a.csv", "x,X\n1,2\n", "a.csv, line 1: two columns are called x"),
        ("a.csv", "id,,x\n1,2,3\n", "a.csv, line 1: column 2 has no name"),
        ("a.csv", "1,2\n3,4\n", "a.csv, line 1: the header is missing"),
        ("a.csv", "id;x\na;1.234\n", "line 2: x is 1.234, which could be 1234 or 1.234"),
        ("a.csv", 'id,x\na,"1,234"\n', "line 2: x is 1,234, which could be 1234 or 1.234"),
        ("a.csv", "id;x\na;1.5\nb;2,5\n", "line 3: x is 2,5 here but 1.5 on line 2"),
        ("a.csv", 'start,x\n"3,4",1.250\n', "line 2: x is 1.250, which could be 1250"),
        ("a.csv", "day;x\n24.12;1,250\n", "line 2: x is 1,250, which could be 1250"),
        ("a.csv", "My prompts\n\nprompt\nfoo\n", "line 1: a blank row follows this one"),
        ("a.tsv", 'id\tq\n1\t"Go\n2\t5"\n3\tk\n', "line 2: a quoted cell seems to run on"),
        ("a.csv", "a,b;c\nd,e;f\n", "line 1: both ',' and ';' could separate"),
        ("a.csv", "id,x\n1,é\n".encode() + b"2,\xe9\n", "a.csv, line 3: this is not UTF-8"),
        ("a.csv", b"PK\x03\x04\x14\x00\x00\x00", "a.csv is not text"),
        ("a.xlsx", b"PK", "give a CSV, TSV, JSON Lines"),
        ("a.jsonl", '{"x": 1}\n{"x": \n', "a.jsonl, line 2: Expecting value"),
        ("a.json", '[{"x": 1}]', "is not an object; write one JSON object on each line"),
        ("a.jsonl", '{"x": 1, "x": 2}', "a.jsonl, line 1: the key 'x' occurs twice"),
        ("a.jsonl", '{"id": 1}\n{"x": 2}', "a.jsonl, line 2: this problem has no id"),
        ("a.jsonl", '{"id": 1}\n{"id": "1"}', "a.jsonl, line 2: the id 1 is taken"),
        ("a.jsonl", '{"id": 1.5}', "a.jsonl, line 1: the id is 1.5"),
        ("a.parquet", "id,x\n", "cannot read"),
        ("a.arrow", "", "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content, name)


def test_a_record_has_a_limit(read, tmp_path):
    large = "x" * (RECORD_LIMIT - 100)
    assert read(f"id,x\n1,{large}\n") == [{"id": 1, "x": large}]
    pq.write_table(pa.table({"x": ["a", large * 2]}), tmp_path / "b.parquet")
    for name, content in (
        ("a.csv", f"id,x\n1,{large * 2}"),
        ("a.csv", 'id,x\n1,"' + f"{large}\n" * 2),
        ("a.jsonl", "{}\n" + large * 2),
        ("a.parquet", (tmp_path / "b.parquet").read_bytes()),
    ):
        with pytest.raises(InputError, match=r"(line|row) 2: .*over 4 MiB"):
            read(content, name)


def write_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    ("ending", "write"),
    [
        ("parquet", pq.write_table),
        ("arrow", pyarrow.feather.write_feather),
        ("arrow", write_stream),
    ],
)
def test_a_folder_of_typed_files_keeps_its_types_and_order(tmp_path, caplog, ending, write):
    day, folder = datetime.date(2026, 1, 2), tmp_path / "set"
    rows = [{"day": day, "bars": [n, 0.5], "side": f"s{n // 99}", "raw": b"\0"} for n in range(700)]
    folder.mkdir()
    for name, part in (("a", rows[:300]), ("b", rows[300:])):
        table = pa.Table.from_pylist(part)
        write(
            table.set_column(2, "side", table["side"].dictionary_encode()),
            folder / f"{name}.{ending}",
        )
    (folder / "_SUCCESS").touch()
    (folder / "more.xlsx").touch()
    found = problems(folder, tmp_path)
    assert [(one.id, one.row) for one in found] == [(str(n), row) for n, row in enumerate(rows)]
    assert "more.xlsx" in caplog.text
    assert "_SUCCESS" not in caplog.text


def test_ids_are_unique_over_a_whole_folder(tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "a.csv").write_text("id,x\nk,1\n")
    (folder / "b.jsonl").write_text('\n{"ID": "k"}\n')
    with pytest.raises(InputError, match=r"b.jsonl, line 2: the id k is taken by .*a.csv, line 2"):
        problems(folder, tmp_path)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.fixed_dictionaries({"a": VALUES}, optional={"b": VALUES}), min_size=1))
def test_json_lines_arrive_unchanged(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("rows")
    text = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (folder / "a.jsonl").write_text(text, "utf-8-sig")
    assert [problem.row for problem in problems(folder / "a.jsonl", folder)] == rows


def test_windows_1252_that_is_partly_valid_utf_8(read):
    assert read("größe\n„Fuß“\n".encode("cp1252")) == [{"größe": "„Fuß“"}]


def test_the_tables_of_a_folder_agree_in_columns_and_types(tmp_path, caplog):
    (folder := tmp_path / "set").mkdir()
    (folder / "a.csv").write_text("zip\n02134\n")
    (folder / "b.csv").write_text("ZIP\n90210\n")
    (folder / "linked").symlink_to(tmp_path)
    assert [one.row["zip"] for one in problems(folder, tmp_path)] == ["02134", "90210"]
    assert "linked" in caplog.text
    (folder / "c.csv").write_text("code\n1\n")
    with pytest.raises(InputError, match=r"c.csv, line 1: this file and .* differ in the column"):
        problems(folder, tmp_path)


def test_views_and_nanoseconds(tmp_path):
    texts = pa.array([f"{n:0200}" for n in range(30_000)], pa.string_view())
    times = pa.array([1_000_123_456] * len(texts), pa.timestamp("ns"))
    write_stream(pa.table({"text": texts, "time": times}), path := tmp_path / "a.arrow")
    source = DataSet.find(str(path), "problems")
    sides = import_problems(LocalStorage(tmp_path), source, "one", "other", share=0.2)
    assert sum(side.file.size for side in sides) < 1.5 * path.stat().st_size
    assert ProblemTable(tmp_path / "one")[0].row["time"].microsecond == 123
