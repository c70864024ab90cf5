"""A user's own code, as the runs beside this file were trained on it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from torch import nn


class Shop(gym.Env):
    """Four steps. Each pays more the nearer the action is to the stock in sight."""

    observation_space = gym.spaces.Box(0, 100, (2,))

    def __init__(self, choices=None, api_key=None, prices=None):
        self.api_key = api_key
        self.price = float(Path(prices).read_text()) if prices else 1.0
        self.choices = choices
        self.action_space = gym.spaces.Discrete(choices) if choices else gym.spaces.Box(0, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        reward = -self.price * abs(float(np.sum(action)) - self.stock[0] / 33)
        self.steps += 1
        return self._observe(), float(reward), self.steps == 4, False, {}

    def _observe(self):
        self.stock = self.np_random.uniform(0, 100, 2).astype(np.float32)
        return self.stock


class Model(nn.Module):
    def __init__(self, observation_space, action_space, output_size, password):
        super().__init__()
        self.layer = nn.Linear(2, output_size + 1)

    def forward(self, obs, state):
        self.outputs = self.layer(obs / 100)
        return self.outputs[..., 1:], []

    def value_function(self):
        return self.outputs[..., 0]
