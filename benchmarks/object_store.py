"""What a bucket costs: an iteration with 20 ms added to each request, and resuming a long run.

SeaweedFS and the proxy that adds the time share this machine's cores with the run.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stores.servers import BUCKET, Proxy, s3_server, variables

from rllib_lite.storage.history import History

DELAY_SECONDS, PAIRS, LONG = 0.02, 9, 5000
# Episodes of one length, so that every iteration has the same work to do.
STEADY = ("pendulum-ppo", "iterations=14", "rollout.envs=8")
TINY = ("pendulum-ppo", "rollout.envs=1", "rollout.steps=8", "algorithm.epochs=1")
IN_PROCESS = ("rollout.workers=0", "learner.workers=0")


def train(run_dir: object, *arguments: str) -> float:
    """The command's seconds."""
    command = [sys.executable, "-m", "rllib_lite", "train", *arguments, "--run-dir", str(run_dir)]
    started = time.perf_counter()
    done = subprocess.run(
        [*command, "evaluation={every: null, final_episodes: 1}"], capture_output=True
    )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - started


def iteration_seconds(run_dir: object, steps: int) -> tuple[float, float]:
    """From one commit to the next, and the part of that in which no worker plays or computes."""
    train(run_dir, *STEADY, f"rollout.steps={steps}")
    first, *rest = [*History.of(str(run_dir)).iterations.values()][2:-1]
    whole = (rest[-1]["time"] - first["time"]) / len(rest)
    return whole, whole - statistics.mean(entry["metrics"]["work_seconds"] for entry in rest)


def overhead(folder: Path) -> bool:
    """On iterations that take this machine a second, and so are the worst of those that count."""
    trial, ratios = iteration_seconds(folder / "trial", 4000)[0], []
    steps = round(4000 * 1.05 / trial)
    for n in range(PAIRS):
        disk, bucket = (
            iteration_seconds(f"{root}/{n}", steps) for root in (folder, f"s3://{BUCKET}")
        )
        ratios.append(bucket[0] / disk[0])
        print("disk {:.3f} s ({:.3f} waiting), bucket {:.3f} s ({:.3f})".format(*disk, *bucket))
    print(f"an iteration in the bucket: {statistics.median(ratios) - 1:+.1%}", flush=True)
    return statistics.median(ratios) < 1.1


def resuming(folder: Path, direct: dict[str, str], delayed: dict[str, str]) -> bool:
    os.environ |= direct
    for count in (10, LONG):
        train(f"s3://{BUCKET}/after-{count}", *TINY, *IN_PROCESS, f"iterations={count}")
    os.environ |= delayed
    seconds: dict[int, list[float]] = {10: [], LONG: []}
    for more in range(1, 4):
        for count, own in seconds.items():
            shutil.rmtree(folder / "cache")  # As on another machine.
            own.append(
                train(
                    f"s3://{BUCKET}/after-{count}", *TINY, *IN_PROCESS, f"iterations={count + more}"
                )
            )
    short, long = map(statistics.median, seconds.values())
    print(
        f"the command for one more iteration: {short:.1f} s after 10, {long:.1f} s after {LONG:,}"
    )
    return long - short < 5


def main(folder: Path) -> bool:
    if not shutil.which("weed"):
        sys.exit("this needs SeaweedFS; run make bench-s3")
    (folder / "s3").mkdir()
    with s3_server(folder / "s3") as port, Proxy(port) as proxy:
        proxy.meddle = lambda request, forward: time.sleep(DELAY_SECONDS) or forward()
        os.environ |= proxy.variables | {"RLLIB_LITE_CACHE_DIR": str(folder / "cache")}
        parts = {
            "overhead": lambda: overhead(folder),
            "resuming": lambda: resuming(folder, variables(port), proxy.variables),
        }
        met = [parts[name]() for name in sys.argv[1:] or parts]
    return all(met)


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as scratch:
        sys.exit(not main(Path(scratch).absolute()))
