"""An environment whose score is a known function of its arguments, for tests of searches."""

import gymnasium as gym
from gymnasium import spaces


class Hill(gym.Env):
    """One step, which pays -(x - 3)^2 plus noise whatever the action. `unused` has no effect.

    It raises if x is above `cliff`. With a data set, a problem's `bonus` is paid times x.
    """

    action_space = observation_space = spaces.Discrete(2)

    def __init__(self, x=0.0, unused=0.0, noise=0.1, cliff=100):
        self.x = x
        self.noise = noise
        self.cliff = cliff

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bonus = (options or {}).get("problem", {}).get("bonus", 0)
        return 0, {}

    def step(self, action):
        if self.x > self.cliff:
            raise ValueError(f"fell off at {self.x}")
        cost = (self.x - 3) ** 2
        reward = self.bonus * self.x - cost + self.noise * self.np_random.normal()
        return 0, reward, True, False, {"distance": abs(self.x - 3)}
