"""Batches, configs and collectors for tests."""

import numpy as np
import pytest
import torch

from rllib_lite import load_config
from rllib_lite.algorithms.trainer import Trainer
from rllib_lite.base.peers import Peers
from rllib_lite.data import Batch, DataProto
from rllib_lite.data.fields import leaves, nest, offsets_of
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.policies.policy import Policy
from rllib_lite.workers.agents import agent_for

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
BOTH_PATHS = pytest.mark.parametrize("path", ["learner.fast_path=true", "learner.fast_path=false"])
"""Runs a test on the fast path and on the plain one. Its parameter `path` is an override."""


def batch_of(rewards, groups=None, ends=None, episodes=None, **step_fields):
    """A batch with a row for each list of rewards."""
    count, flat = len(rewards), torch.tensor([r for row in rewards for r in row]).float()
    rows = {
        ("group_id",): torch.tensor(groups or [0] * count),
        ("episode_id",): torch.tensor(episodes or list(range(count))),
        ("end",): torch.tensor(ends or [0] * count, dtype=torch.int8),
    }
    steps = {("reward",): flat, ("loss_mask",): torch.ones_like(flat, dtype=torch.bool)}
    steps |= {(name,): torch.as_tensor(values) for name, values in step_fields.items()}
    offsets = offsets_of(torch.tensor([len(row) for row in rewards]))
    return Batch(nest(rows, count), nest(steps, len(flat)), offsets)


def grouped_batch(returns):
    """One-step episodes; `returns` has a list for each group."""
    groups = [group for group, own in enumerate(returns) for _ in own]
    return batch_of([[value] for own in returns for value in own], groups)


def grouped_proto(returns, trailing_axis=False):
    batch = grouped_batch(returns)
    scores = torch.zeros(len(batch), 3)
    scores[:, -1] = batch.steps["reward"]
    tensors = {
        "original_rm_scores": scores[..., None] if trailing_axis else scores,
        "loss_mask": torch.ones(len(batch), 3),
    }
    return DataProto.from_dict(
        tensors, {"group_ids": batch.rows["group_id"].numpy().astype(object)}
    )


def assert_same_batch(one, other):
    assert one.offsets.tolist() == other.offsets.tolist()
    for level in ("rows", "steps"):
        ours, theirs = leaves(getattr(one, level)), leaves(getattr(other, level))
        assert ours.keys() == theirs.keys()
        for key in ours:
            torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0, equal_nan=True)
    np.testing.assert_equal(one.text, other.text)


def config_for(env, *overrides, **kwargs):
    return load_config({"env": {"id": env, "kwargs": kwargs}}, *overrides)


def collector_for(config, rank=0, factory=None):
    """A collector at the start of a run. Its policy is `collector.player.policy`."""
    factory = factory or EnvFactory.find(config.env)
    policy = Policy.for_run(config, factory.spaces())
    collector = agent_for(config).policies.collector(policy, factory, rank, None)
    collector.restore(None)
    return collector


def trainer_for(config, policy, device="cpu", peers=None, backend=None):
    """`backend` is a class to use in place of the fastest."""
    policy, device = policy.to(device), torch.device(device)
    chosen = (
        backend(policy, config, device)
        if backend
        else agent_for(config).policies.backend(policy, device)
    )
    return Trainer(config, policy, chosen, device, peers or Peers())
