"""What a checkpoint's state file says of itself. Needs no torch."""

import json
from pathlib import Path
from typing import Any, BinaryIO

from rllib_lite.errors import InputError

CHECKPOINT_VERSION = 2
METADATA = "rllib_lite"
_LONGEST_HEADER = 100_000_000  # As safetensors has it.

Blueprint = dict[str, Any]
"""All that it takes to build a policy without its environment, as JSON."""


def blueprint_in(file: BinaryIO, path: object) -> Blueprint:
    try:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _LONGEST_HEADER)))
        facts = json.loads(header.pop("__metadata__")[METADATA])
        size = 8 + length + max(tensor["data_offsets"][1] for tensor in header.values())
        version, blueprint = facts["version"], facts["policy"]
    except (ValueError, LookupError, TypeError, AttributeError):
        size = -1
    if size != file.seek(0, 2):
        raise InputError(
            f"{path} is no whole checkpoint; give a run directory or a state.safetensors"
        )
    if version > CHECKPOINT_VERSION:
        raise InputError(
            f"{path} has checkpoint format version {version}, and this rllib-lite reads up to "
            f"{CHECKPOINT_VERSION}; upgrade rllib-lite"
        )
    return blueprint


def read_blueprint(path: Path) -> Blueprint:
    with path.open("rb") as file:
        return blueprint_in(file, path)
