"""Checking that every node of a cluster can do a run's work, before any worker is started.

A node must be able to import this package and the environment, and to use the run directory.
"""

import secrets
from collections.abc import Callable
from functools import partial

from rllib_lite.cluster.nodes import try_on_nodes
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import SCRATCH
from rllib_lite.storage.records import File
from rllib_lite.workers.roles import Caller


def check_nodes(
    storage: Storage, factory: EnvFactory, caller: Caller, timeout: float, stop_flag: StopFlag
) -> None:
    """Raise an `InputError` that names each node that fails a check, and says what to do.

    Args:
        storage: The run directory, which each node reads from and writes to.
        factory: Knows the environment that each node imports.
        caller: Where the user's modules are found.
        timeout: How many seconds to wait for the nodes.
        stop_flag: Ends that wait early.
    """
    # A new name, since a folder at the same path may be the node's own.
    probe = storage.write(_probe_name(), b"", flush=False)
    # Each check, by what to say of a node that fails it.
    checks: dict[str, Callable[[], object]] = {
        "cannot import rllib-lite; install the same version there": caller.follow,
        f"cannot write to {storage.root}; {storage.how_to_share}": partial(
            _read_and_write, storage, probe
        ),
        f"cannot import the environment {factory.config.id}; install what it needs there": (
            factory.import_source
        ),
    }
    try:
        failures = try_on_nodes(list(checks.values()), timeout, stop_flag)
    finally:
        storage.remove(probe.path)
    if failures:
        messages = list(checks)
        lines = [f"{node} {messages[step]} ({error})" for node, (step, error) in failures.items()]
        raise InputError("\n".join(lines))


def _read_and_write(storage: Storage, probe: File) -> None:
    damage = storage.damage(probe)
    if damage:
        raise FileNotFoundError(damage)
    written = storage.write(_probe_name(), b"")
    storage.remove(written.path)


def _probe_name() -> str:
    return f"{SCRATCH}/probe-{secrets.token_hex(8)}.tmp"
