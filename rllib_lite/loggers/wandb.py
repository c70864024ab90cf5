"""One Weights & Biases run for a run directory, however often it is resumed."""

import os
import secrets
import sys
from collections.abc import Mapping

from rllib_lite.loggers.base import Attempt

_PATIENCE_SECONDS = 30


class WeightsAndBiases:
    def __init__(self, attempt: Attempt) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if not (known := attempt.recall("wandb")):
            attempt.remember("wandb", known := secrets.token_hex(8))
        self._attempt = attempt
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or attempt.config["name"],
            name=os.environ.get("WANDB_NAME") or attempt.run_dir.name,
            id=known,
            resume="allow",
            reinit="create_new",
            dir=attempt.run_dir,
            config=dict(attempt.config),
            settings=wandb.Settings(silent=True, console="off", init_timeout=_PATIENCE_SECONDS),
        )
        # Offline, each attempt has a file of its own that knows nothing of the others.
        offline = int(attempt.recall("wandb-step") or -1)
        self._last = offline if self._run.offline else self._run.step - 1
        for metrics, step in attempt.missed(self._last):
            self.log(metrics, step)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if step > self._last:
            self._attempt.remember("wandb-step", str(step))  # First, so that none comes twice.
            self._run.log(dict(metrics), step=step, commit=True)
            self._last = step

    def close(self) -> None:
        self._run.finish(exit_code=int(sys.exception() is not None))
