"""The simulators of `make estimates`, each with a logging policy and rules from good to bad.

Observations are flat, as in a user's table: a weekday or an hour is a group of one-hot columns.
Every log is made by one of the rules, with a random action in some of its steps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from battery import POWER_KW, Battery
from cold_store import MOST_WATTS, ColdStore
from inventory import Inventory
from seats import Seats

Rule = Callable[[np.ndarray], Any]


@dataclass(frozen=True)
class Task:
    """A simulator, how it is logged, and the rules that are scored on that log."""

    make: Callable[[], gym.Env]
    rules: dict[str, Rule]
    logging_rule: str
    random_share: float = 0.15
    episodes: int = 200

    def env(self) -> gym.Env:
        return gym.wrappers.FlattenObservation(self.make())

    def logging_policy(self, seed: int) -> Rule:
        rule = self.rules[self.logging_rule]
        rng = np.random.default_rng(seed)
        actions = self.make().action_space
        actions.seed(seed)
        return lambda obs: actions.sample() if rng.random() < self.random_share else rule(obs)

    def steps(self, policy: Rule, seeds: range) -> Iterator[dict[str, Any]]:
        env = self.env()
        for seed in seeds:
            obs, _ = env.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                action = policy(obs)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                yield {
                    "episode": seed,
                    "obs": obs,
                    "action": action,
                    "reward": float(reward),
                    "next_obs": next_obs,
                    "terminated": bool(terminated),
                    "truncated": bool(truncated),
                }
                obs = next_obs

    def write_log(self, path: Path, seed: int, episodes: int | None = None) -> None:
        first = 10_000 * seed
        seeds = range(first, first + (episodes or self.episodes))
        rows = list(self.steps(self.logging_policy(seed), seeds))
        pq.write_table(pa.Table.from_pylist(rows), path)

    def true_return(self, policy: Rule, episodes: int = 200) -> float:
        """The mean return on seeds that no log has."""
        seeds = range(10**9, 10**9 + episodes)
        return sum(step["reward"] for step in self.steps(policy, seeds)) / episodes


def always(action: Any, obs: np.ndarray) -> Any:
    return action


def order_up_to(level: int, obs: np.ndarray) -> int:
    return min(max(round((level - float(obs[:4].sum())) / 100), 0), 10)


def trade(buy_below: float, sell_above: float, share: float, obs: np.ndarray) -> np.ndarray:
    price = obs[1]
    direction = -1 if price < buy_below else 1 if price > sell_above else 0
    return np.float32([direction * share * POWER_KW])


def trade_backwards(obs: np.ndarray) -> np.ndarray:
    return -trade(80, 125, 1, obs)


def thermostat(by_day: float, by_night: float, obs: np.ndarray) -> np.ndarray:
    target = by_day if obs[2] > 0.0002 else by_night
    return np.float32([min(max(27_000 + 25_000 * (obs[0] - target), 0), MOST_WATTS)])


def raise_fare(early: int, late: int, days_left: int, obs: np.ndarray) -> int:
    return late if obs[1] <= days_left else early


def balance(gains: tuple[float, ...], bias: float, obs: np.ndarray) -> int:
    return int(np.dot(gains, obs) + bias > 0)


def swing_up(strength: float, catches: bool, obs: np.ndarray) -> np.ndarray:
    cosine, sine, speed = map(float, obs)
    if catches and cosine > 0.85:
        torque = -10 * sine - 2 * speed
    else:
        missing_energy = 15 * (1 - cosine) - speed**2 / 2
        torque = strength * speed * missing_energy
    return np.float32([min(max(torque, -2), 2)])


def limited(most: float, rule: Rule, obs: np.ndarray) -> np.ndarray:
    return rule(obs).clip(-most, most)


_LEVELS = (1000, 1300, 1600, 1800, 2000, 2200, 2400, 3000, 4000)
_TRADES = (
    *((80, 125, share) for share in (0.25, 0.5, 1)),
    *((buy, sell, 1) for buy, sell in ((95, 105), (90, 115), (70, 135), (55, 150), (40, 170))),
    (120, 125, 1),
)
_TARGETS = (
    *((kelvin, kelvin) for kelvin in (251, 253, 254, 254.6, 255.3, 256)),
    *((254, 253), (254.5, 253), (255, 253.5), (255, 252), (253, 254.5)),
)
_FARES = ((2, 4, 30), (3, 5, 30), (2, 6, 30), (3, 6, 20), (1, 5, 45), (5, 2, 30))
_BALANCES = {
    "angle": ((0, 0, 1, 0), 0),
    "spin": ((0, 0, 0, 1), 0),
    "angle and a little spin": ((0, 0, 1, 0.01), 0),
    "angle and spin": ((0, 0, 1, 0.3), 0),
    "all four": ((0.03, 0.1, 1, 0.3), 0),
    **{f"leaning {bias}": ((0, 0, 1, 0.3), bias) for bias in (0.02, 0.05, 0.1, 0.2)},
    "backwards": ((0, 0, -1, -0.3), 0),
}
_SWING = partial(swing_up, 0.5, True)

TASKS = {
    "Inventory": Task(
        Inventory,
        {f"up to {level}": partial(order_up_to, level) for level in _LEVELS}
        | {f"always {pallets}": partial(always, pallets) for pallets in (2, 4, 7)},
        logging_rule="up to 2400",
    ),
    "Battery": Task(
        Battery,
        {"buy {}, sell {}, power {}".format(*rule): partial(trade, *rule) for rule in _TRADES}
        | {"idle": partial(always, np.float32([0])), "backwards": trade_backwards},
        logging_rule="buy 70, sell 135, power 1",
    ),
    "ColdStore": Task(
        ColdStore,
        {"{} K by day, {} by night".format(*rule): partial(thermostat, *rule) for rule in _TARGETS},
        logging_rule="254 K by day, 254 by night",
    ),
    "Seats": Task(
        Seats,
        {f"fare {fare}": partial(always, fare) for fare in range(8)}
        | {
            "fare {}, then {} for {} days".format(*rule): partial(raise_fare, *rule)
            for rule in _FARES
        },
        logging_rule="fare 2",
        random_share=0.3,
    ),
    "CartPole": Task(
        partial(gym.make, "CartPole-v1", max_episode_steps=200),
        {name: partial(balance, *rule) for name, rule in _BALANCES.items()},
        logging_rule="angle and spin",
        random_share=0.6,
    ),
    "Pendulum": Task(
        partial(gym.make, "Pendulum-v1"),
        {f"torque up to {most}": partial(limited, most, _SWING) for most in (0.2, 0.4, 0.7, 1, 2)}
        | {f"gain {gain}": partial(swing_up, gain, True) for gain in (0.005, -0.1)}
        | {"never catching": partial(swing_up, 0.5, False)}
        | {f"always {torque}": partial(always, np.float32([torque])) for torque in (0, 2)},
        logging_rule="torque up to 1",
        random_share=0.3,
    ),
}
