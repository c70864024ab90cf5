"""An id that a program saved as a float is still the same id."""

import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rllib_lite.errors import InputError
from rllib_lite.pipeline.datasets import import_problems
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.local import LocalStorage
from rllib_lite.tables.data_set import DataSet


def held_out(path, ids):
    """Save problems with these ids, and return those that are held out."""
    rows = [{"id": value, "size": 3} for value in ids]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        path.write_text("id;size\n" + "".join(f"{value};3\n" for value in ids))
    folder = path.parent / f"{path.name}-run"
    folder.mkdir()
    data_set = DataSet.find(str(path), "problems")
    import_problems(LocalStorage(folder), data_set, "training", "held-out", share=0.3)
    return list(ProblemTable(folder / "held-out"))


@pytest.mark.parametrize(
    ("ending", "spell"),
    [
        ("csv", "{}.0".format),
        ("csv", "{},00".format),
        ("jsonl", float),
        ("jsonl", "{}.0".format),
        ("parquet", float),
        ("parquet", "{}.0".format),
        ("parquet", lambda number: Decimal(f"{number}.0")),
    ],
)
def test_the_split_is_the_same_for_1_and_1_point_0(tmp_path, ending, spell):
    expected = held_out(tmp_path / "integers.csv", range(60))
    problems = held_out(tmp_path / f"floats.{ending}", [spell(number) for number in range(60)])
    assert [problem.id for problem in problems] == [problem.id for problem in expected]
    if ending == "csv":
        assert json.dumps(problems[0].row) == json.dumps(expected[0].row)


def test_both_spellings_of_one_id_are_refused(tmp_path):
    with pytest.raises(InputError, match="line 3: the id 1 is taken by line 2"):
        held_out(tmp_path / "a.csv", ["1", "1.0"])


def test_codes_and_fractions_stay_different_ids(tmp_path):
    assert held_out(tmp_path / "a.csv", [*range(20), "01", "01.0", "1.1", "1.10", "1.000"])
