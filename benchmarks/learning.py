"""Do the recipes learn? Prints the table in docs/results.md, and fails if a target is missed."""

import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from product import train

from rllib_lite import load_policy

SEEDS = (0, 1, 2)
MINIGRID = "cartpole-ppo env.id=minigrid:MiniGrid-Empty-5x5-v0 "
MINIGRID += "env.wrappers=minigrid.wrappers:ImgObsWrapper"


def prediction_error(run: dict[str, Any]) -> float:
    """On fresh CartPole steps, in its worst dimension, as a percentage of predicting no change."""
    env, steps = gym.make("CartPole-v1"), []
    env.action_space.seed(0)
    obs, _ = env.reset(seed=2**31 - 1)
    while len(steps) < 5000:
        following, _, *ends, _ = env.step(action := env.action_space.sample())
        steps.append((obs, action, following))
        obs = env.reset()[0] if any(ends) else following
    before, actions, after = map(np.array, zip(*steps, strict=True))
    predicted = load_policy(run["run_dir"]).dynamics_model.predict_next(before, actions)
    return 100 * max(abs(predicted - after).mean(0) / abs(before - after).mean(0))


@dataclass(frozen=True)
class Target:
    """For the median over the seeds."""

    bound: float
    steps: float
    what: str = "return"
    measure: Callable[[dict[str, Any]], float] = lambda run: run["eval_return"]
    below: bool = False


TARGETS = {
    "cartpole-ppo": Target(475, 100_000),
    "acrobot-ppo": Target(-90, 500_000),
    "pendulum-ppo": Target(-200, 100_000),
    "lunarlander-ppo": Target(220, 1_000_000),
    "order-execution-ppo": Target(
        0, np.inf, "low end of the 95% interval", lambda run: run["eval_interval"][0]
    ),
    "cartpole-novel-lstm": Target(475, 100_000),
    "cartpole-novel-lstm model.memory=null": Target(100, 100_000, below=True),
    "cartpole-dyna": Target(5, 30_000, "error in %", prediction_error, below=True),
    "pendulum-dyna": Target(-200, 10_000),
    "taxi-ppo": Target(7, 500_000),
    MINIGRID: Target(0.9, 150_000),
    "halfcheetah-ppo": Target(6000, 1_000_000),
}


def main(names: list[str]) -> bool:
    print("| recipe | steps | figure | seeds 0, 1, 2 | median | target | whole command |")
    print("|---|---|---|---|---|---|---|")
    all_met = True
    for name in names:
        target = TARGETS[name]
        runs = [train(*name.split(), f"seed={seed}", measure=target.measure) for seed in SEEDS]
        figures, steps = [run["figure"] for run in runs], max(run["env_steps"] for run in runs)
        median = statistics.median(figures)
        seconds = statistics.median(run["command_seconds"] for run in runs)
        all_met &= (met := (median < target.bound) == target.below and steps <= target.steps)
        print(
            f"| `{name}` | {steps:,} | {target.what} | {', '.join(f'{x:.1f}' for x in figures)} "
            f"| {median:.1f} | {'<' if target.below else '≥'} {target.bound}"
            f"{'' if met else ', MISSED'} | {seconds:.0f} s |",
            flush=True,
        )
    return all_met


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(TARGETS)))
