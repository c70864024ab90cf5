"""Selecting from and joining batches, their Arrow files, and their padded view."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from builders import assert_same_batch, batch_of, collector_for, config_for, grouped_proto
from hypothesis import given
from hypothesis import strategies as st

from rllib_lite.data import Batch, DataProto
from rllib_lite.data.fields import nest, offsets_of
from rllib_lite.errors import InputError

DTYPES = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]


@st.composite
def batches(draw):
    lengths = torch.tensor(draw(st.lists(st.integers(0, 4), max_size=4)), dtype=torch.int64)
    paths = [("obs", "a.b"), ("obs", "a", "b"), ("obs", "0"), ("action",)]

    def field(size):
        shape = (size, *draw(st.lists(st.integers(1, 3), max_size=3)))
        values = torch.arange(int(np.prod(shape))).reshape(shape) % 7
        return values.to(getattr(torch, draw(st.sampled_from(DTYPES))))

    rows = len(lengths)
    steps = int(lengths.sum())
    words = draw(st.lists(st.none() | st.sampled_from(["007", "é"]), min_size=rows, max_size=rows))
    return Batch(
        nest({("final_obs",): field(rows)}, rows),
        nest({path: field(steps) for path in paths}, steps),
        offsets_of(lengths),
        {"problem_id": np.array(words, object)},
    )


@given(batches())
def test_any_batch_survives_a_file(tmp_path_factory, batch):
    path = tmp_path_factory.mktemp("arrow") / "batch.arrow"
    batch.write(path)
    assert_same_batch(Batch.read(path), batch)


@given(batches(), st.integers(0, 4))
def test_cutting_and_joining_gives_the_batch_back(batch, cut):
    assert_same_batch(Batch.concat([batch[:cut], batch[cut:]]), batch)


def test_selection_takes_each_row_with_its_steps():
    chosen = batch_of([[1, 2], [3], [4, 5, 6]])[[2, 0]]
    assert chosen.steps["reward"].tolist() == [4, 5, 6, 1, 2]
    assert chosen.offsets.tolist() == [0, 3, 5]
    assert chosen.rows["episode_id"].tolist() == [2, 0]


def test_reading_maps_the_file_and_writing_to_the_map_spares_it(tmp_path):
    path = tmp_path / "batch.arrow"
    batch_of([[1.0] * 5000]).write(path)
    rewards = Batch.read(path).steps["reward"]
    spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if str(path) in line]  # noqa: PTH123, SIM115
    assert any(int(low, 16) <= rewards.data_ptr() < int(high, 16) for low, high in spans)
    rewards.mul_(2)
    assert Batch.read(path).steps["reward"].sum() == 5000


def test_a_rollout_opens_with_pyarrow_alone(tmp_path):
    config = config_for("toy_envs:Counter", "rollout.envs=1", "rollout.steps=4")
    collector_for(config).collect(1, 0).write(tmp_path / "batch.arrow")
    script = (
        "import json, sys, pyarrow as pa; t = pa.ipc.open_file('batch.arrow').read_all();"
        "assert 'rllib_lite' not in sys.modules; print(json.dumps(t.to_pydict()))"
    )
    table = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert table["obs"] == [[[0], [1], [2]], [[0]]]
    assert table["end"] == ["terminated", "cut"]
    assert table["final_obs"] == [[3], [1]]


def test_a_newer_format_and_a_foreign_file_are_refused_by_name(tmp_path):
    path = tmp_path / "batch.arrow"
    for metadata, message in [
        ({"rllib_lite": '{"version": 3}'}, "batch format version 3"),
        (None, "no rllib_lite metadata"),
    ]:
        table = pa.table({"a": [1]}, metadata=metadata)
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
        with pytest.raises(InputError, match=message):
            Batch.read(path)


def test_joining_fills_missing_info_with_nan():
    without_info = batch_of([[1]])
    with_info = batch_of([[2]])
    with_info.rows["info", "success"] = torch.ones(1, dtype=torch.float64)
    success = Batch.concat([without_info, with_info]).rows["info", "success"]
    np.testing.assert_equal(success.numpy(), [np.nan, 1])


def test_the_padded_view_goes_there_and_back():
    proto = batch_of([[1, 2], [3]], groups=[7, 9]).to_proto()
    assert proto.batch["original_rm_scores"].tolist() == [[1, 2], [3, 0]]
    assert proto.batch["loss_mask"].tolist() == [[True, True], [True, False]]
    assert proto.non_tensor_batch["group_ids"].tolist() == [7, 9]
    nested = collector_for(config_for("toy_envs:Anything", "rollout.steps=7")).collect(1, 0)
    assert_same_batch(Batch.from_proto(nested.to_proto()), nested)


def test_a_ragen_proto_becomes_a_batch():
    batch = Batch.from_proto(grouped_proto([[1, 2], [3]], trailing_axis=True))
    assert batch.sum_per_row(batch.steps["reward"]).tolist() == [1, 2, 3]
    assert batch.rows["group_id"].tolist() == [0, 0, 1]


def test_a_proto_refuses_arrays_of_another_length():
    with pytest.raises(ValueError, match="group_ids has 3 entries for 2 rows"):
        DataProto.from_dict({"x": torch.zeros(2)}, {"group_ids": [1, 2, 3]})
