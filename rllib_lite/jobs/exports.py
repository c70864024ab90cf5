"""Writing a run's policy to a file of the user's choosing."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_lite.agents import agent_for
from rllib_lite.errors import InputError
from rllib_lite.storage.history import History


def export_run(run_dir: Path, out: Path, best: bool) -> dict[str, Any]:
    history = History.of(run_dir)
    checkpoint, agent = history.checkpoint(best=best), agent_for(history.config)
    agent.check_export(out)
    if not out.parent.is_dir():
        raise InputError(f"the folder {out.parent} does not exist; create it first")
    # Imported here, so that the errors above need not wait for torch.
    from rllib_lite.storage.checkpoints import read_state

    policy = agent.stored_policy(read_state(history.storage, checkpoint.state))
    with replacing(out.absolute()) as draft:
        facts = agent.export(policy, out.suffix.lower(), draft)
    return {"iteration": checkpoint.iteration, "path": str(out.absolute()), **facts}


@contextlib.contextmanager
def replacing(out: Path) -> Iterator[Path]:
    folder = out.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        folder.mkdir()
        yield folder / "draft"
        (folder / "draft").replace(out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
