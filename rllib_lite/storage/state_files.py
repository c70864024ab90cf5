"""The description of its policy that a weights file carries. Needs no torch."""

import io
import json
import shutil
from pathlib import Path
from typing import Any, BinaryIO

from rllib_lite.arguments.credentials import hide_credentials, without_credentials
from rllib_lite.errors import InputError
from rllib_lite.migrations import CHECKPOINT_VERSION, current_policy

METADATA = "rllib_lite"
_LONGEST_HEADER = 100_000_000  # As safetensors has it.

PolicySpec = dict[str, Any]
"""All that it takes to build a policy without its environment, as JSON."""


def spec_in(file: BinaryIO, path: object) -> PolicySpec:
    try:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _LONGEST_HEADER)))
        facts = json.loads(header.pop("__metadata__")[METADATA])
        size = 8 + length + max(tensor["data_offsets"][1] for tensor in header.values())
        version, spec = facts["version"], facts["policy"]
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
    hide_credentials({"model": spec.get("model")})
    return current_policy(spec, version)


def read_policy_spec(path: Path) -> PolicySpec:
    with path.open("rb") as file:
        return spec_in(file, path)


def redacted_weights(content: bytes, path: object) -> bytes:
    """The weights file `content`, less any credential that an earlier release wrote into it."""
    spec = spec_in(io.BytesIO(content), path)
    if without_credentials(spec) == spec:
        return content
    tensors_start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:tensors_start])
    facts = json.loads(header["__metadata__"][METADATA])
    facts["policy"] = without_credentials(facts["policy"])
    header["__metadata__"][METADATA] = json.dumps(facts)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # The tensors must stay aligned.
    return len(text).to_bytes(8, "little") + text + content[tensors_start:]


def copy_weights(source: Path, target: Path) -> None:
    """Copy a weights file, without any credential that an earlier release wrote into it."""
    spec = read_policy_spec(source)
    if without_credentials(spec) == spec:
        shutil.copyfile(source, target)
    else:
        target.write_bytes(redacted_weights(source.read_bytes(), source))
