"""The compiled kernels against torch, and their promise of the same bits anywhere."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from below_flow import train, train_to
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import metrics, small
from small_tasks.random_policies import observations_for, played, policies

from rllib_lite import kernels
from rllib_lite.algorithms.backend import Descent
from rllib_lite.algorithms.backends.autograd import AutogradBackend, Observations
from rllib_lite.algorithms.backends.compiled import CompiledBackend
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.ppo import ClippedLoss
from rllib_lite.algorithms.samples import Samples, Steps
from rllib_lite.base.peers import Peers

CPU = torch.device("cpu")
CHANGE_BOTH = "kernels/ppo.py no longer computes what ClippedLoss does. Change both"


@settings(max_examples=60)
@given(policies(), st.integers(1, 700), st.sampled_from([None, 0.01]))
def test_the_kernel_computes_the_plain_loss(policy, rows, max_norm):
    obs = observations_for(policy, rows)
    actions, notes = played(policy, obs, np.arange(rows), noise_key=0)
    columns = {name: torch.randn(rows) for name in ("advantage", "target")[: 1 + policy.has_critic]}
    columns["log_prob"] = torch.from_numpy(notes[:, 0]) + 0.3 * torch.randn(rows)
    columns |= {"action": torch.from_numpy(actions), "weight": 0.1 + torch.rand(rows)}
    steps = Steps(None, None, None, Samples(Observations([*map(torch.from_numpy, obs)]), columns))
    found = []
    for kind in (CompiledBackend, AutogradBackend):
        own, config = copy.deepcopy(policy), small()
        learner, adam = Learner(config, own, kind(own, config, CPU), CPU, Peers()), FlatAdam(own)
        rules = Descent(None, 1, 1e-3, max_norm)
        (terms,) = learner.descend(ClippedLoss(0.2, 0.3, 0.5, 0.02), steps, adam, rules)
        found.append((terms, adam.steps_taken, *adam.vectors))
    ours, theirs = found
    assert ours[:2] == (pytest.approx(theirs[0], rel=1e-3, abs=1e-5), theirs[1]), CHANGE_BOTH
    # After one step, the first moment is a tenth of the gradient.
    torch.testing.assert_close(
        ours[3], theirs[3], rtol=1e-3, atol=1e-4 * theirs[3].abs().max() + 1e-8, msg=CHANGE_BOTH
    )
    torch.testing.assert_close(ours[2], theirs[2], rtol=0, atol=1e-4, msg=CHANGE_BOTH)


def test_a_run_learns_as_with_autograd(tmp_path):
    """One minibatch an epoch, since the two shuffle differently."""
    settings = ("iterations=1", "algorithm.minibatch_size=96", "algorithm.epochs=30")
    lines = []
    for name, more in (("ours", []), ("theirs", ["learner.fast_path=false"])):
        train(small(*settings, "algorithm.target_kl=0.002", *more), tmp_path / name)
        lines.append(
            {k: v for k, v in metrics(tmp_path / name)[0].items() if v and "seconds" not in k}
        )
    assert lines[0] == pytest.approx(lines[1], rel=1e-3, abs=1e-6)
    assert 1 < lines[0]["updates"] < 30


SIZABLE = (
    "iterations=3",
    "rollout.steps=256",
    "algorithm.minibatch_size=512",
    "model.hidden=[128, 72]",
)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["cartpole-ppo", "pendulum-ppo", "cartpole-grpo"])
def test_threads_and_collectors_change_no_weight(tmp_path, ray_cluster, recipe):
    ways = [["learner.threads=1"], ["learner.threads=2", "rollout.workers=3"]]
    digests = {
        train(small(*SIZABLE, *way, recipe=recipe), tmp_path / way[0])["weights_digest"]
        for way in ways
    }
    assert len(digests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["cartpole-ppo", "pendulum-ppo"])
def test_avx2_changes_no_weight(tmp_path, recipe):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("needs AVX-512 to compare with")
    narrow = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    }
    script = (
        "from below_flow import train; from runs import small;"
        f"print(train(small(*{SIZABLE}, recipe='{recipe}'), '{tmp_path}/a')['weights_digest'])"
    )
    theirs = subprocess.check_output([sys.executable, "-c", script], env=os.environ | narrow)
    assert (
        train(small(*SIZABLE, recipe=recipe), tmp_path / "b")["weights_digest"]
        == theirs.decode().strip()
    )


def test_without_numba_a_run_goes_on_and_says_so(tmp_path, monkeypatch, caplog):
    train_to(1, small(), tmp_path)
    for name in ("acting", "descent"):
        monkeypatch.setitem(sys.modules, f"rllib_lite.kernels.{name}", None)
    kernels.why_unavailable.cache_clear()
    try:
        assert train(small(), tmp_path)["status"] == "finished"
    finally:
        kernels.why_unavailable.cache_clear()
    assert "Numba does not work here" in caplog.text
    assert "update path was compiled kernels, now plain torch" in caplog.text
