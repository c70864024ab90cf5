"""Sample conversations from a language model's latest batch."""

import json
from typing import Any

import pyarrow as pa

from rllib_lite.storage.history import History

_COLUMNS = ["group_id", "problem_id", "episode_return", "stop_reason", "transcript"]


def best_and_worst(history: History) -> dict[str, dict[str, Any]]:
    """Two episodes of the group whose returns lie furthest apart, or none without a batch."""
    progress = history.progress()
    if not (progress and progress.batches) or history.storage.damage(progress.batches[0]):
        return {}
    with pa.memory_map(str(history.storage.fetch(progress.batches[0]))) as file:
        rows = pa.ipc.open_file(file).read_all().select(_COLUMNS).to_pylist()
    groups: dict[int, list[dict[str, Any]]] = {}
    for row in sorted(rows, key=lambda row: row["episode_return"]):
        if row["transcript"]:
            groups.setdefault(row["group_id"], []).append(row)
    widest = max(
        groups.values(), key=lambda own: own[-1]["episode_return"] - own[0]["episode_return"]
    )
    ends = {"best": widest[-1], "worst": widest[0]}
    return {name: row | {"transcript": json.loads(row["transcript"])} for name, row in ends.items()}
