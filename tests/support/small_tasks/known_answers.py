"""Tasks whose best policy is known by hand. Each once defeated the defaults."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class _Task(gym.Env):
    observation_space = Discrete(1)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.first_observation(), {}

    def first_observation(self):
        return 0


class Lottery(_Task):
    """Action 0 pays 2. Action 1 usually pays nothing, but is worth 6."""

    def step(self, action):
        prize = 20.0 if self.np_random.random() < 0.3 else 0.0
        return 0, prize if action else 2.0, True, False, {}


class Plank(_Task):
    """Stopping pays 0.5. Action 0 twice pays 1, but another second action costs 50."""

    observation_space = Discrete(2)
    action_space = Discrete(4)

    def step(self, action):
        self.steps += 1
        if self.steps == 2:
            return 1, -50.0 if action else 1.0, True, False, {}
        if action == 0:
            return 1, 0.0, False, False, {}
        return 0, 0.5, True, False, {}


class Count(_Task):
    """Pays 1 for saying whether a whole number is below 10,050."""

    observation_space = Box(10_000, 10_100, (1,), np.int64)

    def first_observation(self):
        self.count = self.np_random.integers(10_000, 10_100, 1)
        return self.count

    def step(self, action):
        return self.count, float(action == (self.count[0] < 10_050)), True, False, {}


class Valve(_Task):
    """The best opening, of 0 to 100, is 70."""

    action_space = Box(0, 100, (1,))

    def step(self, action):
        return 0, -abs(float(action[0]) - 70), True, False, {}


class BrokenValve(Valve):
    def step(self, action):
        return 1 / 0


class Patience(_Task):
    """Action 0 pays 5,000 at once. Action 1 pays 10,000 a step later."""

    observation_space = Box(0, 2, (1,))

    def first_observation(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        self.steps += 1
        if self.steps == 1:
            self.waits = bool(action)
            return np.float32([1 + self.waits]), 0.0 if self.waits else 5000.0, False, False, {}
        return np.float32([1 + self.waits]), 10_000.0 * self.waits, True, False, {}


class Sign(_Task):
    """Three times, a number is shown in the given units, and its sign is to be named.

    `info["right"]` is the share of right answers, whatever the units of the reward.
    """

    def __init__(self, scale=1.0, shift=0.0, reward_scale=1.0, reward_shift=0.0, continuous=False):
        self.units = (scale, shift)
        self.reward_units = (reward_scale, reward_shift)
        self.observation_space = Box(-np.inf, np.inf, (1,))
        self.action_space = Box(0, 1, (1,)) if continuous else Discrete(2)

    def first_observation(self):
        self.right = 0
        return self._next_observation()

    def _next_observation(self):
        self.number = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.3, 1)
        scale, shift = self.units
        return np.float32([scale * (self.number + shift)])

    def step(self, action):
        self.steps += 1
        is_right = (np.ravel(action)[0] > 0.5) == (self.number > 0)
        self.right += int(is_right)
        scale, shift = self.reward_units
        reward = scale * (float(is_right) + shift)
        return self._next_observation(), reward, self.steps == 3, False, {"right": self.right / 3}
