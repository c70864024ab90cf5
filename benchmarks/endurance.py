"""Does a long run stay as lean, as fast and as quick to resume as a short one?"""

import contextlib
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from rllib_lite.base.intervals import mean_interval

ITERATIONS = 5000
WINDOW = 1000
STRETCH = 100
"""About the iterations of one commit, which is as finely as a run can be watched from outside."""
SPARE = 1000
"""So many more iterations, that the run does not end while it is being watched."""
RESUMES = 3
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
            if any(word.endswith("child_main") for word in child.cmdline()):
                sizes["worker process"] = child.memory_info().rss
    assert len(sizes) == 2, "the run has no worker process"
    return sizes


def seconds_to_resume(run_dir: Path, done: int) -> float:
    """From the command to the first new batch."""
    started = time.perf_counter()
    with start(run_dir, done + 1) as process:
        wait_for(run_dir, done + 1, process)
        return time.perf_counter() - started


def take_turns(runs: dict[Path, tuple[subprocess.Popen[bytes], int]]) -> None:
    """Each stopped run goes on alone for a stretch, from the iteration given with it."""
    for turn in range(1, WINDOW // STRETCH + 1):
        for run_dir, (process, begin) in runs.items():
            process.send_signal(signal.SIGCONT)
            wait_for(run_dir, begin + turn * STRETCH, process)
            process.send_signal(signal.SIGSTOP)


def stretches(run_dir: Path, begin: int) -> np.ndarray:
    """The seconds of each stretch, without its three longest iterations, which hold the pauses."""
    seconds = [json.loads(line)["seconds"] for line in (run_dir / "metrics.jsonl").open()]
    starts = range(begin, begin + WINDOW, STRETCH)
    return np.array([sum(sorted(seconds[start : start + STRETCH])[:-3]) for start in starts])


def main(folder: Path) -> bool:
    long, fresh, short = folder / "long", folder / "fresh", folder / "short"
    # A machine's speed drifts over minutes. So the long run's last iterations take turns with the
    # first ones of the same run begun again, which are the very same work as its own first.
    total, begin = ITERATIONS + SPARE, ITERATIONS - WINDOW
    with start(long, total) as process:
        wait_for(long, WINDOW, process)
        early = memory(process)
        wait_for(long, begin + 1, process)
        process.send_signal(signal.SIGSTOP)
        with start(fresh, total) as control:
            try:
                wait_for(fresh, 1, control)
                control.send_signal(signal.SIGSTOP)
                take_turns({long: (process, begin), fresh: (control, 0)})
                late = memory(process)
            finally:
                control.terminate()
                for one in (control, process):
                    one.send_signal(signal.SIGCONT)
    growth = {name: late[name] / early[name] - 1 for name in early}
    for name, share in growth.items():
        print(f"memory of the {name}: {early[name] / 2**20:.0f} MiB at {WINDOW}, then {share:+.1%}")

    first, last = stretches(fresh, 0), stretches(long, begin)
    low, high = mean_interval(last / first) or (0, 0)
    print(
        f"the last {WINDOW} iterations take {np.mean(last / first):.3f} times as long as the first "
        f"(95% interval {low:.3f} to {high:.3f})"
    )

    start(short, 10).wait()
    pairs = [
        (seconds_to_resume(short, 10 + extra), seconds_to_resume(long, total + extra))
        for extra in range(RESUMES)
    ]
    quick, slow = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"resuming after 10 iterations: {quick:.1f} s; after {ITERATIONS}: {slow:.1f} s")
    return max(growth.values()) < 0.1 and low <= 1 and high < 1.1 and slow - quick <= 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as scratch:
        sys.exit(not main(Path(scratch)))
