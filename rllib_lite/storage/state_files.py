"""The policy spec that a weights file carries in its header.

The header is parsed here by hand, so reading it needs no torch. `checkpoints.py` has the tensors.
"""

import io
import json
import shutil
from pathlib import Path
from typing import Any, BinaryIO

from rllib_lite.arguments.credentials import hide_credentials, without_credentials
from rllib_lite.errors import InputError
from rllib_lite.migrations import CHECKPOINT_VERSION, current_policy

METADATA = "rllib_lite"
"""The key in a safetensors file's metadata under which we keep our description, as JSON."""
_LENGTH_BYTES = 8
"""A safetensors file is the length of its header in 8 bytes, a JSON header, and the tensors."""
_LONGEST_HEADER = 100_000_000  # As safetensors has it.

PolicySpec = dict[str, Any]
"""All that it takes to build a policy without its environment, as JSON."""


def spec_in(file: BinaryIO, path: object) -> PolicySpec:
    """The policy spec of an open weights file, in the current format.

    Raises `InputError` if the file is cut short, is not ours, or is of a later release. `path` only
    names it in the message.
    """
    try:
        header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(min(header_length, _LONGEST_HEADER)))
        description = json.loads(header.pop("__metadata__")[METADATA])
        tensors_length = max(tensor["data_offsets"][1] for tensor in header.values())
        expected_size = _LENGTH_BYTES + header_length + tensors_length
        version = description["version"]
        spec = description["policy"]
    except (ValueError, LookupError, TypeError, AttributeError):
        expected_size = None
    if expected_size != file.seek(0, io.SEEK_END):
        raise InputError(
            f"{path} is no whole checkpoint; give a run directory or a state.safetensors"
        )
    if version > CHECKPOINT_VERSION:
        raise InputError(
            f"{path} has checkpoint format version {version}, and this rllib-lite reads up to "
            f"{CHECKPOINT_VERSION}; upgrade rllib-lite"
        )
    hide_credentials({"model": spec.get("model")})
    return current_policy(spec, version)


def read_policy_spec(path: Path) -> PolicySpec:
    """The policy spec of the weights file at `path`, in the current format."""
    with path.open("rb") as file:
        return spec_in(file, path)


def redacted_weights(content: bytes, path: object) -> bytes:
    """The weights file `content`, less any credential that an earlier release wrote into it."""
    spec = spec_in(io.BytesIO(content), path)
    if without_credentials(spec) == spec:
        return content
    tensors_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    header = json.loads(content[_LENGTH_BYTES:tensors_start])
    description = json.loads(header["__metadata__"][METADATA])
    description["policy"] = without_credentials(description["policy"])
    header["__metadata__"][METADATA] = json.dumps(description)
    new_header = json.dumps(header).encode()
    new_header += b" " * (-len(new_header) % 8)  # The tensors must stay aligned.
    return len(new_header).to_bytes(_LENGTH_BYTES, "little") + new_header + content[tensors_start:]


def copy_weights(source: Path, target: Path) -> None:
    """Copy a weights file, without any credential that an earlier release wrote into it."""
    spec = read_policy_spec(source)
    if without_credentials(spec) == spec:
        shutil.copyfile(source, target)
    else:
        target.write_bytes(redacted_weights(source.read_bytes(), source))
