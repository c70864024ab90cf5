"""The trials of a search, decided in a fixed order however many of them run at a time.

A trial's values and its fate at a rung depend only on trials with lower numbers. Where one of those
is not far enough yet, the trial's thread waits for it. Trials begin in the order of their numbers,
so the lowest that is running never waits. Each decision is stored before it takes effect.
"""

import re
import threading
import time
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from rllib_lite.config import Config
from rllib_lite.errors import InputError, RunError, counted
from rllib_lite.jobs.sweeps import Member, label_of
from rllib_lite.jobs.tuning import halving
from rllib_lite.jobs.tuning.confirmation import MOST_RUNS
from rllib_lite.jobs.tuning.folder import config_of, record_to_continue
from rllib_lite.jobs.tuning.record import Trial
from rllib_lite.jobs.tuning.scores import final_scores, metric_of, scores_in, sign_of
from rllib_lite.jobs.tuning.space import Space, values_in
from rllib_lite.pipeline.checks.defaults import settle_and_try_out
from rllib_lite.pipeline.folders import unused_folder
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Evaluation

_POLL_SECONDS = 0.2
_FAILURES_TO_GIVE_UP = 4
_MOST_TRIALS = 1000
_FEWEST_TRIALS = 2
"""The user's own settings and one rival are tried however short the time is."""


class Budget(NamedTuple):
    """How much a search may do."""

    trials: int
    parallel: int = 1
    minutes: float | None = None


class Search:
    """The search in the folder `storage`, which the caller holds. Threads may share this object.

    `check_stop` is called during every wait, which it may end by raising.
    """

    def __init__(
        self,
        config: Config,
        space: Space,
        budget: Budget,
        storage: Storage,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.space = space
        self.budget = budget
        self.storage = storage
        self.sign = sign_of(config)
        self.record = record_to_continue(storage, config, space)
        self.why_fewer: str | None = None
        """Why there are fewer trials than the budget has, once that is known."""
        self._check_stop = check_stop
        self._changed = threading.Condition()
        self._start_time = time.monotonic() - self.record.seconds
        if not self.record.trials:
            # Defaults such as the learning rate are known only once the environment has been tried.
            settled, _ = settle_and_try_out(config, History(storage), None)
            self._add(values_in(settled, space))

    @property
    def trials(self) -> list[Trial]:
        """The trials so far. An earlier command with a higher budget may have left more."""
        return self.record.trials[: self.budget.trials]

    def best_first(self) -> list[Trial]:
        """The trials that have a score: those that finished, and then those that were stopped."""
        scored = [trial for trial in self.trials if trial.score is not None]
        return sorted(scored, key=lambda trial: trial.standing(self.sign), reverse=True)

    def begin(self, number: int) -> Trial | None:
        """Return trial `number`, and propose it if it is new. None if the search ends before it."""
        from rllib_lite.jobs.tuning import proposals  # Optuna is slow to import.

        trials = self.record.trials
        with self._changed:
            self._wait_until(lambda: len(trials) >= number or bool(self.why_fewer))
            if number < len(trials):
                return trials[number]
            seen = trials[: proposals.results_seen_by(number)]
            self._wait_until(lambda: all(trial.has_ended for trial in seen))
            if not self.why_fewer and number >= _FEWEST_TRIALS and self._is_out_of_time():
                self._note_time_limit()
            if self.why_fewer:
                return None
            values = proposals.propose(self.space, trials, self.config.seed, self.sign)
            if values is None:
                self.why_fewer = "it found no untried values in the space"
                return None
            return self._add(values)

    def member_of(self, trial: Trial) -> Member:
        """The run of `trial`. Raises `InputError` if its values do not go together."""
        run_dir = self.storage.root / trial.folder
        return Member(label_of(trial.values), config_of(self.config, trial), run_dir)

    def note_rung(self, trial: Trial, rung: int, score: float | None) -> None:
        """Record the `score` that `trial` has at `rung`."""
        with self._changed:
            trial.rung_scores[rung] = score
            self._save()

    def passes(self, trial: Trial, rung: int) -> bool:
        """Whether `trial` goes on from `rung`. Waits for the earlier trials to get there or end."""
        earlier = self.record.trials[: trial.number]
        with self._changed:
            self._wait_until(
                lambda: all(other.has_ended or rung in other.rung_scores for other in earlier)
            )
            rivals = [other.rung_scores[rung] for other in earlier if rung in other.rung_scores]
            return halving.goes_on(trial.rung_scores.get(rung), rivals, self.sign)

    def end(self, trial: Trial, seconds: float, failure: str | None = None) -> None:
        """Record how the run of `trial` has ended, after `seconds`, or else its `failure`."""
        run = History(storage_at(self.storage.root / trial.folder))
        progress = run.progress()
        with self._changed:
            if progress:
                trial.iteration = progress.iteration
                trial.env_steps = progress.env_steps
            trial.seconds = max(seconds, progress.train_seconds if progress else 0)
            if failure:
                trial.status = "failed"
                trial.reason = failure
            elif run.ending:
                scores = final_scores(run, "search")
                trial.status = "finished"
                trial.score = scores.mean
                trial.reason = scores.why_none if trial.score is None else None
            else:
                trial.status = "stopped"
                trial.score = trial.rung_scores[max(trial.rung_scores)]
            self._give_up_if_all_fail_alike()
            self._save()

    def check_any_has_a_score(self) -> None:
        """Once the trials have ended, raise if none of them can be ranked."""
        if not self.best_first():
            trials = counted(len(self.trials), "trial")
            if any(trial.score is not None for trial in self.record.trials):
                raise InputError(f"only trials after the first {trials} have a score; allow more")
            raise self._given_up(f"none of the search's {trials} has a score")

    def note_failed_run(self, folder: str, failure: str) -> None:
        """Record that a run of the confirmation has failed, so that it is not tried again."""
        with self._changed:
            self.record.failed_runs[folder] = failure
            self.record.write(self.storage)

    def _add(self, values: dict[str, object]) -> Trial:
        number = len(self.record.trials)
        identity = fingerprint(self.record.data, values)
        folder = unused_folder(self.storage.root, f"trial-{number:03}", identity)
        trial = Trial(number=number, values=values, folder=folder.name)
        with self._changed:
            self.record.trials.append(trial)
            self._save()
        return trial

    def _is_out_of_time(self) -> bool:
        """Whether one more trial would leave too little of the time limit for the confirmation."""
        minutes = self.budget.minutes
        if minutes is None:
            return False
        if minutes <= self.record.time_limit_reached:  # The estimate below may have fallen since.
            return True
        whole_runs = [trial.seconds for trial in self.trials if trial.status == "finished"]
        reserve = fmean(whole_runs or [0]) * MOST_RUNS / self.budget.parallel
        return time.monotonic() - self._start_time + reserve >= 60 * minutes

    def _note_time_limit(self) -> None:
        self.why_fewer = "its time was used up"
        limit = max(self.record.time_limit_reached, self.budget.minutes or 0)
        self.record.time_limit_reached = limit
        self._save()

    def _give_up_if_all_fail_alike(self) -> None:
        first = self.record.trials[:_FAILURES_TO_GIVE_UP]
        failures = [trial.reason or "" for trial in first if trial.status == "failed"]
        without_numbers = {re.sub(r"[-+.\de]*\d", "", failure) for failure in failures}
        if len(failures) == _FAILURES_TO_GIVE_UP and len(without_numbers) == 1:
            raise self._given_up(f"the first {len(failures)} trials failed in the same way")

    def _given_up(self, what: str) -> RunError:
        """The error that ends the search. The next command starts over, as after a repair."""
        self.record.has_given_up = True
        self.record.write(self.storage)
        return RunError(f"{what}. The first: {self.trials[0].reason}")

    def _save(self) -> None:
        self.record.seconds = time.monotonic() - self._start_time
        self.record.write(self.storage)
        self._changed.notify_all()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not self._changed.wait_for(condition, _POLL_SECONDS):
            self._check_stop()


class TrialStopping:
    """The `EarlyStopping` of the run of `trial`, whose settings are `config`."""

    def __init__(self, search: Search, trial: Trial, config: Config) -> None:
        self._search = search
        self._trial = trial
        self._rungs = halving.rungs_of(config)

    def needs_evaluation(self, iteration: int) -> bool:
        """Whether `iteration` is a rung."""
        return iteration in self._rungs

    def report(self, iteration: int, evaluation: Evaluation) -> None:
        """Record the trial's score at that rung."""
        run = History(storage_at(self._search.storage.root / self._trial.folder))
        score = scores_in(evaluation, run, "search").mean
        self._search.note_rung(self._trial, self._rungs[iteration], score)

    def why_stop(self, iteration: int) -> str | None:
        """The reason to stop, if the trial stands at a rung that it does not pass."""
        if iteration not in self._rungs or self._search.passes(self._trial, self._rungs[iteration]):
            return None
        metric = metric_of(self._search.config)
        return f"its search stopped it, since its {metric} was not in the best third of the trials"


def check_search(config: Config, budget: Budget) -> None:
    """Refuse a search whose trials could not be ranked, or whose budget is out of range."""
    if not (config.can_evaluate or config.ends_with_estimate):
        raise InputError(
            "a search ranks its trials by their evaluation or their estimate, and this config "
            "has neither; give env.id, or a log with rewards and offline.estimate=true"
        )
    if not _FEWEST_TRIALS <= budget.trials <= _MOST_TRIALS:
        raise InputError(f"trials is {budget.trials}; give {_FEWEST_TRIALS} to {_MOST_TRIALS:,}")
    if budget.minutes is not None and not budget.minutes > 0:
        raise InputError(f"minutes is {budget.minutes:g}; give more than 0, or no limit")
