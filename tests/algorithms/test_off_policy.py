import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from below_flow import evaluate, retrain, train
from builders import BOTH_PATHS, CUDA, config_for, trainer_for
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import metrics, off_policy, small
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from rllib_lite import load_config, load_policy
from rllib_lite.algorithms import Network, Transitions, repeat
from rllib_lite.algorithms.state import AlgorithmState
from rllib_lite.data import Batch
from rllib_lite.errors import InputError
from rllib_lite.jobs.exports import export_run
from rllib_lite.policies.exploring import EpsilonGreedy, Squashed
from rllib_lite.policies.policy import Policy, seeded

BOX = spaces.Box(-1, 1, (1,))
PLAIN = "learner.fast_path=false"


def algorithm_for(name, action, *overrides, obs=BOX, device="cpu"):
    data = ["offline.data=any"] * (name in ("bc", "iql"))
    config = config_for("any", f"algorithm.type={name}", *data, *overrides)
    return trainer_for(config, Policy.for_run(config, (obs, action)), device).algorithm


def constant(network, *biases):
    """Make each of its stacks give its bias, whatever it is shown."""
    for stack, bias in zip(network._stacks, biases, strict=True):
        stack[-1].weight.data.zero_()
        stack[-1].bias.data.copy_(torch.tensor(bias))


def steps_of(units, reward, discount, next_mask=None):
    obs, units = [torch.zeros(len(reward), 1)], torch.tensor(units).float()
    following = obs + ([torch.tensor(next_mask)] if next_mask else [])
    return Transitions(obs, following, units, units, torch.tensor(reward), torch.tensor(discount))


@pytest.mark.parametrize(("delta", "losses"), [("null", [9 / 8, 1 / 8]), (1, [1, 1 / 8])])
def test_dqn_values_the_policys_best_legal_action_by_the_target(delta, losses):
    overrides = ("env.action_mask=true", f"algorithm.huber_delta={delta}", PLAIN)
    dqn = algorithm_for("dqn", spaces.Discrete(3), *overrides)
    constant(dqn.values, [1.0, 2.0, 9.0])
    constant(dqn.target, [7.0, 4.0, 8.0])
    steps = steps_of([[1, 0, 0], [0, 1, 0]], [0.5, 1.5], [0.5, 0.0], [[True, True, False]] * 2)
    # The targets are 0.5 + 0.5 * 4 and 1.5. So the errors are 1.5 and 0.5.
    assert dqn._step(steps, 1e-3)["loss"].item() == pytest.approx(sum(losses) / 2)


def test_sacs_losses_and_the_way_that_its_temperature_goes():
    sac = algorithm_for(
        "sac", BOX, "algorithm.initial_temperature=0.5", "algorithm.tau=0.25", PLAIN
    )
    constant(sac.actor, [0.0, -10.0])
    constant(sac.critics, [1.0], [3.0])
    constant(sac.targets, [6.0], [4.0])
    with seeded(0):
        noise = torch.randn(1, 1).item()
    with seeded(0):
        terms = sac._step(steps_of([[0.0]], [2.0], [0.5]))
    target = 2 + 0.5 * (4 - 0.5 * (10 - noise**2 / 2 - math.log(2 * math.pi) / 2))
    assert terms["critic_loss"].item() == pytest.approx(
        ((1 - target) ** 2 + (3 - target) ** 2) / 2, 1e-5
    )
    assert sac.targets._stacks[0][-1].bias.item() == pytest.approx(6 - 0.25 * 5, abs=1e-3)
    assert terms["entropy"] < -1  # Below the target, so the temperature rises by one step of Adam.
    assert sac.log_temperature[0].item() == pytest.approx(math.log(0.5) + 3e-4, abs=1e-6)


@BOTH_PATHS
def test_iqls_losses(path):
    iql = algorithm_for("iql", BOX, "algorithm.learning_rate=1e-12", path)
    constant(iql.value, [5.0])
    constant(iql.critics, [1.0], [2.0])
    constant(iql.targets, [3.0], [4.0])
    terms = iql._step(steps_of([[0.0], [0.0]], [1.0, 1.0], [0.5, 0.0]))
    assert terms["value_loss"].item() == pytest.approx(0.3 * 2**2)
    assert terms["critic_loss"].item() == pytest.approx((2.5**2 + 1.5**2 + 0 + 1) / 4)


def test_squashed_actions_have_torchs_density_and_the_spaces_bounds():
    distribution, outputs = Squashed(spaces.Box(16, 28, (2,))), torch.randn(500, 4) / 2
    distribution.random_share.zero_()
    theirs = TransformedDistribution(
        Normal(outputs[:, :2], outputs[:, 2:].exp() / 4), TanhTransform()
    )
    outputs[:, 2:] -= math.log(4)
    units, log_prob = distribution.sample(outputs)
    torch.testing.assert_close(log_prob, theirs.log_prob(units).sum(1), atol=2e-2, rtol=0)
    noise = np.random.default_rng(0).random((500, distribution.noise_size))
    actions = torch.from_numpy(distribution.choose(outputs.numpy(), noise))
    assert 16 <= actions.min() < 18 < 26 < actions.max() <= 28
    expected = theirs.log_prob((actions - 22) / 6).sum(1)
    torch.testing.assert_close(
        distribution.assess(outputs, actions)[0], expected, atol=2e-2, rtol=0
    )


def test_a_random_action_is_a_legal_one():
    distribution = EpsilonGreedy(spaces.Discrete(3, start=1))
    distribution.random_share.fill_(0.4)
    outputs = np.tile(np.float32([-5, -1e9, -2]), (4000, 1))
    actions = distribution.choose(outputs, np.random.default_rng(0).random((4000, 2)))
    assert np.bincount(actions)[1:] / 4000 == pytest.approx([0.2, 0, 0.8], abs=0.02)
    log_prob, _ = distribution.assess(torch.tensor(outputs[:2]), torch.tensor([1, 3]))
    assert log_prob.exp().tolist() == pytest.approx([0.2, 0.8])


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([1, 7, 16, 65, 256]), max_size=2),
    st.sampled_from([1, 30, 64, 65, 200]),
    st.integers(1, 20),
    st.sampled_from(["tanh", "relu"]),
)
def test_compiled_networks_equal_autograds(hidden, rows, inputs, activation):
    def results(is_fast):
        sizes = f"model.hidden={hidden}", f"algorithm.critic_hidden={hidden}"
        more = f"model.activation={activation}", f"learner.fast_path={is_fast}"
        sac = algorithm_for("sac", BOX, *sizes, *more, obs=spaces.Box(-1, 1, (inputs,)))
        assert bool(sac.actor.compiled_layers) == is_fast
        obs = [torch.randn(rows, inputs, generator=torch.Generator().manual_seed(0))]
        action = sac.actor(obs).sum(1, keepdim=True) + sac.actor([-obs[0]])[:, :1]
        values = sac.critics(obs, action, frozen=True), sac.critics(obs, action.detach())
        (values[0].square().mean() + values[1].sin().mean()).backward()
        both = sac.actor._module, sac.critics._module
        gradients = [own.grad.clone() for module in both for own in module.parameters()]
        sac.critics.descend(sac.critics(obs, action.detach()).mean(), 1e-3, max_grad_norm=0.1)
        return values, gradients, sac.critics.state_dict()

    torch.testing.assert_close(results(True), results(False), atol=5e-5, rtol=1e-3)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["sac", "dqn"]),
    st.lists(st.sampled_from([1, 7, 16, 65]), max_size=2),
    st.sampled_from([1, 30, 64, 65, 330]),
    st.integers(1, 18),
    st.integers(2, 5),
    st.sampled_from(["tanh", "relu"]),
    st.sampled_from(["null", 0.5]),
)
def test_the_kernel_makes_the_plain_updates(
    name, hidden, rows, inputs, width, activation, huber_delta
):
    own = {
        "sac": [
            f"algorithm.critic_hidden={hidden}",
            "algorithm.initial_temperature=0.3",
            "algorithm.tau=0.1",
        ],
        "dqn": [
            "env.action_mask=true",
            "algorithm.target_every=2",
            "algorithm.max_grad_norm=0.1",
            f"algorithm.huber_delta={huber_delta}",
        ],
    }[name]
    rate = {"rate": 2e-4} if name == "dqn" else {}
    own += (
        f"model.hidden={hidden}",
        f"model.activation={activation}",
        f"algorithm.minibatch_size={rows}",
    )
    action = spaces.Box(-1, 1, (width,)) if name == "sac" else spaces.Discrete(width)
    with seeded(0):
        obs, next_obs = ([torch.randn(3 * rows, inputs)] for _ in range(2))
        units = torch.rand(3 * rows, width)
        if name == "dqn":
            next_obs.append(torch.rand(3 * rows, width) < 0.7)
            units = torch.eye(width)[units.argmax(1)]
        steps = Transitions(
            obs, next_obs, units, units, torch.randn(3 * rows), torch.rand(3 * rows)
        )
    fast, plain = (
        algorithm_for(name, action, *own, path, obs=spaces.Box(-1, 1, (inputs,)))
        for path in ("learner.fast_path=true", PLAIN)
    )
    with seeded(1):
        noise = torch.randn(2, 3 * rows, width).split(rows, 1)
    draws = (half for pair in noise for half in pair)
    minibatches = [steps.each(lambda t, at=at: t.split(rows)[at]) for at in range(3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn_like", lambda _: next(draws))
        after = getattr(plain, "_copy_if_due", dict)
        expected = repeat(partial(plain._step, **rate), minibatches, plain.learner, after)
    change_both = f"kernels/{name}.py no longer computes what {name.upper()}._step does"
    with seeded(1):
        terms = fast._make_updates(SimpleNamespace(draws=lambda **_: [steps]), **rate)
    assert terms == pytest.approx(expected, rel=1e-3, abs=1e-5), change_both
    states = [
        AlgorithmState(one, [one.learner]).save() | one.learner.policy.state_dict()
        for one in (fast, plain)
    ]
    torch.testing.assert_close(*states, atol=2e-5, rtol=1e-3, msg=change_both)


def test_the_number_of_threads_changes_no_weight(tmp_path):
    large = "model.hidden=[256, 256]", "algorithm.minibatch_size=200", "iterations=3"
    runs = [
        train(off_policy("sac", *large, f"learner.threads={n}"), tmp_path / str(n)) for n in (1, 2)
    ]
    assert runs[0]["weights_digest"] == runs[1]["weights_digest"]


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("name", ["dqn", "iql"])
def test_a_cuda_graph_makes_the_updates_of_a_cpu(name, device):
    def weights(on):
        action = spaces.Discrete(2) if name == "dqn" else spaces.Box(-1, 1, (2,))
        own = algorithm_for(name, action, device=on)
        for one in vars(own).values():
            for parameter in one._module.parameters() if isinstance(one, Network) else ():
                parameter.data.copy_(torch.arange(parameter.numel()).sin().view_as(parameter) / 9)
        batches = [steps_of([[1, 0], [0, 1]], [n, -1.0], [0.5, 0.0]) for n in range(6)]
        step = partial(own._step, rate=3e-4) if name == "dqn" else own._step
        repeat(step, [steps.each(lambda t: t.to(on)) for steps in batches], own.learner)
        return {name: value.cpu() for name, value in own.learner.policy.state_dict().items()}

    torch.testing.assert_close(weights(device), weights("cpu"), atol=3e-4, rtol=0)


LEARNS = (
    "iterations=12",
    "rollout.steps=16",
    "algorithm.updates_per_step=1",
    "evaluation.every=null",
)
WIDER = "algorithm.replay_steps=999", "algorithm.minibatch_size=32", "algorithm.learning_rate=5e-3"


@pytest.mark.parametrize(
    "env", ["{id: 'toy_envs:Spot'}", "{id: 'simulators:Doors', action_mask: true}"]
)
def test_dqn_learns_from_images_and_under_masks(tmp_path, env):
    more = f"env={env}", "evaluation.final_episodes=20", "algorithm.n_step=1", "algorithm.gamma=0"
    first = train(
        off_policy("dqn", *LEARNS, *more, "algorithm.learning_starts=9999"), tmp_path / "a"
    )
    assert (
        train(off_policy("dqn", *LEARNS, *WIDER, *more), tmp_path / "b")["eval_return"]
        > first["eval_return"] + 0.4
    )


def test_sac_learns_actions_in_the_environments_units_and_exports_them(tmp_path):
    more = (
        "env={id: 'toy_envs:Thermostat', kwargs: {low: 16, high: 28}}",
        "algorithm.initial_temperature=0.001",
    )
    train(
        off_policy("sac", *LEARNS, *WIDER, *more, "algorithm.critic_hidden=[64, 64]"),
        tmp_path / "run",
    )
    policy = load_policy(tmp_path / "run")
    obs = policy.tree.leaves[0].empty(2)
    assert policy.act(obs[0]) == pytest.approx(20.5, abs=1)
    export_run(tmp_path / "run", tmp_path / "policy.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(exported, policy.act(obs), atol=1e-4)
    first, last = (Batch.read(tmp_path / f"run/rollouts/{n:06}.arrow").steps for n in (1, 12))
    assert first["log_prob"].tolist() == pytest.approx([math.log(0.5)] * 32)
    assert last["action"].std() < first["action"].std()


def test_dqn_keeps_to_its_schedule_and_is_evaluated_exported_and_promoted(tmp_path):
    config = off_policy("dqn", "algorithm.epsilon_steps=64", "algorithm.epsilon=0.2")
    train(config, run := tmp_path / "run")
    assert [line["epsilon"] for line in metrics(run)][:5] == pytest.approx(
        [0.8, 0.6, 0.4, 0.2, 0.2]
    )
    assert [line["updates"] for line in metrics(run)] == [0, *[4] * 6]
    train(config, tmp_path / "next", run)
    assert [line["epsilon"] for line in metrics(tmp_path / "next")] == pytest.approx([0.2] * 7)
    assert evaluate(run, episodes=3, best=True)["episodes"] == 3
    export_run(run, tmp_path / "policy.pt2")
    obs = torch.randn(9, 4)
    (exported,) = torch.export.load(tmp_path / "policy.pt2").module()(obs)
    assert exported.tolist() == load_policy(run).act(obs.numpy()).tolist()
    assert retrain(config, tmp_path / "job")["event"] == "promoted"


@pytest.mark.parametrize("name", ["sac", "dqn"])
@pytest.mark.parametrize("model", ["Valueless", "InPlace"])
def test_a_users_network_is_trained(tmp_path, name, model):
    config = off_policy(name, f"model={{id: 'toy_models:{model}'}}", "storage.keep_checkpoints=9")
    train(config, tmp_path)
    first = load_config(config, "iterations=1")
    before, after = (
        load_policy(own) for own in (train(first, tmp_path / "0")["run_dir"], tmp_path)
    )
    assert not torch.equal(next(before.parameters()), next(after.parameters()))


def test_defaults_suit_the_algorithm_and_give_way():
    sac = config_for("any", "algorithm.type=sac")
    assert (sac.model.hidden, sac.model.activation, sac.rollout.envs) == ((256, 256), "relu", 1)
    own = config_for("any", "algorithm.type=dqn", "model.hidden=[8]", "rollout.workers=3")
    assert (own.model.hidden, own.model.activation, own.rollout.envs) == ((8,), "relu", 1)
    assert load_config(own) == own


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("sac", "algorithm.clip_low=0.1", "clip_low is a setting of ppo, not of sac"),
        ("dqn", "algorithm.tau=0.1", "tau is a setting of sac, not of dqn"),
        ("sac", "env.id=CartPole-v1", r"sac takes a Box with bounds.*use dqn or ppo"),
        ("dqn", "env.id=Pendulum-v1", r"dqn takes Discrete actions.*use sac or ppo"),
        ("dqn", "model.memory=lstm", "model.memory does not apply to dqn"),
        ("dqn", "model={id: 'toy_models:LayersFirst'}", "LayersFirst"),
        ("dqn", "learner.workers=2", "learner.workers above 1 does not apply"),
        ("sac", "rollout.mode=groups", "does not apply to sac"),
        ("sac", "offline.data=logs.csv", "for offline.data, set algorithm.type to bc or iql"),
        ("sac", "algorithm={type: iql}", "iql learns from logged steps; name them"),
    ],
)
def test_what_does_not_suit_is_refused(tmp_path, name, override, message):
    with pytest.raises(InputError, match=message):
        train(off_policy(name, override), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_ppo_is_told_of_another_algorithms_setting():
    with pytest.raises(InputError, match="tau is a setting of sac, not of ppo"):
        small("algorithm.tau=0.1")
