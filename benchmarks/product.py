"""Running the product's own command, for the benchmarks."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def train(
    recipe: str, *overrides: str, measure: Callable[[dict[str, Any]], float] | None = None
) -> dict[str, Any]:
    """The summary of a whole run in a new folder, with its metrics and the command's seconds.

    `measure` sees the summary while the folder still exists, and gives the `figure`.
    """
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        command = [sys.executable, "-m", "rllib_lite", "train", recipe, *overrides]
        started = time.perf_counter()
        done = subprocess.run([*command, "--run-dir", folder, "--json"], capture_output=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(done.stderr.decode())
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        summary = json.loads(done.stdout)
        figure = measure and measure(summary)
    metrics = [json.loads(line) for line in lines]
    return {**summary, "figure": figure, "command_seconds": seconds, "metrics": metrics}
