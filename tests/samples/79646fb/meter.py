"""The environment of one of the stored runs: bytes from 0 to 3, and actions from 16 to 30."""

import gymnasium as gym
import numpy as np


class Meter(gym.Env):
    observation_space = gym.spaces.Box(0, 3, (2,), np.uint8)
    action_space = gym.spaces.Box(np.float32([16, -1]), np.float32([30, 3]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.integers(0, 4, 2, np.uint8), {}

    def step(self, action):
        self.steps += 1
        obs = self.np_random.integers(0, 4, 2, np.uint8)
        return obs, -float(np.abs(action - [22, 1]).sum()), self.steps == 5, False, {}
