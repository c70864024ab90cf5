"""What can be done with a weights file without torch: reading its policy spec, and copying it.

The header is parsed here by hand. `checkpoints/` reads and writes the tensors.
"""

import hashlib
import io
import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from rllib_lite.arguments.credentials import hide_credentials, without_credentials
from rllib_lite.errors import InputError
from rllib_lite.migrations import CHECKPOINT_VERSION, current_policy
from rllib_lite.storage.base import Storage
from rllib_lite.storage.layout import shard_name
from rllib_lite.storage.records import File

METADATA = "rllib_lite"
"""The key in a safetensors file's metadata under which we keep our description, as JSON."""
LARGE_BYTES = 64 * 2**20
"""Tensors that take more than this together are written and read one at a time."""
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
        header = _read_header(file)
        description = json.loads(header.pop("__metadata__")[METADATA])
        tensors_length = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        expected_size = file.tell() + tensors_length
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


def header_bytes(header: dict[str, Any]) -> bytes:
    """What comes before the tensors in a safetensors file with this `header`."""
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # The tensors must be aligned.
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _read_header(file: BinaryIO) -> dict[str, Any]:
    """The header of a file that is open at its start. Leaves it at the first tensor."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    return json.loads(file.read(min(length, _LONGEST_HEADER)))


def with_shards(storage: Storage, weights: File) -> File:
    """The record of a weights file that no journal names, with any shards that its header lists."""
    with storage.local_path(weights).open("rb") as file:
        spec_in(file, storage.root / weights.path)  # Refuses a file that is not ours.
        file.seek(0)
        description = json.loads(_read_header(file)["__metadata__"][METADATA])
    shards = tuple(
        File(path=shard_name(weights.path, rank), digest=shard["digest"], size=shard["size"])
        for rank, shard in enumerate(description.get("shards", ()))
    )
    return weights.model_copy(update={"shards": shards})


def first_damage(storage: Storage, *files: File) -> str | None:
    """What is wrong with the first damaged one among `files` and their shards, if there is one."""
    parts = dict.fromkeys(part for file in files for part in file.parts)
    return next((damage for damage in storage.each(storage.damage, parts) if damage), None)


def copy_with_shards(source: Storage, file: File, target: Storage, name: str) -> File:
    """Copy the `file` in `source` to `name` in `target`, and any shards of it beside that."""
    copy = renamed(file, name)
    # The file itself comes last, since it stands for the whole.
    for part, copied_part in reversed(list(zip(file.parts, copy.parts, strict=True))):
        target.write(copied_part.path, partial(shutil.copyfile, source.fetch(part)))
    return copy


def renamed(file: File, name: str) -> File:
    """The record of a copy of `file` under `name`, whose shards have the names that go with it."""
    shards = tuple(
        shard.model_copy(update={"path": shard_name(name, rank)})
        for rank, shard in enumerate(file.shards)
    )
    return file.model_copy(update={"path": name, "shards": shards})


def copy_weights(source: Storage, weights: File, target: Storage, name: str) -> File:
    """Like `copy_with_shards`, less any credential that an earlier release wrote into the file."""
    if weights.shards:  # No such release had shards.
        return copy_with_shards(source, weights, target, name)
    path = source.fetch(weights)
    return target.write(name, _redacted(path) or partial(shutil.copyfile, path))


def digest_of_copy(storage: Storage, weights: File) -> str:
    """The digest that the result of `copy_weights` has."""
    redacted = _redacted(storage.fetch(weights))
    return hashlib.sha256(redacted).hexdigest() if redacted else weights.digest


def _redacted(path: Path) -> bytes | None:
    """The weights file at `path` less the credentials in its spec. None if it has none."""
    spec = read_policy_spec(path)
    if without_credentials(spec) == spec:
        return None
    with path.open("rb") as file:
        header = _read_header(file)
        description = json.loads(header["__metadata__"][METADATA])
        description["policy"] = without_credentials(description["policy"])
        header["__metadata__"][METADATA] = json.dumps(description)
        return header_bytes(header) + file.read()
