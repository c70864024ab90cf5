"""`rllib-lite tune` against Stable-Baselines3 under Optuna. Its figures go in docs/tuning.md.

Both get the same config, space and number of trials, and confirm their winner in the same way.
`battery` checks that ten trials recover from a learning rate that is far too low.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from product import command_result, train

from rllib_lite import load_config
from rllib_lite.base.intervals import mean_interval

TRIALS = 20
SPACE = {
    "learning_rate": "log(1e-5, 1e-2)",
    "gamma": "[0.9, 0.95, 0.98, 0.99]",
    "gae_lambda": "linear(0.8, 0.99)",
}
POOR_START = "algorithm.learning_rate=1e-5"
TASKS = ("CartPole-v1", "Pendulum-v1")
PEER = Path(__file__).parent / "peers/peer_optuna.py"


def tune(*arguments: str, folder: str) -> dict[str, Any]:
    started = time.time()
    result = command_result("tune", *arguments, "--tune-dir", folder)
    seconds = time.time() - started
    trials_seconds = json.loads(Path(folder, "search.json").read_text())["seconds"]
    return result | {"seconds": seconds, "trials_seconds": trials_seconds}


def peer(python: str, *overrides: str) -> dict[str, Any]:
    config = load_config({}, *overrides).model_dump(mode="json")
    started = time.time()
    said = subprocess.check_output([python, PEER, *map(json.dumps, (config, SPACE, TRIALS))])
    return json.loads(said) | {"seconds": time.time() - started}


def meets_its_targets(task: str, peer_python: str) -> bool:
    overrides = f"env.id={task}", POOR_START
    options = [f"--space=algorithm.{name}={values}" for name, values in SPACE.items()]
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        ours = tune(*overrides, *options, f"--trials={TRIALS}", folder=folder)
    steps = [trial["env_steps"] for trial in ours["trials"]]
    saved = 1 - np.mean(steps) / max(steps)
    scores = np.array([run["score"] for run in ours["confirmed"]["winner"]["runs"]])
    print(
        f"{task}, ours: {ours['seconds']:.0f} s, of which trials {ours['trials_seconds']:.0f} s; "
        f"{saved:.0%} of their steps saved; confirmed {scores.mean():.4g} from {scores.round(1)}",
        flush=True,
    )
    theirs = peer(peer_python, *overrides)
    peer_scores = np.array(theirs["scores"])
    share = ours["seconds"] / theirs["seconds"]
    print(
        f"{task}, peer: {theirs['seconds']:.0f} s, of which trials {theirs['trials_seconds']:.0f} "
        f"s; {theirs['saved']:.0%} of their steps saved; confirmed {peer_scores.mean():.4g} from "
        f"{peer_scores.round(1)}. We take {share:.2f} of its time.",
        flush=True,
    )
    interval = mean_interval(scores - peer_scores)
    is_as_good = interval is not None and interval[1] >= 0
    return is_as_good and share <= 1 / 3 and saved >= 0.5


def battery() -> bool:
    settings = "env.id=battery:Battery", "evaluation.baseline=battery:rule"
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        search = tune(*settings, "algorithm.learning_rate=1e-6", "--trials=10", folder=folder)
        fresh = train(search["best"]["config"], "seed=100")
    rule = fresh["compared_with"]["baseline"]
    print(
        f"Battery: {search['best']['settings']} is {search['confirmed']['result']}. On a fresh "
        f"seed it earns {fresh['eval_return']:.0f}, and the rule {rule['score']:.0f}: "
        f"{rule['result']}",
        flush=True,
    )
    return rule["result"] == "better"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    parser.add_argument("tasks", nargs="*", default=[*TASKS, "battery"])
    arguments = parser.parse_args()
    met = [
        battery() if task == "battery" else meets_its_targets(task, arguments.peer_python)
        for task in arguments.tasks
    ]
    sys.exit(not all(met))
