"""Before work starts: can every node see the run directory and import the environment?"""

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
    # A new name, since a folder at the same path may be the node's own.
    probe = storage.write(f"{SCRATCH}/probe-{secrets.token_hex(8)}.tmp", b"", flush=False)
    checks: dict[str, Callable[[], object]] = {
        "cannot import rllib-lite; install the same version there": caller.follow,
        f"cannot write to {storage.root}; {storage.how_to_share}": partial(_use, storage, probe),
        f"cannot import the environment {factory.config.id}; install what it needs there": (
            factory.import_source
        ),
    }
    try:
        failures = try_on_nodes(list(checks.values()), timeout, stop_flag)
    finally:
        storage.remove(probe.path)
    if failures:
        problems = list(checks)
        lines = [f"{node} {problems[step]} ({error})" for node, (step, error) in failures.items()]
        raise InputError("\n".join(lines))


def _use(storage: Storage, probe: File) -> None:
    if damage := storage.damage(probe):
        raise FileNotFoundError(damage)
    storage.remove(storage.write(f"{SCRATCH}/probe-{secrets.token_hex(8)}.tmp", b"").path)
