"""A sweep of six members that each keep one core busy, one at a time and then two."""

import math
import sys
import tempfile
import time
from typing import NamedTuple

from product import command_result

from rllib_lite.storage.history import History

# Most of a member's time is its update, on one thread. If it were collection, `auto` would give a
# member that runs alone a second collector, and the sweep would use both cores either way.
MEMBER = (
    "pendulum-ppo",
    "rollout.envs=8",
    "rollout.steps=5000",
    "algorithm.epochs=40",
    "learner.threads=1",
)
# The target is for members that train for at least this long.
LEAST_SECONDS = 30


class Sweep(NamedTuple):
    seconds: float
    shortest_training_seconds: float
    weights_digests: list[str]


def sweep(members: int, iterations: int, parallel: int) -> Sweep:
    """Time a sweep over seeds. This process ends if a member had more than one collector."""
    seeds = ",".join(str(seed) for seed in range(members))
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        options = [f"--seeds={seeds}", f"--parallel={parallel}", f"--sweep-dir={folder}"]
        started = time.perf_counter()
        result = command_result("sweep", *MEMBER, f"iterations={iterations}", *options)
        seconds = time.perf_counter() - started

        summaries = result["members"]
        for summary in summaries:
            collectors = History.of(summary["run_dir"]).progress().resolved["collectors"]
            if collectors != 1:
                sys.exit(f"A member had {collectors} collectors, so it did not keep to one core.")

    return Sweep(
        seconds=seconds,
        shortest_training_seconds=min(summary["train_seconds"] for summary in summaries),
        weights_digests=[summary["weights_digest"] for summary in summaries],
    )


def iterations_for_this_machine() -> int:
    """How many iterations make a member train for `LEAST_SECONDS`, and a fifth more for drift."""
    trial_iterations = 20  # In a shorter trial, the slow first iteration would weigh too much.
    trial = sweep(members=1, iterations=trial_iterations, parallel=1)
    iteration_seconds = trial.shortest_training_seconds / trial_iterations
    return math.ceil(1.2 * LEAST_SECONDS / iteration_seconds)


if __name__ == "__main__":
    iterations = iterations_for_this_machine()
    serial = sweep(members=6, iterations=iterations, parallel=1)
    parallel = sweep(members=6, iterations=iterations, parallel=2)
    share = parallel.seconds / serial.seconds
    is_same = serial.weights_digests == parallel.weights_digests
    print(
        f"{serial.seconds:.0f} s one at a time, with each member training for "
        f"{serial.shortest_training_seconds:.0f} s or more; "
        f"{parallel.seconds:.0f} s, or {share:.0%}, two at a time; same weights: {is_same}"
    )
    if serial.shortest_training_seconds < LEAST_SECONDS:
        sys.exit(f"A member trained for under {LEAST_SECONDS} s, faster than the trial. Run again.")
    sys.exit(not (is_same and share < 0.6))
