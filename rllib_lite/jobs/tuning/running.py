"""Taking a search from its first trial to its result. A `Host` does the training."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from rllib_lite.config import Config
from rllib_lite.errors import (
    BusyError,
    CapacityError,
    DiskFullError,
    Error,
    LeaseLostError,
    StoreError,
    in_brief,
)
from rllib_lite.jobs.sweeps import Member
from rllib_lite.jobs.tuning.confirmation import MOST_RUNS, confirm
from rllib_lite.jobs.tuning.folder import config_of
from rllib_lite.jobs.tuning.record import Trial
from rllib_lite.jobs.tuning.results import conclude_search, confirming_member
from rllib_lite.jobs.tuning.scores import Scores, final_scores
from rllib_lite.jobs.tuning.search import Search, TrialStopping
from rllib_lite.storage.history import History

T = TypeVar("T")
_log = logging.getLogger(__name__)
_NOT_THE_SETTINGS_FAULT = (BusyError, CapacityError, DiskFullError, LeaseLostError, StoreError)
"""These end the search, since counting a trial as bad for them would change its result."""


class Host(Protocol):
    """What a search needs from the flow that runs it."""

    def run_all(self, jobs: Sequence[tuple[Callable[[], T], Config]]) -> list[T]:
        """Begin the functions in order, maybe several at a time, and return their results."""

    def train_trial(self, trial: Trial, member: Member, stopping: TrialStopping) -> None:
        """Train the run of `trial`, until it ends or `stopping` cuts it short."""

    def train_again(self, trial: Trial, member: Member) -> None:
        """Train a run of the confirmation, which has the settings of `trial`."""

    def check_machinery(self, error: Error) -> None:
        """A run has raised `error`. Raise too if any other run would have failed just then."""

    def trial_ended(self, trial: Trial) -> None:
        """Show how `trial` has ended."""

    def trials_ended(self) -> None:
        """Show that the confirmation begins."""


class SearchRunner:
    """Has `host` train the runs that `search` and its confirmation ask for."""

    def __init__(self, search: Search, host: Host) -> None:
        self._search = search
        self._host = host
        self._share_confirmed = 0.0

    def run(self) -> dict[str, Any]:
        """Run the trials and the confirmation, write best.yaml, and return the result."""
        search = self._search
        numbers = range(search.budget.trials)
        self._host.run_all([(partial(self._run_trial, n), search.config) for n in numbers])
        search.check_any_has_a_score()
        self._host.trials_ended()
        first = search.trials[0]
        seed = search.config.seed
        confirmation = confirm(first, search.best_first(), seed, search.sign, self._retrain)
        self._share_confirmed = 1
        return conclude_search(search, confirmation)

    def share_done(self) -> float:
        """The progress from 0 to 1. The trials count as one half, and the confirmation as one."""
        search = self._search
        planned = len(search.trials) if search.why_fewer else search.budget.trials
        ended = sum(trial.has_ended for trial in search.trials)
        return (ended / planned + self._share_confirmed) / 2

    def _run_trial(self, number: int) -> None:
        search = self._search
        trial = search.begin(number)
        if not trial or trial.has_ended:
            return
        started = time.monotonic()
        failure = None
        try:
            member = search.member_of(trial)
            self._host.train_trial(trial, member, TrialStopping(search, trial, member.config))
        except Error as error:
            failure = self._as_failure(error)
        search.end(trial, time.monotonic() - started, failure)
        self._host.trial_ended(trial)

    def _retrain(self, runs: Sequence[tuple[Trial, int]]) -> list[Scores]:
        jobs = []
        for trial, seed in runs:
            job = partial(self._run_again, trial, seed)
            jobs.append((job, config_of(self._search.config, trial)))
        return self._host.run_all(jobs)

    def _run_again(self, trial: Trial, seed: int) -> Scores:
        """Train the settings of `trial` with `seed`, and return the scores for the confirmation."""
        member = confirming_member(self._search, trial, seed)
        failure = self._search.record.failed_runs.get(member.run_dir.name)
        if not failure and not member.is_done:
            try:
                self._host.train_again(trial, member)
            except Error as error:
                failure = self._as_failure(error)
                _log.warning("Trial %d failed with seed %d: %s", trial.number, seed, failure)
                self._search.note_failed_run(member.run_dir.name, failure)
        self._share_confirmed += 1 / MOST_RUNS
        if failure:
            return Scores(why_none=failure)
        return final_scores(History.of(member.run_dir), "confirmation")

    def _as_failure(self, error: Error) -> str:
        """Why a run has failed. Raises instead if its settings are not to blame."""
        if isinstance(error, _NOT_THE_SETTINGS_FAULT):
            raise error
        self._host.check_machinery(error)
        return in_brief(error)
