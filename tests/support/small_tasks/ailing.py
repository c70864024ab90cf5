"""For each cause that a run can name, a task on which some settings fail for that cause."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Corridor(gym.Env):
    """The goal is `length` steps to the right. Only action 1 goes right, and the others left."""

    def __init__(self, length=6, step_reward=0.0, goal_reward=1.0, actions=2):
        self.length = length
        self.step_reward = step_reward
        self.goal_reward = goal_reward
        self.observation_space = Discrete(length + 1)
        self.action_space = Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return self.at, {}

    def step(self, action):
        self.at = max(self.at + (1 if action == 1 else -1), 0)
        has_arrived = self.at == self.length
        reward = self.step_reward + self.goal_reward * has_arrived
        return self.at, reward, has_arrived, False, {}


class Combination(gym.Env):
    """Playing safe (action 0) pays 1. Of the others, only the one that is shown pays: `prize`."""

    observation_space = Discrete(8)
    action_space = Discrete(9)

    def __init__(self, prize=1.3):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(8))
        return self.shown, {}

    def step(self, action):
        if action == 0:
            return self.shown, 1.0, True, False, {}
        return self.shown, self.prize if action == 1 + self.shown else 0.0, True, False, {}


class Cue(gym.Env):
    """A cue is shown once. Naming it two steps later pays 1."""

    observation_space = Box(-1, 1, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.steps = 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == 3
        reward = float(is_over and action == self.cue)
        return np.float32([0, self.steps / 3]), reward, is_over, False, {}


class Dose(gym.Env):
    """Only a dose near the one that is shown helps. Both ends of the range are useless."""

    observation_space = Box(-1, 1, (1,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.needed = self.np_random.uniform(-0.5, 0.5, 1).astype(np.float32)
        return self.needed, {}

    def step(self, action):
        reward = max(0.5 - abs(float(action[0] - self.needed[0])), 0)
        return self.needed, reward, True, False, {}


class Throttle(gym.Env):
    """Only a throttle above 0.9 pays, and the first weights give about 0."""

    observation_space = Discrete(1)
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action[0] > 0.9), True, False, {}
