"""What the two ways of scoring a stored run share: playing its episodes, and estimating it."""

import logging
import tempfile
from typing import Protocol

from rllib_lite.config import Config
from rllib_lite.errors import DamagedFileError, InputError, RunError, in_brief
from rllib_lite.pipeline.verdict.baseline import baseline_code, rule_digest, rule_of
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CHAMPIONS
from rllib_lite.storage.places import Place, name_in_runs_folder
from rllib_lite.storage.records import Baseline, EvaluationSummary, File
from rllib_lite.storage.state_files import copy_with_shards
from rllib_lite.user_code.modules import Code
from rllib_lite.workers.provisioning import Workers

_log = logging.getLogger(__name__)


class ScoringJob(Protocol):
    """One checkpoint's evaluation or estimate, ready to be made.

    No kind is a dataclass, because Prefect walks the fields of one that a task is given.
    """

    config: Config
    owner: str
    """Whose policy is scored, such as "team/alice" or "the champion from tick 3"."""
    workers: Workers
    iteration: int

    def score(self) -> EvaluationSummary:
        """Score the policy, and compare it with its references, such as the baseline."""


def owner_of(root: Place, named: Place | None) -> str:
    """Whose policy the run in `root` has. `named` is the path that the user gave, if any."""
    if root.parent.name != CHAMPIONS or not root.name.isdecimal():
        return name_in_runs_folder(named or root)
    champion = f"the champion from tick {int(root.name)}"
    return f"{name_in_runs_folder(named)}, {champion}" if named else champion


def writable(storage: Storage, folder: str) -> Storage:
    """The run's own directory or, if that is read-only, a new one for the results."""
    try:
        storage.write(f"{folder}/weights", b"", flush=False)
    except RunError:
        storage = storage_at(tempfile.mkdtemp(prefix="rllib-lite-evaluation-"))
        _log.warning(
            "The run directory cannot be written to, so the results go to %s.", storage.root
        )
    return storage


def within(storage: Storage, history: History, file: File, name: str) -> File:
    """The run's `file` as one of `storage`. Unless that is the run's, it is copied to `name`."""
    if storage is history.storage:
        return file
    return copy_with_shards(history.storage, file, storage, name)


def stored_baseline(history: History, storage: Storage, folder: str) -> Baseline | None:
    """The run's baseline, if it has one that can play. Any weights are `within` `folder`."""
    baseline = history.inputs.baseline
    try:
        if baseline and baseline.weights:
            for file in baseline.weights.parts:
                history.storage.fetch(file)  # Raises if it is damaged.
            weights = within(storage, history, baseline.weights, f"{folder}/baseline")
            return baseline.model_copy(update={"weights": weights})
        if baseline and rule_of(history.config):
            return baseline.model_copy(update={"digest": rule_digest(history.config)})
    except (InputError, DamagedFileError) as error:
        _log.warning("There is no comparison with the baseline: %s", in_brief(error))
    return None


def code_of_baseline(config: Config) -> Code:
    """The user's modules that the baseline needs, or none if they cannot be imported."""
    try:
        return baseline_code(config)
    except InputError:  # The comparison with it is left out, with a warning.
        return {}
