"""The stages that end a run which has logged steps and no environment: fit_log, then estimate.

The first collector does the work, in `estimates/worker.py`. `evaluate` and `retrain` estimate a
stored policy through the same two functions as the stages.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.spaces import Spaces
from rllib_lite.storage.layout import LOG_MODEL, estimate_name
from rllib_lite.storage.records import Baseline, File
from rllib_lite.storage.records.estimates import Estimate, Fitted
from rllib_lite.workers.handles import Handle

if TYPE_CHECKING:
    from rllib_lite.pipeline.run import Run
    from rllib_lite.workers.collector import CollectorRole

_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)  # Its progress is for the flow run's log too, under any caller.
_PROGRESS_SECONDS = 5
_AS_PROGRESS = {"news": True, "progress": True}


def fit_log(iteration: int, run: Run) -> Fitted:
    """Fit the model of the run's logs."""
    logs = run.data.logs
    spaces = run.inputs.env_spaces
    assert spaces

    def make() -> Fitted:
        return fit_on(run.workers.evaluators, logs, spaces, LOG_MODEL)

    return run.cache.once(Fitted, run.cache.key("fit_log", logs), iteration, make)


def estimate(iteration: int, run: Run, fitted: Fitted) -> Estimate:
    """Estimate the run's last policy, and any baseline, in the `fitted` model."""
    weights = run.checkpoint.weights
    baseline = run.inputs.baseline
    conditions = (baseline and baseline.digest, run.config.evaluation.deterministic)
    key = run.cache.key("estimate", (weights, *fitted.files), conditions)

    def make() -> Estimate:
        name = estimate_name(f"{iteration:06}")
        return estimate_on(run.workers.evaluators, fitted, weights, baseline, name)

    return run.cache.once(Estimate, key, iteration, make)


def fit_on(
    workers: Handle[CollectorRole], logs: Sequence[File], spaces: Spaces, name: str
) -> Fitted:
    """Fit a model to `logs` and store it as `name`. Each round is a call, to show the progress."""
    workers.first(lambda collector: collector.estimates.begin_fit(logs, spaces))
    line_due = 0.0
    while True:
        outcome = workers.first(lambda collector: collector.estimates.continue_fit(name))
        if isinstance(outcome, Fitted):
            return outcome
        if time.monotonic() >= line_due:
            line_due = time.monotonic() + _PROGRESS_SECONDS
            _log.info("Fitting a model of the log: %.0f%%", 100 * outcome, extra=_AS_PROGRESS)


def estimate_on(
    workers: Handle[CollectorRole],
    fitted: Fitted,
    weights: File,
    baseline: Baseline | None,
    name: str,
) -> Estimate:
    """Estimate the policy in `weights` and the `baseline`, and store their returns as `name`."""
    if not fitted.model:
        return Estimate(fitted=fitted, doubt=fitted.doubt)
    rival = (baseline.weights or Rule.named(baseline.name)) if baseline else None
    return workers.first(
        lambda collector: collector.estimates.estimate(fitted, weights, rival, name)
    )
