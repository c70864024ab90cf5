"""Baselines, good and bad, and tasks on which their scores are known by hand."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Pay(gym.Env):
    """Pays the action's number, plus luck that the seed decides. Its cost is the reverse."""

    observation_space = Discrete(1)
    action_space = Discrete(4, start=1)
    resets = 0

    def __init__(self, mask=(1, 1, 1, 1)):
        self.mask = np.array(mask, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Pay.resets += 1
        return 0, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action - 1]
        reward = action + self.np_random.integers(1000)
        return 0, float(reward), True, False, {"cost": 5 - action, "action_mask": self.mask}


class Panel(gym.Env):
    """Pays the sum of an action with every kind of part. Random ones make 150 + 1 + 1.5 + 1 + 1."""

    observation_space = Dict(level=Box(0, 9, (1,)), day=Discrete(7))
    action_space = Dict(
        power=Box(100, 200, (1,)),
        rest=Tuple((Discrete(3), MultiDiscrete([2, 3]), MultiBinary(2), Box(0, 2, (1,), np.int64))),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"level": np.float32([4]), "day": 2}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        total = action["power"].sum() + sum(np.sum(part) for part in action["rest"])
        return {"level": np.float32([4]), "day": 2}, float(total), True, False, {}


def panel_rule(obs):
    return {"power": 1000 * obs["level"], "rest": (obs["day"], [1, 1], [0, 1], 2)}


def two(obs):
    return 2


def three(obs):
    return 3


def four(obs):
    return 4


def highest_legal(obs, action_mask):
    return 1 + np.flatnonzero(action_mask)[-1]


def five(obs):
    return 5


def forgets_to_return(obs):
    pass


def raises(obs):
    return obs["price"]
