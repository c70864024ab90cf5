"""The returns behind an estimate as a Parquet table, with a row for each member and start."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_METADATA = {"rllib_lite": json.dumps({"format": "estimate", "version": 1})}


def write_returns(returns: Mapping[str, np.ndarray], path: Path) -> None:
    """Write `returns`, which has an array [members, starts] for each column's name."""
    member, start = np.indices(returns["estimated_return"].shape)
    columns: dict[str, Any] = {"member": member, "start": start, **returns}
    flat = {name: values.ravel() for name, values in columns.items()}
    pq.write_table(pa.table(flat, metadata=_METADATA), path)


def read_returns(path: Path, column: str = "estimated_return") -> np.ndarray:
    """Read one column as [members, starts]."""
    table = pq.ParquetFile(path).read()
    members = table["member"].to_numpy().max() + 1
    return table[column].to_numpy().reshape(members, -1)
