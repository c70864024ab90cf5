"""The compiled kernels against torch, and their promise of the same bits anywhere."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from below_flow import train, train_to
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import metrics, small

from rllib_lite import kernels
from rllib_lite.agents.control.acting import actor_for
from rllib_lite.algorithms.backend import Descent
from rllib_lite.algorithms.backends.autograd import AutogradBackend, Observations
from rllib_lite.algorithms.backends.compiled import CompiledBackend
from rllib_lite.algorithms.learner import Learner, Peers
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.ppo import ClippedLoss
from rllib_lite.algorithms.samples import Samples, Steps
from rllib_lite.config.schema import ModelConfig
from rllib_lite.policies.policy import Policy

CPU = torch.device("cpu")
ACTIONS = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 20), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3)),
    st.builds(spaces.Box, st.just(-1), st.sampled_from([1, 4]), st.tuples(st.integers(1, 18))),
)


@st.composite
def policies(draw):
    actions = draw(ACTIONS)
    observations = draw(
        st.builds(spaces.Box, st.just(-9), st.just(9), st.tuples(st.integers(1, 70)))
        | st.builds(spaces.Discrete, st.integers(2, 9))
    )
    model = ModelConfig(
        hidden=draw(st.lists(st.integers(1, 130), max_size=3)),
        activation=draw(st.sampled_from(["tanh", "relu"])),
    )
    is_masked = not isinstance(actions, spaces.Box) and draw(st.booleans())
    policy = Policy(observations, actions, model, draw(st.booleans()), is_masked=is_masked)
    torch.manual_seed(0)
    for parameter in policy.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    policy.is_compiled = True
    return policy


def observations_for(policy, rows):
    space, rng = policy.observation_space, np.random.default_rng(rows)
    obs = [
        np.float32(rng.normal(size=(rows, *space.shape)))
        if space.shape
        else rng.integers(space.n, size=rows)
    ]
    if policy.is_masked:
        obs.append(rng.random((rows, policy.distribution.size)) < 0.6)
        obs[-1][
            :, np.cumsum(np.ravel(getattr(policy.action_space, "nvec", obs[-1].shape[1]))) - 1
        ] = True
    return obs


def played(policy, obs, episodes, rng):
    actor, notes = actor_for(policy, [], episodes, 0 * episodes), np.zeros((len(episodes), 2), "f")
    actor.begin(rng)
    return actor.act(obs, 0, notes).copy(), notes


@settings(max_examples=40)
@given(policies(), st.integers(1, 150))
def test_acting_is_torchs_and_each_row_stands_alone(policy, rows):
    obs, episodes = observations_for(policy, rows), np.arange(rows)
    actions, notes = played(policy, obs, episodes, np.random.default_rng(0))
    with torch.no_grad():
        outputs, _ = policy([*map(torch.from_numpy, obs)])
        expected = torch.stack(policy.distribution.assess(outputs, torch.from_numpy(actions)), 1)
    np.testing.assert_allclose(notes, expected, rtol=1e-4, atol=1e-4)
    greedy = policy.distribution.choose(outputs.numpy())
    np.testing.assert_allclose(played(policy, obs, episodes, None)[0], greedy, rtol=1e-4, atol=1e-4)
    alone = played(policy, [leaf[-1:] for leaf in obs], episodes[-1:], np.random.default_rng(0))
    assert (alone[0].tobytes(), alone[1].tobytes()) == (actions[-1].tobytes(), notes[-1].tobytes())


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
def test_it_samples_what_it_claims(space):
    policy = Policy(spaces.Box(0, 1, (1,)), space, ModelConfig(hidden=[]), False)
    policy.is_compiled, bias = True, torch.tensor([0.1, 0.3, 0.6]).log()[: policy.distribution.size]
    policy.model.actor[0].bias.data = bias
    obs, rng = [np.zeros((40_000, 1), "f")], np.random.default_rng(0)
    actions, _ = played(policy, obs, np.arange(40_000), rng)
    if space.shape:
        np.testing.assert_allclose(actions.mean(0), bias, atol=0.02)
        np.testing.assert_allclose(np.cov(actions.T), np.eye(2), atol=0.03)
    else:
        np.testing.assert_allclose(np.bincount(actions) / 40_000, [0.1, 0.3, 0.6], atol=0.01)


@settings(max_examples=60)
@given(policies(), st.integers(1, 700), st.sampled_from([None, 0.01]))
def test_losses_gradients_and_steps_are_autograds(policy, rows, max_norm):
    obs = observations_for(policy, rows)
    actions, notes = played(policy, obs, np.arange(rows), np.random.default_rng(0))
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
    assert ours[:2] == (pytest.approx(theirs[0], rel=1e-3, abs=1e-5), theirs[1])
    # After one step, the first moment is a tenth of the gradient.
    torch.testing.assert_close(
        ours[3], theirs[3], rtol=1e-3, atol=1e-4 * theirs[3].abs().max() + 1e-8
    )
    torch.testing.assert_close(ours[2], theirs[2], rtol=0, atol=1e-4)


def test_a_run_learns_as_with_autograd(tmp_path):
    """One minibatch an epoch, since the two shuffle differently. A micro-batch turns it off."""
    settings = ("iterations=1", "algorithm.minibatch_size=96", "algorithm.epochs=30")
    lines = []
    for name, more in (("ours", []), ("theirs", ["learner.micro_batch_size=96"])):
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


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("pendulum-ppo", "cartpole-grpo")]


@pytest.mark.parametrize("recipe", ["cartpole-ppo", *SLOW])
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
    assert "back end was CompiledBackend, now FusedBackend" in caplog.text
