"""The memory that collecting and training on images take, as multiples of the batch's size.

Each figure is how much the peak resident size grows with the batch, between two sizes of it.
"""

import subprocess
import sys
import tempfile

import gymnasium as gym
import numpy as np

SHAPE, ENVS, STEPS, TARGET = (4, 84, 84), 8, (512, 2560), 2
SCRIPT = """
import resource, sys
from rllib_lite import load_config
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly

with open_run(load_config(*sys.argv[2:]), sys.argv[1]) as run:
    while run.has_iterations_left:
        advance(run, directly)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


class Screen(gym.Env):
    observation_space = gym.spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(SHAPE, np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full(SHAPE, self.time, np.uint8), 1.0, self.time == 200, False, {}


def peak(steps: int, compression: str) -> int:
    """Of one process that is both collector and learner, over two iterations."""
    settings = (
        f"cartpole-ppo env.id=pixels:Screen iterations=2 rollout.envs={ENVS} rollout.steps={steps} "
        "rollout.workers=0 learner.workers=0 algorithm.epochs=1 algorithm.minibatch_size=256 "
        f"model.channels=[8,8] storage.compression={compression}"
    )
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", SCRIPT, folder, *settings.split()]
        return int(subprocess.check_output(command, cwd=sys.path[0]))


if __name__ == "__main__":
    more_bytes, ratios = (STEPS[1] - STEPS[0]) * ENVS * np.prod(SHAPE), []
    for compression in ("zstd", "none"):
        small, large = (peak(steps, compression) for steps in STEPS)
        ratios.append((large - small) / more_bytes)
        print(f"| {compression} | {small >> 20:,} MiB | {large >> 20:,} MiB | {ratios[-1]:.2f} |")
    sys.exit(bool(max(ratios) >= TARGET))
