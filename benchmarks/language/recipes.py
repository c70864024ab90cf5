"""Do the language recipes learn? Prints the figures in docs/results.md.

Success is that of the greedy policy, before and after training.
"""

import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

from product import train

from rllib_lite import load_config, load_policy
from rllib_lite.agents.evaluation import evaluation_episode, play_to_the_end
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.bandit import training_names, unseen_names
from rllib_lite.language.policy import LanguagePolicy
from rllib_lite.problems.table import Problem
from rllib_lite.workers.agents import agent_for

NAMES = [[Problem(row["id"], row) for row in rows()] for rows in (training_names, unseen_names)]


def success(recipe: str, policy: Any, problems: Any = None) -> float:
    config = load_config(recipe)
    count = len(problems) if problems else config.evaluation.final_episodes
    player = agent_for(config).policies.player(policy, EnvFactory.find(config.env), count)
    episodes = (evaluation_episode(config.seed, problems, number) for number in range(count))
    return play_to_the_end(player, episodes, None)["success"].mean()


def untrained(recipe: str) -> LanguagePolicy:
    return LanguagePolicy(load_config(recipe).language, critic=False)


def percentages(shares: Sequence[float]) -> str:
    return ", ".join(f"{share:.0%}" for share in shares)


def bandit() -> bool:
    before = list(map(partial(success, "bandit-llm", untrained("bandit-llm")), NAMES))
    runs = [
        train(
            "bandit-llm",
            f"seed={seed}",
            measure=lambda run: success("bandit-llm", load_policy(run["run_dir"]), NAMES[0]),
        )
        for seed in (0, 1, 2)
    ]
    after, unseen, whole = (
        [run[key] for run in runs] for key in ("figure", "eval_success", "command_seconds")
    )
    print(
        f"bandit-llm: training names from {before[0]:.0%} to {percentages(after)}, unseen ones "
        f"from {before[1]:.0%} to {percentages(unseen)}, in {max(whole):.0f} s at most"
    )
    return statistics.median(after) >= 0.9 and statistics.median(whole) < 300


def gain(recipe: str, run: dict[str, Any], seconds: float) -> float:
    before, after = run["metrics"][0]["start_eval_success"], run["eval_success"]
    print(f"{recipe}: {before:.0%} held out before, {after:.0%} after {seconds:.0f} s")
    return after - before


def frozenlake() -> bool:
    run = train("frozenlake-llm")
    return (
        gain("frozenlake-llm", run, run["command_seconds"]) >= 0.25
        and run["command_seconds"] < 1800
    )


def lookup() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        warmup = train(
            "lookup-warmup", measure=lambda run: shutil.copytree(run["run_dir"], f"{folder}/run")
        )
        run = train("lookup-llm", "--from", f"{folder}/run")
    seconds = warmup["command_seconds"] + run["command_seconds"]
    return gain("lookup-llm", run, seconds) >= 0.3 and run["eval_success"] >= 0.9 and seconds < 900


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (bandit, frozenlake, lookup)}
    met = [tasks[name]() for name in sys.argv[1:] or tasks]
    sys.exit(not all(met))
