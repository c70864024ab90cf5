"""Does a long run stay as lean, as fast and as quick to resume as a short one?"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ITERATIONS, WINDOW, RESUMES = 5000, 500, 3
# Episodes of one length, so that the last iterations have the same work to do as the first.
WORKLOAD = (
    "pendulum-ppo",
    "rollout.envs=8",
    "rollout.steps=50",
    "algorithm.epochs=4",
    "algorithm.learning_rate=3e-4",
    "algorithm.learning_rate_schedule=constant",
    "evaluation.every=50",
    "evaluation.final_episodes=1",
)


def start(run_dir: Path, iterations: int) -> subprocess.Popen[bytes]:
    command = ["-m", "rllib_lite", "train", *WORKLOAD, f"iterations={iterations}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, *command, "--run-dir", run_dir], **quiet)


def wait_for(run_dir: Path, iteration: int, process: subprocess.Popen[bytes]) -> None:
    while not (run_dir / f"rollouts/{iteration:06}.arrow").exists():
        if process.poll() is not None:
            sys.exit(f"the run ended early; see rllib-lite show {run_dir}")
        time.sleep(0.02)


def memory(process: subprocess.Popen[bytes]) -> dict[str, int]:
    flow = psutil.Process(process.pid)
    sizes = {"flow": flow.memory_info().rss}
    for child in flow.children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            role = child.cmdline()[0].removeprefix("ray::").partition(".")[0]
            if role in ("collector", "learner"):
                sizes[role] = child.memory_info().rss
    return sizes


def seconds_to_resume(run_dir: Path, done: int) -> float:
    """From the command to the first new batch."""
    started = time.perf_counter()
    with start(run_dir, done + 1) as process:
        wait_for(run_dir, done + 1, process)
        return time.perf_counter() - started


def main(folder: Path) -> bool:
    long, short = folder / "long", folder / "short"
    with start(long, ITERATIONS) as process:
        wait_for(long, WINDOW, process)
        early = memory(process)
        wait_for(long, ITERATIONS - 5, process)
        late = memory(process)
    growth = {name: late[name] / early[name] - 1 for name in early}
    for name, share in growth.items():
        print(f"memory of the {name}: {early[name] / 2**20:.0f} MiB at {WINDOW}, then {share:+.1%}")

    seconds = [json.loads(line)["seconds"] for line in (long / "metrics.jsonl").open()]
    first, last = sum(seconds[:WINDOW]), sum(seconds[-WINDOW:])
    print(f"the first {WINDOW} iterations: {first:.1f} s; the last: {last:.1f} s")

    start(short, 10).wait()
    pairs = [
        (seconds_to_resume(short, 10 + extra), seconds_to_resume(long, ITERATIONS + extra))
        for extra in range(RESUMES)
    ]
    quick, slow = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"resuming after 10 iterations: {quick:.1f} s; after {ITERATIONS}: {slow:.1f} s")
    return max(growth.values()) < 0.1 and last <= first and slow - quick <= 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as scratch:
        sys.exit(not main(Path(scratch)))
