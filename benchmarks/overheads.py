"""What durability and orchestration cost, and how collection and batches scale.

Name any of startup, share, collectors, auto and batches to run those alone.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from product import peak_memory, train

from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import leaves, nest
from rllib_lite.filters import RewardRolloutFilter, RolloutFilterConfig

BRIEF = ("evaluation={every: null, final_episodes: 1}", "learner.device=cpu")
SLOW = ("cartpole-wide", *BRIEF, "env.id=slow_envs:Slow")


def check(what: str, figure: str, target: str, met: bool) -> bool:
    print(f"| {what} | {figure} | {target}{'' if met else ': **missed**'} |", flush=True)
    return met


def typical(run: dict[str, Any], metric: str) -> float:
    return statistics.median(line[metric] for line in run["metrics"][1:])


def startup() -> bool:
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, PREFECT_HOME=home):
        runs = [train("cartpole-wide", "iterations=1", *BRIEF) for _ in range(4)]
    new, *later = (run["first_iteration_seconds"] for run in runs)
    usual = statistics.median(later)
    what = "From the command to the first finished iteration"
    print(f"| {what} | {usual:.1f} s | |\n| The same with a new Prefect database | {new:.1f} s | |")
    return True


def share() -> bool:
    """The two worst cases: a second, and just long enough for a Prefect task for each stage."""
    met = True
    for steps in (14, 48):
        config = (*SLOW, "env.kwargs.busy=0.001", f"rollout.steps={steps}", "iterations=13")
        config += ("rollout.workers=1",)
        lines = train(*config)["metrics"][1:]
        total = sum(line["seconds"] for line in lines)
        part = 1 - sum(line["work_seconds"] for line in lines) / total
        what = f"Prefect, Ray and storage, in iterations of {total / len(lines):.2f} s"
        met &= check(what, f"{part:.1%}", "under 5%", part < 0.05)
    return met


def collectors() -> bool:
    met = True
    for what, setting, steps, workers, least in (
        ("Two collectors against one, at 1 ms of CPU a step", "busy=0.001", 32, 2, 1.8),
        ("Eight against one, at 10 ms of waiting a step", "idle=0.01", 8, 8, 6),
    ):
        config = (*SLOW, f"env.kwargs.{setting}", f"rollout.steps={steps}", "iterations=8")
        one, many = (
            typical(run, "seconds") - typical(run, "update_seconds")
            for run in (train(*config, f"rollout.workers={count}") for count in (1, workers))
        )
        met &= check(what, f"{one / many:.2f} times", f"at least {least}", one / many >= least)
    return met


def auto() -> bool:
    """The default number of collectors against every other that could be the best."""
    met = True
    for what, setting, iterations, counts in (
        ("1 ms of CPU a step", "busy=0.001", 40, (0, 1, 2, 3, 4)),
        ("10 ms of waiting a step", "idle=0.01", 20, (2, 4, 8)),
    ):
        config = ("env.id=slow_envs:Slow", f"env.kwargs.{setting}", f"iterations={iterations}")
        chosen = train(*config, *BRIEF)
        by_count = {count: train(*config, *BRIEF, f"rollout.workers={count}") for count in counts}
        for part, name in (("the command", "command_seconds"), ("training", "train_seconds")):
            best = min(by_count, key=lambda count, name=name: by_count[count][name])
            ratio = chosen[name] / by_count[best][name]
            figure = (
                f"{ratio:.2f} times: {chosen[name]:.1f} s with {chosen['collectors']} collectors, "
                f"against {by_count[best][name]:.1f} s with {best}"
            )
            row = f"`auto` against the best number at {what}, for {part}"
            met &= check(row, figure, "at most 1.15", ratio <= 1.15)
    return met


def synthetic(rows: int, length: int) -> Batch:
    """CartPole's fields, in groups of eight."""
    rng, count = np.random.default_rng(0), rows * length
    steps: dict[Any, Any] = {
        name: rng.random(count, np.float32) for name in ("reward", "log_prob", "entropy")
    }
    steps |= {"obs": np.ones((count, 4), np.float32), "action": np.ones(count, np.int64)}
    ids: dict[Any, Any] = {"group_id": np.arange(rows) // 8, "episode_id": np.arange(rows)}
    steps["loss_mask"] = np.ones(count, bool)
    return Batch(nest(ids, rows), nest(steps, count), torch.arange(rows + 1) * length)


def train_on_batches_of(steps: int) -> dict[str, Any]:
    """Three iterations of `cartpole-wide`, in which each environment makes `steps` steps."""
    return train("cartpole-wide", *BRIEF, f"rollout.steps={steps}", "iterations=3")


def iteration_seconds(steps: int) -> float:
    return typical(train_on_batches_of(steps), "seconds")


def peak_bytes(steps: int) -> int:
    # Looking often enough to catch the peak of a short run would slow the timed ones.
    with peak_memory(every_seconds=0.2) as peak:
        train_on_batches_of(steps)
    return peak[0]


def batches() -> bool:
    # In turns, since the machine's speed drifts by more than the margin.
    ratios = [iteration_seconds(12800) / iteration_seconds(1280) for _ in range(5)]
    longer = statistics.median(ratios)
    low, high = min(ratios), max(ratios)
    larger = peak_bytes(12800) / peak_bytes(1280)
    figure = f"{longer:.1f} times the time ({low:.1f} to {high:.1f}), {larger:.1f} times the memory"
    met = check(
        "819,200 steps a batch against 81,920", figure, "at most 10", max(longer, larger) <= 10
    )

    batch, seconds = synthetic(10_000, 100), []
    chooser = RewardRolloutFilter(RolloutFilterConfig(ratio=0.5))
    for _ in range(9):
        started = time.perf_counter()
        chooser.filter(batch)
        seconds.append(time.perf_counter() - started)
    took = statistics.median(seconds) * 1e3
    met &= check("Keeping half of a million steps", f"{took:.0f} ms", "under 50 ms", took < 50)

    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        synthetic(56_000, 500).write(path := Path(folder, "large.arrow"))
        before, started = psutil.Process().memory_info(), time.perf_counter()
        batch = Batch.read(path)
        took, after = (time.perf_counter() - started) * 1e3, psutil.Process().memory_info()
        tensors = [*leaves(batch.rows).values(), *leaves(batch.steps).values()]
        low, high = next(
            [int(end, 16) for end in region.addr.split("-")]
            for region in psutil.Process().memory_maps(grouped=False)
            if region.path.endswith(path.name)
        )
        copied = sum(not low <= tensor.data_ptr() < high for tensor in tensors)
        grown = (after.rss - before.rss) / 2**20
        figure = f"{took:.0f} ms and {grown:.0f} MiB; {copied} of {len(tensors)} columns copied"
        what = f"Opening a batch of {path.stat().st_size / 1e9:.2f} GB"
        return met & check(what, figure, "none copied", not copied)


if __name__ == "__main__":
    print("| | figure | target |\n|---|---|---|")
    parts = [
        part
        for part in (startup, share, collectors, auto, batches)
        if part.__name__ in (sys.argv[1:] or [part.__name__])
    ]
    outcomes = [part() for part in parts]
    sys.exit(not all(outcomes))
