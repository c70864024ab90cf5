"""The run directory: its files, its journal, its lock, and recovering it after a fault."""

import os
from pathlib import Path

from rllib_lite.storage.base import Storage
from rllib_lite.storage.local import LocalStorage


def storage_at(location: str | os.PathLike[str]) -> Storage:
    """The one place that chooses a kind of storage."""
    return LocalStorage(Path(location).absolute())
