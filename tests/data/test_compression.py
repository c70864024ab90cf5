"""Compressed rollout files: that they are small, come back whole, and open in other tools."""

import duckdb
import polars
import pyarrow.dataset
import pytest
import torch
from below_flow import train, train_to
from runs import small

from rllib_lite.data import Batch
from rllib_lite.data.arrow import is_compressed, join_compressed

SCREEN = (
    "env.id=simulators:Screen",
    "model.channels=[2]",
    "rollout.steps=60",
    "evaluation.every=null",
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("screen")
    train_to(2, small(*SCREEN), folder)
    return sorted(folder.glob("rollouts/*"))


def test_images_are_compressed_and_come_back_whole(stored):
    batch = Batch.read(stored[0])
    assert stored[0].stat().st_size < batch.steps["obs"].nbytes / 50
    time = torch.arange(batch.num_steps) - batch.per_step(batch.offsets[:-1])
    shades = ((batch.per_step(batch.rows["seed"]) + time) % 256).byte()
    assert torch.equal(batch.steps["obs"], shades.view(-1, 1, 1, 1).expand(-1, 4, 84, 84))


def test_other_tools_read_them(stored):
    rollouts = pyarrow.dataset.dataset(stored[0], format="arrow")  # noqa: F841
    assert duckdb.sql("select sum(len(reward)) from rollouts").fetchall() == [(240,)]
    assert polars.read_ipc(stored[0])["obs"].list.len().sum() == 240


def test_parts_are_joined_as_batches_are(stored, tmp_path):
    join_compressed(stored, tmp_path / "both")
    joined = Batch.read(tmp_path / "both")
    expected = Batch.concat([Batch.read(path) for path in stored])
    exactly = {"equal_nan": True, "rtol": 0, "atol": 0}
    torch.testing.assert_close(joined.rows.to_dict(), expected.rows.to_dict(), **exactly)
    torch.testing.assert_close(joined.steps.to_dict(), expected.steps.to_dict(), **exactly)
    assert torch.equal(joined.offsets, expected.offsets)


def test_the_setting_changes_no_result(tmp_path):
    digests = set()
    for setting, expected in (("auto", False), ("zstd", True)):
        config = small("iterations=2", f"storage.compression={setting}")
        train_to(1, config, tmp_path / setting)
        digests.add(train(config, tmp_path / setting)["weights_digest"])
        assert is_compressed(tmp_path / setting / "rollouts/000002.arrow") == expected
    assert len(digests) == 1
