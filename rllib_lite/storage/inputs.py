"""A run's record of the user's files: their first digests, and which ones its code writes.

`user_code/named_files.py` makes the listings and `user_code/writes.py` notices the outputs. This
module stores both in the run's inputs/ folder, so that a resume can tell whether data changed.
"""

import hashlib
import json

from rllib_lite.storage import layout
from rllib_lite.storage.base import Storage
from rllib_lite.storage.records import File
from rllib_lite.user_code.named_files import Listing

_VERSION = 1


def write_listing(storage: Storage, listing: Listing) -> File:
    """Store the digests of the user's files, in a file that is named by its own digest."""
    content = json.dumps({"format": "named files", "version": _VERSION, "files": listing}).encode()
    return storage.write(layout.named_files_name(hashlib.sha256(content).hexdigest()), content)


def read_listing(storage: Storage, file: File | None) -> Listing:
    """The listing that `write_listing` stored. Empty if the run has none, or has lost it."""
    if file is None or storage.damage(file):
        return {}
    return json.loads(storage.read(file))["files"]


def record_output(storage: Storage, output: str) -> None:
    """Note that the user's code changes `output` by itself. Any worker may, so each gets a file."""
    content = json.dumps({"format": "output", "version": _VERSION, "output": output}).encode()
    storage.write(layout.written_name(hashlib.sha256(content).hexdigest()), content)


def read_outputs(storage: Storage) -> set[str]:
    """All outputs that `record_output` has noted for this run."""
    outputs = set()
    for name in storage.files(layout.INPUTS):
        if name.startswith(f"{layout.INPUTS}/written-") and layout.is_run_file(name):
            outputs.add(json.loads(b"".join(storage.lines(name)))["output"])
    return outputs
