"""PettingZoo games whose returns and best moves are known by hand."""

import random
import time

import numpy as np
import pyarrow.dataset as ds
from games.stones import Stones  # noqa: F401
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from runs import IN_PROCESS

from rllib_lite import load_config


def game_config(game, *overrides, **kwargs):
    """A run of a moment, whose batches end in the middle of episodes."""
    settings = {
        "iterations": 3,
        "env": {"id": game if "/" in game else f"small_tasks.games:{game}", "kwargs": kwargs},
        "rollout": {"envs": 4, "steps": 7},
        "model": {"hidden": [16]},
        "algorithm": {"epochs": 2, "minibatch_size": 16},
        "evaluation": {"every": None, "episodes": 2, "final_episodes": 6},
    }
    return load_config(settings, *IN_PROCESS, *overrides)


def rows_of(run):
    """All rows of a run's rollouts, as pyarrow alone reads them."""
    return ds.dataset(run / "rollouts", format="arrow").to_table().to_pylist()


def perfect(stones):
    """Leaves a multiple of four in `Stones` if it can."""
    return stones % 4 or 1


def whimsical(obs, action_mask):
    return random.choice(np.flatnonzero(action_mask)) + np.random.randint(1) + 1


def by_name(obs, agent):
    return int(agent == "listener")


def three_whatever_is_left(stones, action_mask):
    return 3


def zero(obs):
    return 0


class Scripted(AECEnv):
    """Move n is made by `movers[n]` and pays `rewards[n]`, whatever the action. All see n."""

    metadata = {}  # noqa: RUF012

    def __init__(self, movers, rewards, leaves_after=None):
        self.movers = movers
        self.script = rewards
        self.leaves_after = leaves_after or {}
        self.possible_agents = sorted(set(movers))

    def observation_space(self, agent):
        return spaces.Discrete(len(self.movers) + 1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.moves = 0
        self.agents = list(self.possible_agents)
        self.agent_selection = self.movers[0]
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.moves

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = {agent: self.script[self.moves].get(agent, 0) for agent in self.agents}
        self._accumulate_rewards()
        self.moves += 1
        for agent in self.agents:
            last_move = self.leaves_after.get(agent, len(self.movers))
            self.terminations[agent] = self.moves >= last_move
        if self.moves < len(self.movers):
            self.agent_selection = self.movers[self.moves]
        self._deads_step_first()


class Stale(Scripted):
    """Leaves the first move's reward in `rewards`, though `last()` gives it only once."""

    def step(self, action):
        super().step(action)
        self.rewards["p_0"] = 1


class Abrupt(Scripted):
    """Truncates all players and drops them at once, without a last turn."""

    def step(self, action):
        super().step(action)
        if self.moves == len(self.movers):
            self.truncations = self.terminations
            self.terminations = dict.fromkeys(self.agents, False)
            self.agents = []


class Timed(ParallelEnv):
    """The base of parallel games that last `length` steps."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    length = 1
    ends_by = "termination"

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def see(self, agent):
        return np.array([self.time], np.float32)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.time = 0
        self.agents = list(self.possible_agents)
        self.deal()
        return {agent: self.see(agent) for agent in self.agents}, {}

    def deal(self):
        pass

    def step(self, actions):
        rewards = self.pay(actions)
        self.time += 1
        self.deal()
        observations = {agent: self.see(agent) for agent in self.agents}
        over = dict.fromkeys(self.agents, self.time == self.length)
        never = dict.fromkeys(self.agents, False)
        flags = (over, never) if self.ends_by == "termination" else (never, over)
        infos = {agent: {"time": self.time} for agent in self.agents}
        if self.time == self.length:
            self.agents = []
        return observations, rewards, *flags, infos

    def render(self):
        return np.full((8, 8, 3), 50 * self.time, np.uint8)


class Signals(Timed):
    """The speaker sees a coin and has three words. The listener hears one, and then guesses.

    Both earn 1 for the right guess. Without messages the best return is 0.5.
    """

    possible_agents = ["speaker", "listener"]  # noqa: RUF012
    length = 2

    def observation_space(self, agent):
        if agent == "speaker":
            return spaces.Dict(coin=spaces.Discrete(2), time=spaces.Box(0, 2, (1,)))
        return spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "speaker" else 2)

    def deal(self):
        if self.time == 0:
            self.coin = int(self.rng.integers(2))
            self.heard = np.zeros(3, np.float32)

    def see(self, agent):
        if agent == "speaker":
            return {"coin": self.coin, "time": np.array([self.time], np.float32)}
        return self.heard  # The same array each time, as many environments do.

    def pay(self, actions):
        if self.time == 0:
            self.heard[actions["speaker"]] = 1
        return dict.fromkeys(
            self.agents, float(self.time == 1 and actions["listener"] == self.coin)
        )


class Weather(Timed):
    """Both earn the weather, which only `state()` or the second one's observation shows."""

    possible_agents = ["blind_0", "seer"]  # noqa: RUF012
    length = 3
    ends_by = "truncation"

    def __init__(self, has_state=True):
        if has_state:
            self.state = lambda: np.concatenate([self.see("seer") for _ in self.agents])

    def deal(self):
        self.weather = self.rng.uniform(0, 9, 1).astype(np.float32)

    def see(self, agent):
        return self.weather if agent == "seer" else np.zeros(1, np.float32)

    def pay(self, actions):
        return dict.fromkeys(self.agents, self.weather[0])


class Shifts(Timed):
    """Worker 0 makes steps 1 and 2, and worker 1 steps 2 to 4. Each step pays its number."""

    possible_agents = ["worker_0", "worker_1", "worker_2"]  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = ["worker_0"]
        return {"worker_0": self.see("worker_0")}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        rewards = dict.fromkeys(self.agents, self.time)
        involved = self.agents + ["worker_1"] * (self.time == 1)
        terminations = {"worker_0": self.time == 2}
        truncations = {"worker_1": self.time == 4}
        self.agents = [a for a in involved if not (terminations | truncations).get(a)]
        return (
            {agent: self.see(agent) for agent in involved},
            rewards,
            terminations,
            truncations,
            {},
        )


class Matrix(Timed):
    """Rounds of a game of two, whose `payoffs[a][b]` has both rewards."""

    length = 3

    def __init__(self, payoffs, names=("player_0", "player_1")):
        self.payoffs = payoffs
        self.possible_agents = list(names)

    def pay(self, actions):
        one, other = actions.values()
        return dict(zip(self.agents, self.payoffs[one][other], strict=True))


class Harvest(Timed):
    """Each farmer's reward drifts in its own way."""

    possible_agents = ["farmer_0", "farmer_1", "farmer_2"]  # noqa: RUF012
    length = 9

    def deal(self):
        before = self.fields if self.time else 0
        self.fields = before + self.rng.normal(size=3)

    def pay(self, actions):
        return dict(zip(self.agents, self.fields, strict=True))


class Strangers(Timed):
    """Walkers that never meet. Each earns its own position, in every step or only in the last."""

    def __init__(self, length, is_sparse, salt):
        self.possible_agents = [f"walker_{number}" for number in range(8)]
        self.length = length
        self.is_sparse = is_sparse
        self.salt = salt

    def deal(self):
        if not self.time:
            self.rng = np.random.default_rng([self.salt, self.rng.integers(2**31)])
            self.places = self.rng.uniform(-2, 2, 8)
        self.places += self.rng.normal(0, 0.1, 8)

    def pay(self, actions):
        is_paid = not self.is_sparse or self.time == self.length - 1
        return dict(zip(self.agents, self.places * is_paid, strict=True))


class Interrupted(Harvest):
    """In each episode, another step is held up, as if some process had taken the core."""

    episodes = 0

    def pay(self, actions):
        self.episodes += not self.time
        time.sleep(0.08 * (self.time == self.episodes))
        return super().pay(actions)


class Doubles(Timed):
    """Players 0 and 2 together try to choose more ones than players 1 and 3."""

    possible_agents = [0, 1, 2, 3]  # noqa: RUF012

    def __init__(self, length=1):
        self.length = length

    def pay(self, actions):
        lead = actions[0] + actions[2] - actions[1] - actions[3]
        lead *= self.time == self.length - 1
        return {0: lead, 1: -lead, 2: lead, 3: -lead}


class Lottery(Timed):
    """At the end, one of the first two players gets 1. Any others never get anything."""

    def __init__(self, players=2, length=1):
        self.possible_agents = [f"player_{number}" for number in range(players)]
        self.length = length

    def pay(self, actions):
        is_over = self.time == self.length - 1
        return {self.agents[self.rng.integers(2)]: float(is_over)}


class Motley(Timed):
    """Agents with every kind of space, which earn what their actions add up to."""

    length = 5
    SPACES = {  # noqa: RUF012
        "pilot": (spaces.Box(-1, 1, (2, 3)), spaces.Box(0, 10, (2,))),
        "judge": (spaces.Box(-1, 1, ()), spaces.Box(-1, 1, ())),
        "clerk": (spaces.Discrete(4, start=2), spaces.MultiDiscrete([2, 3])),
        "scout": (
            spaces.Tuple([spaces.MultiBinary(3), spaces.Box(0, 255, (8, 8, 1), np.uint8)]),
            spaces.Dict(go=spaces.Discrete(2), speed=spaces.Box(-1, 1, (1,))),
        ),
    }
    possible_agents = list(SPACES)  # noqa: RUF012

    def observation_space(self, agent):
        return self.SPACES[agent][0]

    def action_space(self, agent):
        return self.SPACES[agent][1]

    def see(self, agent):
        self.SPACES[agent][0].seed(int(self.rng.integers(2**31)))
        return self.SPACES[agent][0].sample()

    def pay(self, actions):
        assert isinstance(actions["judge"], np.ndarray)
        assert all(self.action_space(agent).contains(actions[agent]) for agent in actions)
        return {a: float(spaces.flatten(self.action_space(a), actions[a]).sum()) for a in actions}


class Broken(Signals):
    """`Signals` with one `fault` in what its step returns."""

    def __init__(self, fault):
        self.fault = fault

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        if self.fault == "four parts":
            return observations, rewards, terminations, infos
        if self.fault == "shape":
            observations["listener"] = np.zeros(4)
        if self.fault == "stranger":
            rewards["stranger"] = 1
        if self.fault == "info":
            infos["speaker"] = "ok"
        if self.fault == "all":
            terminations["__all__"] = True
        if self.fault == "nan":
            rewards["speaker"] = float("nan")
        if self.fault == "raises":
            raise KeyError("lost")
        return observations, rewards, terminations, truncations, infos


class Unseeded(Harvest):
    def reset(self, seed=None, options=None):
        return super().reset(None)
