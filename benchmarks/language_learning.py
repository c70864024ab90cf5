"""Do the language recipes learn, and does the filter help? Prints the tables in docs/results.md.

Success is that of the greedy policy, before and after training.
"""

import statistics
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from product import train

from rllib_lite import load_config, load_policy
from rllib_lite.agents import agent_for
from rllib_lite.agents.evaluation import evaluation_episode, play_to_the_end
from rllib_lite.agents.language.policy import LanguagePolicy
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.bandit import training_names, unseen_names
from rllib_lite.problems.table import Problem

FILTERS = {
    "off": "filter=null",
    "half, by variance": "filter={metric: reward_variance, ratio: 0.5, include_zero: false}",
}
NAMES = [[Problem(row["id"], row) for row in rows()] for rows in (training_names, unseen_names)]


def success(recipe: str, policy: Any, problems: Any = None) -> float:
    config = load_config(recipe)
    count = len(problems) if problems else config.evaluation.final_episodes
    player = agent_for(config).player(policy, EnvFactory.find(config.env), count)
    episodes = (evaluation_episode(config.seed, problems, number) for number in range(count))
    return play_to_the_end(player, episodes, None)["success"].mean()


def untrained(recipe: str) -> LanguagePolicy:
    return LanguagePolicy(load_config(recipe).language, critic=False)


def percentages(shares: Sequence[float]) -> str:
    return ", ".join(f"{share:.0%}" for share in shares)


def bandit() -> bool:
    before = list(map(partial(success, "bandit-llm", untrained("bandit-llm")), NAMES))
    print("| filter | training names | unseen names | training | whole command |")
    print(f"|---|---|---|---|---|\n| untrained | {before[0]:.0%} | {before[1]:.0%} | | |")
    met = {}
    for name, setting in FILTERS.items():
        runs = [
            train(
                "bandit-llm",
                setting,
                f"seed={seed}",
                measure=lambda run: success("bandit-llm", load_policy(run["run_dir"]), NAMES[0]),
            )
            for seed in (0, 1, 2)
        ]
        after, unseen, training, whole = (
            [run[key] for run in runs]
            for key in ("figure", "eval_success", "train_seconds", "command_seconds")
        )
        times = (", ".join(f"{seconds:.0f}" for seconds in own) + " s" for own in (training, whole))
        print("", name, percentages(after), percentages(unseen), *times, "", sep=" | ", flush=True)
        met[name] = statistics.median(after) >= 0.9 and statistics.median(whole) < 300
    return met["off"]


def frozenlake() -> bool:
    before, run = success("frozenlake-llm", untrained("frozenlake-llm")), train("frozenlake-llm")
    print(
        f"frozenlake-llm: {before:.1%} of held-out maps before, {run['eval_success']:.1%} after "
        f"{run['command_seconds']:.0f} s"
    )
    return run["eval_success"] - before >= 0.25 and run["command_seconds"] < 1800


if __name__ == "__main__":
    chosen = [
        task for task in (bandit, frozenlake) if task.__name__ in (sys.argv[1:] or [task.__name__])
    ]
    met = [task() for task in chosen]
    sys.exit(not all(met))
