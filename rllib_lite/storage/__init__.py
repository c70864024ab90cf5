"""The run directory: its files, its journal, its lock, and recovering it after a fault."""

import os
import re
from pathlib import Path

from rllib_lite.errors import InputError
from rllib_lite.storage.base import Storage
from rllib_lite.storage.local import LocalStorage


def storage_at(location: str | os.PathLike[str]) -> Storage:
    """The one place that chooses a kind of storage."""
    if re.match(r"\w{2,}:/", str(location)):
        raise InputError(f"{location} looks like an address; give a local or mounted folder")
    return LocalStorage(Path(location).absolute())
