"""Collect, train and resume a language run through the roles, with neither Ray nor Prefect.

Prints tokens a second and the peak memory beside its estimate. It takes a GPU if there is one.
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import torch

from rllib_lite import load_config, load_policy
from rllib_lite.config import Config
from rllib_lite.errors import Error
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly
from rllib_lite.storage.history import History
from rllib_lite.workers.agents import agent_for

GIB = 2**30
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IN_PROCESS = ("rollout.workers=0", "learner.workers=0", "evaluation.every=null", "iterations=2")


def train_to(iteration: int, config: Config, folder: Path) -> None:
    with open_run(config, folder) as run:
        while run.store.progress is None or run.iteration < iteration:
            advance(run, directly)


def check(config: Config, folder: Path) -> bool:
    train_to(2, config, folder / "whole")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else peak
    last = History.of(folder / "whole").metrics()[-1]
    sampled = last["answer_tokens"] * last["episodes"]
    print(f"collecting  {sampled / last['collect_seconds']:,.0f} sampled tokens/s")
    print(f"training    {last['steps'] / last['update_seconds']:,.0f} tokens/s, prompts included")
    print(f"peak memory {peak / GIB:.1f} GiB" + ", of the whole process" * (DEVICE == "cpu"))
    print(f"gap         {last['log_prob_gap']:.2g} between their log-probabilities", flush=True)
    for iteration in (1, 2):
        train_to(iteration, config, folder / "parts")
    whole, parts = (load_policy(folder / name).state_dict() for name in ("whole", "parts"))
    apart = max(float((whole[name] - parts[name]).abs().max()) for name in whole)
    print(f"resuming    ends {apart:.2g} from the undisturbed run's weights")
    # A GPU's sums vary in their order, and Adam moves a weight by up to its rate in an update.
    allowed = 4 * config.algorithm.learning_rate * last["updates"] * (DEVICE == "cuda")
    return apart <= allowed and last["grad_norm"] > 0 and last["log_prob_gap"] < 0.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default="countdown-llm", help="a recipe or a file")
    parser.add_argument("--dry-run", action="store_true", help="only estimate a GPU's memory")
    options = parser.parse_args()
    device = "cuda" if options.dry_run else DEVICE
    config = load_config(
        options.config, *IN_PROCESS, f"learner.device={device}", *options.overrides
    )
    memory = agent_for(config).checks.memory()
    print(f"estimate    {sum(memory.values()) / GIB:.1f} GiB on {config.learner.device}")
    for what, size in memory.items():
        print(f"{size / GIB:15.1f} for {what}")
    if options.dry_run:
        return 0
    with tempfile.TemporaryDirectory() as folder:
        print("passed" if (passed := check(config, Path(folder))) else "FAILED")
    return not passed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
