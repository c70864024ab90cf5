"""Writing a run's policy, or its rollouts, where the user chooses."""

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym

from rllib_lite.agents import agent_for
from rllib_lite.agents.base import ADAPTER
from rllib_lite.config.environment import EnvConfig
from rllib_lite.errors import InputError
from rllib_lite.logs.base import Wanted
from rllib_lite.logs.minari_sets import write_minari
from rllib_lite.logs.runs import RunLogs
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Location, Place, place


def export_run(run_dir: Location, out: Path, best: bool, adapter: bool = False) -> dict[str, Any]:
    if not isinstance(place(out), Path):
        raise InputError(f"{place(out)} is in a bucket; export to a local path")
    history = History.of(run_dir)
    checkpoint, agent = history.checkpoint(best=best), agent_for(history.config)
    agent.check_export(out, adapter)
    if not out.parent.is_dir():
        raise InputError(f"the folder {out.parent} does not exist; create it first")
    # Imported here, so that the errors above need not wait for torch.
    from rllib_lite.storage.checkpoints import read_weights

    policy = agent.stored_policy(read_weights(history.storage, checkpoint.state))
    with replacing(out.absolute()) as draft:
        facts = agent.export(policy, ADAPTER if adapter else out.suffix.lower(), draft)
    return {"iteration": checkpoint.iteration, "path": str(out.absolute()), **facts}


def export_rollouts(run_dir: Location, name: str) -> dict[str, Any]:
    """As the Minari data set `name`."""
    if not re.fullmatch(r"([-\w]{2,}/)*[-\w]+-v\d+", name):
        raise InputError(f"{name} is no id of a Minari data set; give one like pendulum/mine-v0")
    logs = RunLogs(place(run_dir))
    config, spaces = logs.history.config, logs.spaces()
    # Minari can make the environment again only from a registration that says all of it.
    is_plain = config.env == EnvConfig(id=config.env.id) and config.env.id in gym.registry
    return write_minari(
        name,
        logs.pieces(Wanted(spaces, masks=False, rewards=True), Path()),
        spaces,
        env=config.env.id if is_plain else None,
        algorithm_name=config.algorithm.type,
        description=f"The rollouts of {config.name} on {config.env.id}, with seed {config.seed}.",
    )


@contextlib.contextmanager
def replacing(out: Place) -> Iterator[Path]:
    if not isinstance(out, Path):
        with (storage := storage_at(out.parent)).draft(out.name) as draft:
            yield draft
            storage.write(out.name, draft.replace)
        return
    folder = out.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        folder.mkdir()
        yield folder / "draft"
        (folder / "draft").replace(out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
