"""Writing a run's policy to a file of the user's choosing."""

import secrets
from pathlib import Path
from typing import Any

from rllib_lite.errors import InputError
from rllib_lite.runtime.history import History


def export_run(run_dir: Path, out: Path, best: bool) -> dict[str, Any]:
    if (ending := out.suffix.lower()) not in (".onnx", ".pt2"):
        raise InputError(f"{out} has no known ending; give .onnx, or .pt2 for torch.export")
    if not out.parent.is_dir():
        raise InputError(f"the folder {out.parent} does not exist; create it first")
    history = History.of(run_dir)
    checkpoint = history.checkpoint(best=best)
    # Imported here, so that the errors above need not wait for torch.
    from rllib_lite.policies.exporting import export_policy
    from rllib_lite.runtime.checkpoints import read_policy

    content, facts = export_policy(read_policy(history.files, checkpoint.state), ending)
    draft = out.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
    interface = {side: facts[side] for side in ("inputs", "outputs")}
    return {"iteration": checkpoint.iteration, "path": str(out.absolute()), **interface}
