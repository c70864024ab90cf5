"""Environments and wrappers as users bring them from elsewhere."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Doors(gym.Env):
    """Opening the highest open door pays. `where` is how it tells which are open."""

    def __init__(self, where="info", rooms=0, shut_at=None, given=None):
        self.where, self.shut_at, self.given = where, shut_at, given
        self.counts = [4, 3][:rooms] or [4]
        self.action_space = (
            spaces.MultiDiscrete(self.counts) if rooms else spaces.Discrete(4, start=1)
        )
        self.observation_space = spaces.Box(0, 9, (1,))
        if where == "obs":
            mask = spaces.Box(0, 1, (sum(self.counts),))
            self.observation_space = spaces.Dict(time=self.observation_space, action_mask=mask)
        if where == "method":
            self.action_masks = lambda: np.concatenate(self.open).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.shown()

    def shown(self):
        self.open = [self.np_random.permutation(count) < 2 for count in self.counts]
        if self.time in (self.shut_at, 5):
            self.open[-1][:] = False
        obs = np.array([self.time], np.float32)
        if self.where == "obs":
            return {"time": obs, "action_mask": np.concatenate(self.open).astype(np.float32)}, {}
        parts = tuple(part.astype(np.int8) for part in self.open)
        mask = self.given or (parts if self.action_space.shape else parts[0])
        return obs, {"action_mask": mask} if self.where == "info" else {}

    def step(self, action):
        picks = np.ravel(action - self.action_space.start)
        assert all(part[pick] for part, pick in zip(self.open, picks, strict=True)), "it is shut"
        reward = float(picks[0] == np.flatnonzero(self.open[0])[-1])
        self.time += 1
        obs, info = self.shown()
        return obs, reward, self.time == 5, False, info


class Car(gym.Env):
    """Gear 2 and half a pedal pay. Its figures are nested, and one comes only now and then."""

    observation_space = spaces.Dict(speed=spaces.Box(0, 1, (1,)), mission=spaces.Text(9))
    action_space = spaces.Dict(
        gear=spaces.Discrete(3),
        feet=spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiBinary(2)]),
    )

    def __init__(self, bonus=0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        self.odd = seed % 2
        return {"speed": np.zeros(1, np.float32), "mission": "drive"}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        gear, pedal = action["gear"], float(action["feet"][0][0])
        info = {"cost": {"fuel": gear + 1, "name": "diesel"}} | ({"odd": 7} if self.odd else {})
        reward = self.bonus + (gear == 2) - abs(pedal - 0.5)
        return {"speed": np.ones(1, np.float32), "mission": "stop"}, reward, True, False, info


class Screen(gym.Env):
    """Large images, and a figure that only the slots of some collectors give."""

    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.seed, self.time = seed, 0
        return self.shown(), {}

    def shown(self):
        return np.full((4, 84, 84), (self.seed + self.time) % 256, np.uint8)

    def step(self, action):
        self.time += 1
        return self.shown(), 1.0, self.time > 3 + self.seed % 40, False, {f"of{self.seed % 9}": 1}


class Scaled(gym.RewardWrapper):
    def __init__(self, env, by=1):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward


class Curriculum(gym.Wrapper):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return self.env.reset(**options)
