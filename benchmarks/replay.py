"""What a window of a million steps adds to resuming, and how reading a table grows with it.

Each figure is from a process of its own, which holds the run's owner, collector and learner.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

OBS, ACTIONS, BATCH, WINDOW = 17, 6, 64, 1_000_000
STEP_BYTES = 4 * (OBS + ACTIONS + 1)
SCRIPT = """
import json, sys, time, psutil
import rllib_lite.kernels.passes, rllib_lite.offline.importing, rllib_lite.workers.learner
from rllib_lite import load_config
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly

started = time.perf_counter()
with open_run(load_config(json.loads(sys.argv[2]), *sys.argv[3:]), sys.argv[1]) as run:
    opened, before = time.perf_counter() - started, psutil.Process().memory_info().rss
    while run.has_iterations_left:
        advance(run, directly)
    grown = psutil.Process().memory_info().rss - before
    print(json.dumps([opened, time.perf_counter() - started, grown]))
"""


class Noise(gym.Env):
    """HalfCheetah's spaces and episodes, at no cost."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (OBS,))
    action_space = gym.spaces.Box(-1, 1, (ACTIONS,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        return self.np_random.random(OBS, np.float32), 0.0, False, False, {}


def run(folder: Path, settings: dict, *overrides: str) -> list[float]:
    """The seconds until the run is open and until it is done, and the memory that it grew by."""
    here = {"rollout": {"workers": 0}, "learner": {"workers": 0}, "evaluation": {"every": None}}
    command = [sys.executable, "-c", SCRIPT, folder, json.dumps(settings | here), *overrides]
    return json.loads(subprocess.check_output(command, cwd=sys.path[0]))


def resuming(folder: Path) -> bool:
    settings = {
        "env": {"id": "replay:Noise", "max_episode_steps": 1000},
        "model": {"hidden": [8], "normalize_observations": False},
        "algorithm": {
            "type": "sac",
            "critic_hidden": [8],
            "updates_per_step": 1e-4,
            "normalize_rewards": False,
        },
    }
    found = []
    for done in (10, WINDOW // BATCH):
        run(folder / str(done), settings, f"iterations={done}")
        again = [run(folder / str(done), settings, f"iterations={done + n}") for n in (1, 2, 3)]
        found.append(np.median(again, 0))
    _, seconds, memory = found[1] - found[0]
    ratio = memory / (WINDOW * STEP_BYTES)
    print(
        f"{WINDOW // BATCH:,} batches add {seconds:.1f} s, and {ratio:.2f} times their steps' size"
    )
    return seconds < 10 and ratio < 1.5


def reading(folder: Path, ending: str, rows: int) -> float:
    rng, path = np.random.default_rng(0), folder / f"{rows}{ending}"
    order = rng.permutation(rows)
    columns = {"episode": order // 200, "step": order % 200, "truncated": order % 200 == 199}
    for name in ("reward", "action", "obs_0", "obs_1", "obs_2"):
        columns[name] = rng.random(rows).round(6)
    (pq.write_table if ending == ".parquet" else pa.csv.write_csv)(pa.table(columns), path)
    settings = {
        "iterations": 1,
        "offline": {"data": str(path), "action_space": {"low": 0, "high": 1}},
        "algorithm": {"type": "bc", "updates": 1},
    }
    return statistics.median(run(folder / f"{path.name}-{n}", settings)[0] for n in range(3))


def scaling(folder: Path) -> bool:
    ratios = []
    for ending, rows in ((".parquet", 500_000), (".csv", 30_000)):
        small, large = (reading(folder, ending, count) for count in (rows, 10 * rows))
        ratios.append(large / small)
        print(
            f"{rows:,} shuffled rows of {ending}: {small:.2f} s. Ten times as many: {large:.2f} s"
        )
    return max(ratios) <= 10


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        met = [part(Path(temporary)) for part in (scaling, resuming)]
    sys.exit(not all(met))
