"""The peak memory of four sharded learners, against one plain learner and against the estimate.

Each run trains all weights of SmolLM2-135M on Ray for two iterations, and is then resumed by new
learners for a third. A peak is the process's highest resident memory, less what it has when idle.
"""

import logging
import re
import sys
import tempfile
from pathlib import Path

from rllib_lite import load_config
from rllib_lite.config import Config
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly
from rllib_lite.workers.agents import agent_for

MIB = 2**20
SETTINGS = (
    "countdown-llm",
    "language.lora_rank=null",
    "algorithm.learning_rate=1e-5",
    "iterations=3",
    "rollout.workers=1",
    "learner.device=cpu",
    "storage.checkpoint_share=1",
)


def memory_of_this_process(kind: str) -> int:
    kibibytes = re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert kibibytes
    return int(kibibytes[1]) * 1024


def idle_bytes(learner: object) -> int:
    """What a learner takes with all of its libraries, and without a model."""
    import torch.distributed.fsdp  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    import rllib_lite.language.policy  # noqa: F401

    return memory_of_this_process("VmRSS")


def peak_bytes(learner: object) -> int:
    return memory_of_this_process("VmHWM")


def highest_peak(config: Config) -> int:
    """The most that any learner takes, while the run begins, trains, saves and resumes."""
    peaks = []
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        for last_iteration in (2, 3):
            with open_run(config, folder) as run:
                idle = run.workers.learners.all(idle_bytes)
                while run.store.progress is None or run.iteration < last_iteration:
                    advance(run, directly)
                highest = run.workers.learners.all(peak_bytes)
                peaks += [peak - base for peak, base in zip(highest, idle, strict=True)]
    return max(peaks)


def measured(name: str, *overrides: str) -> tuple[int, bool]:
    """Prints and returns the peak, and whether the estimate is within 20% of it."""
    config = load_config(*SETTINGS, *overrides)
    plan = agent_for(config).checks.memory()
    assert plan
    estimate = sum(plan["cards"][0]["parts"].values())
    peak = highest_peak(config)
    error = estimate / peak - 1
    print(
        f"{name}: {peak / MIB:,.0f} MiB, estimated {estimate / MIB:,.0f} ({error:+.0%})", flush=True
    )
    return peak, abs(error) <= 0.2


def share_of_plain(*overrides: str) -> tuple[float, bool]:
    print(" ".join(overrides))
    plain, is_plain_estimated = measured("  one plain learner", "learner.workers=1", *overrides)
    sharding = ("learner.workers=4", "learner.sharding=fsdp")
    sharded, is_estimated = measured("  each of four sharded ones", *sharding, *overrides)
    print(f"  that is {sharded / plain:.0%}", flush=True)
    return sharded / plain, is_plain_estimated and is_estimated


if __name__ == "__main__":
    logging.getLogger("rllib_lite").setLevel(logging.ERROR)
    results = [
        share_of_plain(f"language.gradient_checkpointing={is_on}")
        for is_on in sys.argv[1:] or ("true", "false")
    ]
    sys.exit(not all(share < 0.45 and is_estimated for share, is_estimated in results))
