"""Do the recipes learn? Prints the table in docs/results.md, and fails if a target is missed."""

import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from product import train

from rllib_lite import load_policy
from rllib_lite.storage.history import History

TD3 = str(Path(__file__).parents[1] / "examples/td3.yaml")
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


def lower_agent_return(run: dict[str, Any]) -> float:
    """The return of the agent that has earned the least."""
    return min(mean for name, mean in run["eval_info"].items() if ".agent_return." in name)


def losses_at_worse_side(run: dict[str, Any]) -> float:
    """The percentage of games against random play that are lost, from the side that loses more."""
    info = run["eval_info"]
    return 100 * max(info[f"info.vs_random.as_player_{side}.losses"] for side in (1, 2))


def least_sure_lead(run: dict[str, Any]) -> float:
    """The lowest end of the intervals against the references. Above 0, it is better than all."""
    return min(each["difference_interval"][0] for each in run["compared_with"].values())


@dataclass(frozen=True)
class Target:
    """For the median over the seeds."""

    bound: float
    steps: float
    what: str = "return"
    measure: Callable[[dict[str, Any]], float] = lambda run: run["eval_return"]
    below: bool = False
    seeds: tuple[int, ...] = (0, 1, 2)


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
    "pendulum-sac": Target(-200, 20_000),
    "halfcheetah-sac": Target(3500, 100_000, seeds=(0,)),
    "cartpole-dqn": Target(475, 50_000),
    "lunarlander-dqn": Target(150, 100_000),
    TD3: Target(-200, 20_000),
    "speaker-listener-mappo": Target(-13, np.inf, "return of each agent", lower_agent_return),
    "tictactoe-self-play": Target(1, np.inf, "losses in %", losses_at_worse_side, below=True),
    "spread-mappo": Target(0, np.inf, "least lead over start and random", least_sure_lead),
}


def offline() -> bool:
    """On all rollouts of a run, IQL and filtered cloning must beat both them and plain cloning."""

    def learn(source: dict[str, Any]) -> float:
        lines = [line for line in History.of(source["run_dir"]).metrics() if line["episodes"]]
        returns, counts = ([line[key] for line in lines] for key in ("episode_return", "episodes"))
        found = {"the data": np.average(returns, weights=counts)}
        for name in ("pendulum-bc", "pendulum-bc filter.ratio=0.3", "pendulum-iql"):
            given = *name.split(), f"offline.data={source['run_dir']}"
            figures = [train(*given, f"seed={seed}")["eval_return"] for seed in range(3)]
            found[name] = statistics.median(figures)
            print(f"| `{name}` | {', '.join(f'{x:.0f}' for x in figures)} |", flush=True)
        data, plain, *better = found.values()
        print(f"| the data | {data:.0f} |")
        return min(better) - max(data, plain)

    return train("pendulum-ppo", "seed=1", measure=learn)["figure"] > 0


def main(names: list[str]) -> bool:
    print("| recipe | steps | figure | seeds 0, 1, 2 | median | target | whole command |")
    print("|---|---|---|---|---|---|---|")
    all_met = True
    for name in (name for name in names if name != "offline"):
        target = TARGETS[name]
        runs = [
            train(*name.split(), f"seed={seed}", measure=target.measure) for seed in target.seeds
        ]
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
    return ("offline" not in names or offline()) and all_met


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or [*TARGETS, "offline"]))
