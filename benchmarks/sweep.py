"""A sweep of six members that each keep one core busy, one at a time and then two."""

import json
import subprocess
import sys
import tempfile
import time
from typing import Any

MEMBER = (
    "pendulum-ppo",
    "iterations=36",
    "rollout.envs=8",
    "rollout.steps=5000",
    "learner.threads=1",
)


def sweep(parallel: int) -> tuple[float, list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        options = [
            "--seeds=0,1,2,3,4,5",
            f"--parallel={parallel}",
            f"--sweep-dir={folder}",
            "--json",
        ]
        started = time.perf_counter()
        said = subprocess.check_output(
            [sys.executable, "-m", "rllib_lite", "sweep", *MEMBER, *options],
            stderr=subprocess.DEVNULL,
        )
        return time.perf_counter() - started, json.loads(said)["members"]


if __name__ == "__main__":
    (serial, alone), (parallel, together) = sweep(1), sweep(2)
    least = min(member["train_seconds"] for member in alone)
    is_same = [m["weights_digest"] for m in alone] == [m["weights_digest"] for m in together]
    print(
        f"{serial:.0f} s one at a time, with each member training for {least:.0f} s or more; "
        f"{parallel:.0f} s, or {parallel / serial:.0%}, two at a time; same weights: {is_same}"
    )
    sys.exit(not (is_same and least >= 30 and parallel < 0.6 * serial))
