"""Several learners that exchange through NCCL. One GPU is enough, since they share it."""

import shutil

import pytest
import torch
from below_flow import train_to
from builders import CUDA
from ranks import on_learners, repeat_update
from runs import IN_PROCESS, metrics
from tiny_models import text_config

from rllib_lite import load_config
from rllib_lite.storage import storage_at
from rllib_lite.storage.checkpoints import read_weights
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Checkpoint

pytestmark = pytest.mark.parametrize("device", [CUDA])

SHORT = ("iterations=2", "evaluation.every=null", "learner.bf16=true")
UNEVEN = ("language.token_budget=150", "rollout.groups=3", "language.kl_coef=0.1")
FULL = ("language.lora_rank=null", "algorithm.learning_rate=1e-3")


def weights_of(storage, checkpoint):
    tensors = read_weights(storage, checkpoint.weights).tensors
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("sharding", ["none", "fsdp"])
@pytest.mark.parametrize("settings", [(), FULL], ids=["adapter", "all weights"])
def test_two_learners_move_the_weights_as_one_does(tiny, tmp_path, device, sharding, settings):
    config = text_config(tiny(), f"learner.device={device}", *SHORT, *UNEVEN, *settings)
    train_to(2, load_config(config, *IN_PROCESS), run := tmp_path / "alone")
    storage = storage_at(shutil.copytree(run, tmp_path / "together"))
    together = load_config(config, "learner.workers=2", f"learner.sharding={sharding}")

    history = History.of(run)
    checkpoint = Checkpoint(
        iteration=0, weights=history.checkpoint("first").weights, weights_digest=""
    )
    start = weights_of(storage, checkpoint)

    for line in metrics(run):  # Each update has new learners, which load the state before it.
        trained, _ = on_learners(together, storage, repeat_update, run, checkpoint)
        assert trained.metrics["grad_norm"] == pytest.approx(line["grad_norm"], rel=0.1)
        checkpoint = checkpoint.after([]).with_state(trained)

    expected = weights_of(history.storage, history.checkpoint()) - start
    found = weights_of(storage, checkpoint) - start
    # Adam's first steps go by a gradient's sign, which bfloat16 flips where it is nearly zero.
    assert torch.cosine_similarity(found, expected, dim=0) > 0.9
