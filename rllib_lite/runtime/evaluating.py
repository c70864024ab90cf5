"""Sharing an evaluation out over the collectors, and storing its results."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_lite.runtime.crew import COLLECTOR, Crew
from rllib_lite.runtime.files import RunFiles
from rllib_lite.runtime.records import Evaluation, File

# Fixed, because a forward pass can round differently in a batch of another size, and results
# must not depend on the number of workers.
_CHUNK = 25
_METADATA = {"rllib_lite": json.dumps({"format": "evaluation", "version": 1})}


def score(crew: Crew, files: RunFiles, weights: File, episodes: int, name: str) -> Evaluation:
    """Play evaluation episodes 0 to `episodes` - 1, and write a row for each to the file `name`."""
    calls = ((weights, range(episodes)[at : at + _CHUNK]) for at in range(0, episodes, _CHUNK))
    chunks = dict(crew.as_free(COLLECTOR, "evaluate_seconds", "evaluate", calls))
    columns = {key: np.concatenate([chunks[at][key] for at in sorted(chunks)]) for key in chunks[0]}
    success = columns["success"]
    unknown = np.isnan(success)
    table = pa.table(
        {
            "problem_id": columns["episode_id"],
            "return": columns["return"],
            "length": columns["length"],
            "success": pa.array(success, mask=unknown),
            "seed": columns["seed"],
        },
        metadata=_METADATA,
    )
    return Evaluation(
        episodes=episodes,
        mean_return=columns["return"].mean(),
        success_rate=None if unknown.all() else np.nan_to_num(success).mean(),
        results=files.write(name, lambda path: pq.write_table(table, path)),
    )
