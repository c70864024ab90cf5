"""Writing a run's policy to a file of the user's choosing."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_lite.errors import InputError
from rllib_lite.runtime.history import History

_PROGRAMS = (".onnx", ".pt2")


def export_run(run_dir: Path, out: Path, best: bool) -> dict[str, Any]:
    history, ending = History.of(run_dir), out.suffix.lower()
    checkpoint, is_language = history.checkpoint(best=best), history.config.language
    if is_language and (ending in _PROGRAMS or (out.exists() and not _is_empty_folder(out))):
        raise InputError(
            f"a language model is exported as a folder, and {out} is no new or empty one"
        )
    if not is_language and ending not in _PROGRAMS:
        raise InputError(f"{out} has no known ending; give .onnx, or .pt2 for torch.export")
    if not out.parent.is_dir():
        raise InputError(f"the folder {out.parent} does not exist; create it first")
    # Imported here, so that the errors above need not wait for torch.
    from rllib_lite.policies.exporting import export_policy
    from rllib_lite.runtime.checkpoints import read_policy

    policy, interface = read_policy(history.files, checkpoint.state), {}
    with replacing(out.absolute()) as draft:
        if is_language:
            policy.export(draft)
        else:
            content, facts = export_policy(policy, ending)
            interface = {side: facts[side] for side in ("inputs", "outputs")}
            draft.write_bytes(content)
    return {"iteration": checkpoint.iteration, "path": str(out.absolute()), **interface}


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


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
