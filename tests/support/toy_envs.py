"""Small environments whose right answers are known."""

import contextlib
import copy
import ctypes
import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv  # noqa: F401


class Counter(gym.Env):
    """Counts 0, 1, ... `length`, paying `reward` a step."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, 1000, (1,), np.float32)

    def __init__(self, length=3, reward=1.0, truncates=False, success=None):
        self.length, self.reward, self.truncates = length, reward, truncates
        self.info = {} if success is None else {"success": success, "note": "not a number"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        over = self.count == self.length
        obs = np.array([self.count], np.float32)
        return obs, self.reward, over and not self.truncates, over and self.truncates, self.info


class Noted(Counter):
    """Takes any text as a setting, and ignores it."""

    def __init__(self, note=""):
        super().__init__()


class Uneven(Counter):
    """Lasts 1 step or 50, by the seed."""

    def reset(self, *, seed=None, options=None):
        self.length = 50 if seed % 2 else 1
        return super().reset(seed=seed)


class Lottery(Counter):
    """One step, whose reward depends on the action for a quarter of the seeds."""

    def reset(self, *, seed=None, options=None):
        self.length, self.matters = 1, seed % 4 == 0
        return super().reset(seed=seed)

    def step(self, action):
        self.reward = float(action) if self.matters else 0.0
        return super().step(action)


NESTED = spaces.Dict(
    sensors=spaces.Dict(
        front=spaces.Dict(
            cameras=spaces.Tuple([spaces.Box(0, 255, (10, 10, 3), np.uint8) for _ in range(2)]),
            speed=spaces.Box(-1, 1, (), np.float32),
        ),
        gear=spaces.Discrete(3, start=-1),
    ),
    dials=spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 1], [0, -1]]),
    lamps=spaces.MultiBinary(4),
    place=spaces.Box(-np.inf, np.inf, (2,), np.float64),
)
ACTIONS = {
    "discrete": spaces.Discrete(3, start=5),
    "multi-discrete": spaces.MultiDiscrete([2, 3], start=[-1, 2]),
    "multi-binary": spaces.MultiBinary([2, 2]),
    "box": spaces.Box(-0.5, 0.5, (2, 1), np.float32),
    "scalar-box": spaces.Box(0, 1, (), np.float64),
    "integer-box": spaces.Box(-2, 2, (2,), np.int32),
}


class Anything(gym.Env):
    """Random observations from any space. Refuses an action outside its space."""

    def __init__(self, actions="discrete", observation_space=NESTED):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.left = 3 + seed % 3
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        self.left -= 1
        return self.observation_space.sample(), float(np.sum(action)), not self.left, False, {}


class Match(gym.Env):
    """Shows 0 or 1, and pays for the action that goes with it."""

    observation_space = spaces.Discrete(2)

    def __init__(self, actions="discrete"):
        self.action_space = ACTIONS[actions]
        self.right = {
            "discrete": (5, 7),
            "multi-discrete": ([-1, 4], [0, 2]),
            "multi-binary": ([[0, 1], [1, 1]], [[1, 0], [0, 1]]),
            "box": ([[0.3], [-0.3]], [[-0.3], [0.3]]),
        }[actions]

    def reset(self, *, seed=None, options=None):
        self.shown = seed % 2
        return self.shown, {}

    def step(self, action):
        error = np.abs(np.subtract(action, self.right[self.shown])).sum()
        return self.shown, -float(error), True, False, {}


class Broken(Counter):
    """Misbehaves in the way that `how` names, on its second step."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.how == "old-api":
            return obs, reward, rest[0], {}
        if self.how == "shape":
            return 1.0, reward, *rest
        if self.count == 2:
            if self.how == "raises":
                raise ZeroDivisionError("the market is closed")
            obs = obs * np.nan if self.how == "nan-obs" else obs
            reward = np.inf if self.how == "inf-reward" else reward
        return obs, reward, *rest


class Unseeded(Counter):
    """Ignores its seed, so a replay leads elsewhere."""

    def step(self, action):
        _, *rest = super().step(action)
        return np.array([random.random()], np.float32), *rest


class Trapped(gym.Wrapper):
    """The environment `id`, until the file that $TRAP names appears. One step then obeys it."""

    def __init__(self, id="CartPole-v1"):
        super().__init__(gym.make(id, disable_env_checker=True))
        self.trap = Path(os.environ["TRAP"])

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if os.access(self.trap, os.F_OK):
            with contextlib.suppress(FileNotFoundError):
                what = self.trap.replace(self.trap.with_suffix(".sprung")).read_text()
                if what == "raise":
                    raise ConnectionError("the simulator hiccuped")
                if what == "sleep":
                    time.sleep(3600)
                if what == "crash":
                    ctypes.string_at(0)
                if what == "freeze":  # In native code that holds the GIL, and that no signal ends.
                    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                    ctypes.PyDLL(None).sleep(3600)
                reward = np.nan
        return obs, reward, *rest


class NoisyVector(CartPoleVectorEnv):
    """A vector form that draws from one generator for all slots."""

    def step(self, action):
        self.state += self.np_random.normal(0, 0.01, self.state.shape)
        return super().step(action)


class Chatty(Counter):
    def reset(self, *, seed=None, options=None):
        print("hello from Python")
        os.write(1, b"hello from C\n")
        return super().reset(seed=seed)


def widest_return(group):
    return group.returns.max() - group.returns.min()


def all_ones(batch, config):
    return batch.steps["reward"] * 0 + 1


class Quiz(gym.Env):
    """Lasts as long as its problem says. The return depends on the problem, seed and actions.

    The first process to meet a problem whose `fatal` names a file removes that file and dies.
    """

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        problem = options["problem"]
        self.left, self.stake = problem.pop("length"), problem["stake"]
        if "log" in problem:
            with Path(problem["log"]).open("a") as log:
                log.write(f"{problem['id']} {os.getpid()}\n")
        with contextlib.suppress(KeyError, FileNotFoundError):
            Path(problem["fatal"]).unlink()
            os.kill(os.getpid(), 9)
        return np.array([self.left, self.stake], np.float32), {}

    def step(self, action):
        self.left -= 1
        reward = action * self.stake + self.np_random.random() * bool(self.stake)
        return np.array([self.left, self.stake], np.float32), reward, not self.left, False, {}


class Spot(gym.Env):
    """Pays for naming the quarter of a noisy image that holds a bright square."""

    observation_space = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image = self.np_random.integers(0, 80, (12, 12, 3), np.uint8)
        halves, inside = self.np_random.integers(2, size=2), self.np_random.integers(4, size=2)
        (row, column), self.quarter = 6 * halves + inside, 2 * halves[0] + halves[1]
        self.image[row : row + 3, column : column + 3] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.quarter), True, False, {}


class Shows(Counter):
    """Declares the space `space` of SHOWN, and shows `obs`."""

    def __init__(self, space, obs):
        super().__init__()
        self.observation_space, self.obs = SHOWN[space], obs

    def reset(self, *, seed=None, options=None):
        return self.obs, {}


SHOWN = {"bytes": spaces.Box(0, 255, (2,), np.uint8), "choice": spaces.Discrete(3)}


class Dial(gym.Env):
    """One step. Action 1 pays more, unless the file `flipped` exists: then, in training, 0 does."""

    action_space = observation_space = spaces.Discrete(2)

    def __init__(self, flipped="flipped"):
        self.flipped = Path(flipped)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.misleads = seed < 2**30 and self.flipped.exists()
        return 0, {}

    def step(self, action):
        reward = float(action != self.misleads) + 0.1 * self.np_random.random()
        return 0, reward, True, False, {}


ZERO = np.zeros(1, np.float32)


class Thermostat(Counter):
    """One step, best at three eighths of the way from `low` to `high`."""

    def __init__(self, low, high, dtype="float32"):
        super().__init__()
        self.action_space = spaces.Box(low, high, (1,), np.dtype(dtype).type)
        self.best, self.width = low + 0.375 * (high - low), high - low

    def step(self, action):
        return ZERO, -abs(float(action[0]) - self.best) / self.width, True, False, {}


class Flags(gym.Env):
    """Pays for naming the one byte of four that is `high` and not `low`."""

    action_space = spaces.Discrete(4)

    def __init__(self, low=0, high=1):
        self.observation_space = spaces.Box(low, high, (4,), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.lit, space = seed % 4, self.observation_space
        return np.where(np.arange(4) == self.lit, space.high, space.low), {}

    def step(self, action):
        return self.observation_space.low, float(action == self.lit), True, False, {}


class Scripted(gym.Env):
    """Five steps. From step `at`, `changes` replace parts of what `step` returns."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, at=1, **changes):
        self.observation_space = copy.deepcopy(space or spaces.Box(0, 1, (2,), np.float32))
        self.observation_space.seed(0)
        self.obs, self.at, self.changes = self.observation_space.sample(), at, changes

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.obs, self.changes.get("reset_info", {})

    def step(self, action):
        self.steps += 1
        parts = {"obs": self.obs, "reward": 1.0, "ends": self.steps == 5, "cut": False, "info": {}}
        changes = self.changes if self.steps >= self.at else {}
        changes.get("call", int)()
        return tuple(changes.get(name, value) for name, value in parts.items())


class OneAtATime(Counter):
    is_open = False

    def __init__(self):
        if OneAtATime.is_open:
            raise RuntimeError("this process already has a simulator")
        OneAtATime.is_open = True
        super().__init__(length=5)

    def close(self):
        OneAtATime.is_open = False


class Waiting(Counter):
    """Each step waits for `seconds`, as for a simulator on another machine."""

    def __init__(self, seconds=0.01):
        super().__init__(length=20)
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)
