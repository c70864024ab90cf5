"""Environments, a model and an algorithm whose arguments name files and secrets."""

import itertools
import os
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import nn

from rllib_lite.algorithms import AlgorithmSettings


class OneStep(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    reward = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.reward, True, False, self.info()

    def info(self):
        return {}


def total_in(path):
    if "*" in path or "[" in path:
        return sum(total_in(str(file)) for file in Path().glob(path))
    if Path(path).is_dir():
        return sum(total_in(str(file)) for file in Path(path).rglob("*.txt"))
    return float(Path(path).read_text().removeprefix("PRICE = "))


class Prices(OneStep):
    """Pays the sum of the numbers in the files that `path` names. `log` is written, late or not."""

    def __init__(self, path=None, log=None, how="append", after=0, **others):
        paths = [path] if isinstance(path, str) else path or []
        self.reward = sum(map(total_in, paths))
        self.log = log
        self.how = how
        self.after = after
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.log and self.steps > self.after:
            self.write()
        return super().step(action)

    def write(self):
        if self.how == "append":
            with Path(self.log).open("a") as file:
                print(os.urandom(4).hex(), file=file)
        elif self.how == "natively":
            pq.write_table(pa.table({"noise": [os.urandom(8)]}), self.log)
        elif self.how == "temporary files":
            os.close(tempfile.mkstemp(dir=self.log)[0])
        elif self.steps % 8 == 0:
            Path(self.log, f"episode-{os.urandom(8).hex()}.log").write_text("done")


class Downloads(OneStep):
    """Makes the file `path` if it is missing, and pays its number. It logs to `folder`."""

    def __init__(self, path, folder):
        Path(folder).mkdir(exist_ok=True)
        if not Path(path).exists():
            Path(path).write_text("1")
        with Path(path).open("a+") as file:
            file.seek(0)
            self.reward = float(file.read())
        Path(folder, "day999.txt").write_text(os.urandom(4).hex())


class Bonus(gym.RewardWrapper):
    def __init__(self, env, path):
        super().__init__(env)
        self.bonus = total_in(path)

    def reward(self, reward):
        return reward + self.bonus


class Mapped(OneStep):
    """Opens its file for reading and writing, as np.memmap does by default, and only reads."""

    def __init__(self, path):
        self.reward = float(np.memmap(path, np.uint8)[0])


class NewKeys(OneStep):
    numbers = itertools.count()

    def info(self):
        return {f"order-{next(self.numbers)}": 1.0, "stock": 2.0}


class Service(OneStep):
    """Needs the key in $SERVICE_KEY. With `fails`, it raises an error that quotes the key."""

    def __init__(self, api_key, fails=None, url=None):
        self.api_key = api_key
        self.fails = fails
        self.steps = 0
        if api_key != os.environ["SERVICE_KEY"] or (url and api_key not in url):
            raise PermissionError("wrong key")
        if fails == "at once":
            raise ConnectionError(f"cannot log in with {api_key!r}")

    def step(self, action):
        self.steps += 1
        if self.fails == "later" and self.steps > 6:
            try:
                raise KeyError(self.api_key)
            except KeyError as error:
                raise ConnectionError(f"https://example.com/?key={self.api_key} is away") from error
        return super().step(action)


class Licensed(nn.Module):
    def __init__(self, observation_space, action_space, output_size, password):
        super().__init__()
        assert password == os.environ["SERVICE_KEY"]
        self.layer = nn.Linear(1, output_size + 1)

    def forward(self, obs, state):
        self.outputs = self.layer(obs)
        return self.outputs[..., 1:], []

    def value_function(self):
        return self.outputs[..., 0]


class Remote:
    """An algorithm that keeps its key as an attribute, which a checkpoint would save."""

    class Settings(AlgorithmSettings):
        api_key: str

    def __init__(self, settings, learner):
        self.headers = {"Authorization": f"Bearer {settings.api_key}"}
        self.updates = 0

    def update(self, experience, iteration):
        assert self.headers["Authorization"].endswith(os.environ["SERVICE_KEY"])
        self.updates += 1
        return {"calls": self.updates}
