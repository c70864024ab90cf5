"""The parts of a policy, against torch's distributions and values worked out by hand."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions
from toy_envs import ACTIONS, NESTED

from rllib_lite.base.spaces import SpaceTree
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.errors import InputError
from rllib_lite.policies import Encoder
from rllib_lite.policies.distributions import distribution_for
from rllib_lite.policies.moments import RunningMoments
from rllib_lite.policies.policy import Policy


def reference(name, outputs, actions):
    """torch's own distributions, and the actions as they take them."""
    flat = actions.reshape(len(actions), -1)
    if name == "discrete":
        return [(distributions.Categorical(logits=outputs), flat[:, 0] - 5)]
    if name == "multi-discrete":
        first, second = (
            distributions.Categorical(logits=part) for part in outputs.split([2, 3], 1)
        )
        return [(first, flat[:, 0] + 1), (second, flat[:, 1] - 2)]
    if name == "multi-binary":
        per_entry = distributions.Bernoulli(logits=outputs)
    else:
        # No Box here is from -1 to 1, so the standard deviation is halved.
        per_entry = distributions.Normal(outputs, np.exp(-0.5) / 2)
        centre, scale = {"box": (0, 0.5), "scalar-box": (0.5, 0.5), "integer-box": (0, 2)}[name]
        flat = (flat - centre) / scale
    return [(distributions.Independent(per_entry, 1), flat.float())]


@pytest.mark.parametrize("name", ACTIONS)
def test_distributions_equal_torchs_and_sample_what_they_claim(name):
    rng = np.random.default_rng(0)
    distribution = distribution_for(ACTIONS[name], -0.5)
    outputs = torch.tensor(rng.normal(size=distribution.size)).float().expand(20_000, -1)
    noise = rng.random((20_000, distribution.noise_size))
    actions = torch.tensor(distribution.choose(outputs.numpy(), noise))
    log_prob, entropy = distribution.assess(outputs, actions)
    references = reference(name, outputs, actions)
    torch.testing.assert_close(log_prob, sum(part.log_prob(value) for part, value in references))
    torch.testing.assert_close(entropy, sum(part.entropy() for part, _ in references))
    assert -log_prob.mean().item() == pytest.approx(entropy[0].item(), abs=0.03)

    greedy_action = torch.tensor(distribution.choose(outputs[:1].numpy()))
    greedy_log_prob, _ = distribution.assess(outputs[:1], greedy_action)
    assert greedy_log_prob >= log_prob.max() - 1e-6


def test_the_encoder_by_hand():
    space = spaces.Tuple(
        [
            spaces.Discrete(3, start=-1),
            spaces.MultiDiscrete([2, 2], start=[1, 0]),
            spaces.Box(0, 255, (1, 1), np.uint8),
            spaces.Box(-9, 9, ()),
        ]
    )
    obs = [torch.tensor([0]), torch.tensor([[2, 0]]), torch.tensor([[[51]]]).byte(), torch.ones(1)]
    assert Encoder(space)(obs)[0].tolist() == pytest.approx([0, 1, 0, 0, 1, 1, 0, 0.2, 1])


def test_running_moments_equal_those_of_all_values():
    values = torch.randn(50, 2).double() * 3 + 1000
    moments = RunningMoments((2,))
    for part in values.split([1, 30, 19]):
        moments.update(part)
    torch.testing.assert_close(moments.mean, values.mean(0))
    torch.testing.assert_close(moments.variance, values.var(0, correction=0))


@pytest.mark.parametrize("name", ACTIONS)
def test_a_policy_rebuilt_from_json_has_the_same_spaces_and_acts_within_them(name):
    spec = Policy(NESTED, ACTIONS[name], ModelConfig(initial_log_std=3), True).spec()
    policy = Policy.from_spec(json.loads(json.dumps(spec, allow_nan=False)))
    assert (policy.observation_space, policy.action_space) == (NESTED, ACTIONS[name])
    for deterministic in (True, False):
        action = policy.act(NESTED.sample(), deterministic=deterministic)
        assert ACTIONS[name].contains(np.asarray(action))


def test_building_a_policy_leaves_the_callers_random_stream_alone():
    before = torch.get_rng_state()
    Policy(NESTED, ACTIONS["box"], ModelConfig(), True)
    assert torch.equal(torch.get_rng_state(), before)


def test_act_refuses_what_is_no_observation():
    policy = Policy(spaces.Box(0, 1, (4,)), spaces.Discrete(2), ModelConfig(), True)
    with pytest.raises(InputError, match=r"obs has shape \(4, 2\); act takes one observation"):
        policy.act(np.zeros((4, 2)))
    with pytest.raises(
        InputError, match=r"act takes one observation or a batch, where obs is in Box"
    ):
        policy.act((np.zeros(4), {}))
    by_name = spaces.Dict(price=spaces.Box(0, 1, (1,)), stock=spaces.Discrete(9))
    with pytest.raises(InputError, match="act takes a dict with the keys price, stock, and got 7"):
        Policy(by_name, spaces.Discrete(2), ModelConfig(), True).act(7)


def test_a_space_with_nothing_to_observe_is_refused():
    with pytest.raises(
        InputError, match=r"is Dict\('a': Tuple\(Text.*For text, set language.model"
    ):
        SpaceTree(spaces.Dict(a=spaces.Tuple([spaces.Text(3)])))


def test_a_list_of_tuples_is_a_batch():
    policy = Policy(spaces.Tuple([spaces.Discrete(5)] * 2), spaces.Discrete(9), ModelConfig(), True)
    rows = [(0, 1), (2, 3), (4, 0)]
    assert policy.act(rows).tolist() == [policy.act(row) for row in rows]
    with pytest.raises(InputError, match="one observation or a batch"):
        policy.act(np.array(rows))
