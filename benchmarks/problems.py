"""Does evaluation take time in proportion to the problems, and memory in none?"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_lite.envs.order_execution import synthetic_orders

COUNTS = (25, 10_000, 30_000, 100_000)
"""The first measures what the command costs whatever the size."""
PADDING = 8192
"""Random bytes in each row, so that holding the set would show."""
COMMAND = [sys.executable, "-m", "rllib_lite"]


def write_orders(path: Path, count: int) -> None:
    table, rng = (
        pa.Table.from_pylist(list(synthetic_orders(count, bars=4))),
        np.random.default_rng(),
    )
    padding = pa.array([rng.bytes(PADDING) for _ in range(count)])
    pq.write_table(table.append_column("padding", padding), path, row_group_size=count)


def evaluate(run_dir: Path, path: Path, count: int) -> tuple[float, dict[str, int]]:
    """The command's seconds, and the largest resident size of the flow and of any worker."""
    arguments = ["evaluate", run_dir, "--problems", path, "--workers", "2", "--json"]
    started, peaks = time.perf_counter(), {"flow": 0, "worker": 0}
    with psutil.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE) as flow:
        while flow.poll() is None:
            with contextlib.suppress(psutil.Error):
                peaks["flow"] = max(peaks["flow"], flow.memory_info().rss)
                for child in flow.children(recursive=True):
                    if "".join(child.cmdline()).startswith("ray::collector"):
                        peaks["worker"] = max(peaks["worker"], child.memory_info().rss)
            time.sleep(0.25)
        assert json.load(flow.stdout)["episodes"] == count
    return time.perf_counter() - started, peaks


def main(folder: Path) -> None:
    run_dir, path = folder / "run", folder / "orders.parquet"
    train = ["train", "order-execution-ppo", "iterations=1", "--run-dir", run_dir]
    subprocess.run([*COMMAND, *train], check=True, capture_output=True)
    print("| problems | file | command | per problem, less start-up | flow | largest worker |")
    print("|---|---|---|---|---|---|")
    fixed = 0.0
    for count in COUNTS:
        write_orders(path, count)
        seconds, peaks = evaluate(run_dir, path, count)
        each = f"{(seconds - fixed) / count * 1e3:.2f} ms" if fixed else ""
        fixed = fixed or seconds
        file, flow, worker = (size / 2**20 for size in (path.stat().st_size, *peaks.values()))
        print(
            f"| {count:,} | {file:.0f} MiB | {seconds:.1f} s | {each} | {flow:.0f} MiB "
            f"| {worker:.0f} MiB |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as scratch:
        main(Path(scratch))
