"""Running the product's own command, for the benchmarks."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from rllib_lite.storage.history import History

STAGES = ("collect", "persist", "filter", "update")
# So that a config can name the modules of this folder and of the examples.
_FOLDERS = [
    str(Path(__file__).parents[1] / name)
    for name in (
        "benchmarks",
        "benchmarks/language",
        "examples",
        "examples/business",
        "examples/games",
        "examples/programs",
    )
]
_PATH = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *_FOLDERS]))


def command_result(*arguments: str) -> dict[str, Any]:
    """What the command prints under --json. If it fails, this process ends with its message."""
    done = subprocess.run(
        [sys.executable, "-m", "rllib_lite", *arguments, "--json"],
        capture_output=True,
        env=os.environ | {"PYTHONPATH": _PATH},
    )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout)


def train(
    recipe: str, *overrides: str, measure: Callable[[dict[str, Any]], Any] | None = None
) -> dict[str, Any]:
    """The summary of a whole run in a new folder, with its metrics and the command's seconds.

    `measure` sees the summary while the folder still exists, and gives the `figure`.
    """
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as folder:
        started = time.time()
        summary = command_result("train", recipe, *overrides, "--run-dir", folder)
        seconds = time.time() - started
        history = History.of(folder)
        return summary | {
            "figure": measure and measure(summary),
            "bytes": sum(path.stat().st_size for path in Path(folder).rglob("*")),
            "command_seconds": seconds,
            "first_iteration_seconds": history.iterations[1]["time"] - started,
            "collectors": history.progress().resolved["collectors"],
            "metrics": history.metrics(),
        }


@contextlib.contextmanager
def peak_memory(every_seconds: float = 5) -> Iterator[list[int]]:
    """The largest sum of the proportional set sizes of all that this process starts."""
    peak, over = [0], threading.Event()

    def watch() -> None:
        while not over.wait(every_seconds):  # A look stalls the processes for some 60 ms.
            total = 0
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
            peak[0] = max(peak[0], total)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        over.set()
