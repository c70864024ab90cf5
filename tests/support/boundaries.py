"""Kills a run before each of its writes in turn, resumes it, and prints what came of each.

A process of its own, since it forks: that spares each victim the imports.
Usage: FOLDER RECIPE [KEY=VALUE ...].
"""

import json
import os
import signal
import sys
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

from below_flow import train_to
from runs import small

from rllib_lite.storage import storage_at
from rllib_lite.storage.history import read_entries

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link")


def train(config, root, die_at=None):
    """Whether the run finished. It dies before its `die_at`th change to the disk."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL), f"{root} ended with {status}"
        return status == 0
    changes = count()

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and next(changes) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(audit)
        train_to(config.iterations, config, root)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def outcome(root):
    made = Counter(entry["key"] for entry in read_entries(storage_at(root), "stage"))
    lines = [json.loads(line) for line in (root / "metrics.jsonl").read_text().splitlines()]
    return {
        "state": list(read_entries(storage_at(root), "iteration"))[-1]["progress"]["checkpoint"],
        "metrics": [{k: v for k, v in line.items() if "seconds" not in k} for line in lines],
        "files": sorted(str(path.relative_to(root)) for path in root.rglob("*")),
        "most runs of a stage": max(made.values()),
    }


def main(folder, recipe, *overrides):
    settings = ("iterations=2", "storage.keep_checkpoints=1", "learner.threads=1", *overrides)
    config = small(*settings, recipe=recipe)
    train_to(config.iterations, config, folder / "warm-up")
    outcomes = []
    for boundary in count():
        root = folder / str(boundary)
        finished = train(config, root, die_at=boundary)
        assert train(config, root)
        outcomes.append(outcome(root))
        if finished:
            return print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
