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
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.local import LocalStorage
from rllib_lite.tables.data_set import DataSet
from rllib_lite.tables.lines import RECORD_LIMIT

CLEAN = 'id,unit_price,size,note\n007,1.5,10,café\n008,-20.25,2000,"a, b"\n'
SEMICOLONS = "id;unit_price;size;note\n007;1,5;10;café\n008;-20,25;2000;a, b\n"
ROWS = [
    {"id": "007", "unit_price": 1.5, "size": 10, "note": "café"},
    {"id": "008", "unit_price": -20.25, "size": 2000, "note": "a, b"},
]


def problems(path, folder, encoding=None):
    data_set = DataSet.find(str(path), "problems", encoding)
    (kept,) = import_problems(LocalStorage(folder), data_set, "copy")
    table = ProblemTable(folder / "copy")
    assert len(table) == kept.count
    return [table[number] for number in range(len(table))]


@pytest.fixture
def read(tmp_path):
    def rows(content, name="data.csv", encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [problem.row for problem in problems(tmp_path / name, tmp_path, encoding)]

    return rows


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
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
    "comment": "# exported by tool, v2\n" + CLEAN,
    "comments as wide as the table": "# a, b, c, d\n// and more, too\n" + CLEAN,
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
    assert "line 2: this is taken for the header (name, x), and what stands above" in caplog.text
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
        ("a.csv", b"PK\x03\x04\x14\x00\x00\x00", "a.csv, line 1: this is not UTF-8 text"),
        ("a.xlsx", b"PK", "give a CSV, TSV, JSON Lines"),
        ("a.jsonl", '{"x": 1}\n{"x": \n', "a.jsonl, line 2: Expecting value"),
        ("a.jsonl", '[{"x": 1}]', "is not an object; write one JSON object on each line"),
        ("a.json", '[{"x": 1}, 2]', "a.json, entry 2: 2 is not an object"),
        ("a.json", '[\n{"id": 1},\n{"id": 1}]', "a.json, entry 2: the id 1 is taken by entry 1"),
        ("a.json", '[\n{"id": 1},\n{"id"}]', "a.json, line 3: Expecting"),
        ("a.json", '{"x": [1, 2], "y": [3, 4]}', "could be one problem or a table"),
        ("a.json", '{"train": [{"x": 1}], "test": [{"x": 2}]}', "could be one problem or a table"),
        ("a.csv", "What is 2+2?\nName a city\n", "line 1: this is no column name"),
        (
            "a.csv",
            "id,x\n1,Привет мир\n2,Сколько будет два\n".encode("cp1251"),
            "name its encoding in --encoding",
        ),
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


def test_windows_1252_is_said_and_any_encoding_can_be_named(read, caplog):
    assert read(SAVED["windows-1252"]) == ROWS
    assert "is read as Windows-1252. If it is not, set --encoding" in caplog.text
    for text, encoding in (("Привет мир", "cp1251"), ("こんにちは", "shift_jis")):
        assert read(f"x\n{text}\n".encode(encoding), encoding=encoding) == [{"x": text}]


@pytest.mark.parametrize("text", ["it costs €5", "cost £", "a✓", "é charset=windows-1252"])
def test_utf_8_with_a_stray_symbol_is_read_as_utf_8(read, text):
    assert read(f"prompt,x\n{text},1\n".encode()) == [{"prompt": text, "x": 1}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["tea", "café"])
def test_utf_16_without_a_byte_order_mark_must_be_named(read, encoding, word):
    content = f"id,x\n1,{word}\n".encode(encoding)
    with pytest.raises(InputError, match="name its encoding in --encoding"):
        read(content)
    assert read(content, encoding=encoding) == [{"id": 1, "x": word}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_the_sample_of_a_long_line_is_not_cut_inside_a_character(read, encoding, shift):
    text = "a" * shift + "😀" * 270_000
    mark = "\ufeff" if encoding.startswith("utf-16") else ""
    content = f'{mark}{{"x": "{text}"}}'.encode(encoding)
    assert read(content, "a.jsonl") == [{"x": text}]


def test_a_large_file_is_judged_by_its_start_and_checked_to_its_end(read):
    rows = "".join(f"{n},{'語' * 99}\n" for n in range(4000))
    for shift in ("", "a", "ab"):
        assert read(f"id,x{shift}\n{rows}")[-1] == {"id": 3999, f"x{shift}": "語" * 99}
    with pytest.raises(InputError, match="line 4002: this is not UTF-8 text"):
        read(f"id,x\n{rows}".encode() + b"4000,\xe9\n")


SENTENCES = ["Hello, who are you?", "What is 2+2?", "If x is 2, what is x+1?", "Yes, or no?"]


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize(
    ("name", "header"),
    [("a.csv", "prompt\n"), ("a.tsv", "Prompt\n"), ("a.txt", "prompt\n"), ("a.txt", "")],
)
def test_the_commas_of_sentences_make_no_columns(read, name, header, count):
    rows = read(header + "\n".join(SENTENCES[:count]), name)
    assert rows == [{"prompt": sentence} for sentence in SENTENCES[:count]]


def test_a_text_file_is_lines_unless_it_is_plainly_a_table(read):
    assert read('Say "a"\n"b" it is\n\n12\n', "a.txt") == [
        {"prompt": one} for one in ('Say "a"', '"b" it is', "12")
    ]
    assert read(SAVED["tabs"].encode("utf-16"), "a.txt") == read(CLEAN, "a.txt") == ROWS


def test_quoted_pairs_stay_text(read, caplog):
    assert [row["x"] for row in read('q,x\na,"3,4"\nb,"10,20"\n')] == ["3,4", "10,20"]
    assert "line 2: x is 3,4, which is read as text; for a number write 3.4" in caplog.text


def test_totals_and_notes_are_named_wherever_they_stand(read, caplog):
    read("name,qty\na,5\nSubtotal,5\nb,7\nTotal,12\nExported 2024,\n")
    assert (
        "line 3: this looks like a total or a note, and is read as a problem, as is line 5, "
        "as is line 6" in caplog.text
    )


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        ROWS,
        {"questions": ROWS},
        {"version": 2, "data": ROWS},
        {name: {str(at): row[name] for at, row in enumerate(ROWS)} for name in ROWS[0]},
        dict(enumerate(ROWS)),
        {"columns": [*ROWS[0]], "index": [0, 1], "data": [[*row.values()] for row in ROWS]},
    ],
)
def test_a_table_as_one_json_document(read, document, indent):
    assert read(json.dumps(document, indent=indent), "a.json") == ROWS


def test_json_lines_by_another_name(read):
    assert read("\n".join(map(json.dumps, ROWS)), "a.json") == ROWS
    assert read(json.dumps(ROWS[0]), "a.json") == ROWS[:1]


def test_escape_codes_in_a_file_reach_no_message(read, caplog):
    with pytest.raises(InputError) as refusal:
        read("Title\nid,\x1b[2Jx\n\x1b]0;a\x07,1\n\x1b]0;a\x07,2\n")
    assert r"the id \x1b]0;a\x07 is taken" in str(refusal.value)
    assert r"\x1b[2jx" in caplog.messages[0]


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
