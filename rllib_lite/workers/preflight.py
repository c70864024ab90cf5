"""Before work starts: can every node see the run directory and import the environment?"""

import secrets
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rllib_lite.cluster.nodes import try_on_nodes
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import SCRATCH
from rllib_lite.workers.roles import follow_caller


def check_nodes(storage: Storage, factory: EnvFactory, timeout: float) -> None:
    # A new name, since a folder at the same path may be the node's own.
    probe = storage.write(f"{SCRATCH}/probe-{secrets.token_hex(8)}", b"", flush=False).path
    checks: dict[str, Callable[[], object]] = {
        "cannot import rllib-lite; install the same version there": partial(
            follow_caller, str(Path.cwd()), sys.path
        ),
        f"cannot write to {storage.root}; put the run directory on storage that every node "
        "mounts at that path": partial(_open_for_writing, storage.root / probe),
        f"cannot import the environment {factory.config.id}; install it there, or work in a "
        "folder that every node mounts": factory.import_source,
    }
    try:
        failures = try_on_nodes(list(checks.values()), timeout)
    finally:
        storage.remove(probe)
    if failures:
        problems = list(checks)
        lines = [f"{node} {problems[step]} ({error})" for node, (step, error) in failures.items()]
        raise InputError("\n".join(lines))


def _open_for_writing(path: Path) -> None:
    path.open("r+b").close()
