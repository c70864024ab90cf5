"""The Weights & Biases logger. A run directory has one W&B run, however often it is resumed."""

import os
import secrets
import sys
from collections.abc import Mapping

from rllib_lite.loggers.base import Attempt

_INIT_SECONDS = 30


class WeightsAndBiases:
    """Logs to Weights & Biases, beginning with any earlier iterations that the W&B run lacks."""

    def __init__(self, attempt: Attempt) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        run_id = attempt.recall("wandb")
        if not run_id:
            run_id = secrets.token_hex(8)
            attempt.remember("wandb", run_id)
        self._attempt = attempt
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or attempt.config["name"],
            name=os.environ.get("WANDB_NAME") or attempt.run_dir.name,
            id=run_id,
            resume="allow",
            reinit="create_new",
            dir=attempt.run_dir,
            config=dict(attempt.config),
            settings=wandb.Settings(silent=True, console="off", init_timeout=_INIT_SECONDS),
        )
        # Offline, each attempt has a file of its own that knows nothing of the others.
        remembered_step = int(attempt.recall("wandb-step") or -1)
        self._last_step = remembered_step if self._run.offline else self._run.step - 1
        for metrics, step in attempt.missed(self._last_step):
            self.log(metrics, step)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Send the metrics, unless the W&B run has this step already."""
        if step > self._last_step:
            # The step is remembered first, so that a kill cannot make it be sent twice.
            self._attempt.remember("wandb-step", str(step))
            self._run.log(dict(metrics), step=step, commit=True)
            self._last_step = step

    def close(self) -> None:
        """Finish the W&B run, as failed if an exception is in flight."""
        exit_code = 0 if sys.exception() is None else 1
        self._run.finish(exit_code=exit_code)
