"""The whole flow beside Stable-Baselines3, on the same networks, steps, epochs and minibatches.

The two alternate, and the peer runs at each thread count so that it is met at its best.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

from product import train

from rllib_lite import load_config
from rllib_lite.cluster.embedded import usable_cores

STAGES = ("collect", "persist", "filter", "update")


def peer(python: str, recipe: str, seed: int, threads: int) -> dict[str, Any]:
    config = load_config(recipe, f"seed={seed}").model_dump_json()
    script = Path(__file__).with_name("peer_sb3.py")
    return json.loads(subprocess.check_output([python, script, config, str(threads)]))


def speed(run: dict[str, Any]) -> float:
    return run["env_steps"] / run["train_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has peers.txt")
    parser.add_argument("--recipe", default="cartpole-wide")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-threads", type=int, nargs="+", default={1, usable_cores()})
    options = parser.parse_args()

    ours: list[dict[str, Any]] = []
    theirs: dict[int, list[dict[str, Any]]] = {threads: [] for threads in options.peer_threads}
    for seed in range(options.runs):
        ours.append(train(options.recipe, f"seed={seed}", "learner.device=cpu"))
        for threads, runs in theirs.items():
            runs.append(peer(options.peer_python, options.recipe, seed, threads))

    print("| | steps/s, median (range) | final returns |\n|---|---|---|")
    named = {f"Stable-Baselines3, threads={threads}": runs for threads, runs in theirs.items()}
    for name, runs in {"rllib-lite": ours, **named}.items():
        low, *_, high = sorted([speed(run) for run in runs] * 2)
        returns = ", ".join(f"{run['eval_return']:.0f}" for run in runs)
        median = statistics.median(map(speed, runs))
        print(f"| {name} | {median:,.0f} ({low:,.0f} to {high:,.0f}) | {returns} |")
    best = max(theirs.values(), key=lambda runs: statistics.median(map(speed, runs)))
    ratios = [speed(one) / speed(other) for one, other in zip(ours, best, strict=True)]
    print(
        f"\nRatio to the peer's best: {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )
    lines = [line for run in ours for line in run["metrics"]]
    total = sum(line["seconds"] for line in lines)
    shares = {stage: sum(line[f"{stage}_seconds"] for line in lines) / total for stage in STAGES}
    shares["Prefect and the journal"] = 1 - sum(shares.values())
    print("Our time:", ", ".join(f"{stage} {share:.0%}" for stage, share in shares.items()))
    print(f"Our whole command: {statistics.median(run['command_seconds'] for run in ours):.0f} s")


if __name__ == "__main__":
    main()
