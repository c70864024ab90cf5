import numpy as np
import pytest
import torch
from gymnasium import spaces

from rllib_lite.agents.control.acting import numpy_forward, torch_forward
from rllib_lite.config.schema import ModelConfig
from rllib_lite.policies.policy import Policy


@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("normalize", [False, True])
def test_the_numpy_forward_pass_equals_torchs(shape, activation, normalize):
    config = ModelConfig(activation=activation, normalize_observations=normalize)
    policy = Policy(spaces.Box(-99, 99, shape, np.float64), spaces.Discrete(3), config, False)
    obs = np.random.default_rng(0).normal(2, 3, (20, *shape))
    policy.observe([torch.tensor(obs / 10)])
    with torch.no_grad():
        expected = torch_forward(policy)([obs])
    np.testing.assert_allclose(numpy_forward(policy)([obs]), expected, rtol=1e-4, atol=1e-6)
