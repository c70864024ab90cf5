"""The tune flow: a hyperparameter search, whose winner is confirmed on fresh seeds.

    trials, some stopped early -> the finalists on fresh seeds -> the winner against the user's own

Each run is a subflow, trained as a sweep's members are. `jobs/tuning/` makes the decisions.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rllib_lite.config import Config, load_config
from rllib_lite.errors import (
    ClusterError,
    Error,
)
from rllib_lite.flows.members import (
    MemberTrainer,
    announce,
    check_parallel,
    is_served,
    training_members,
)
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.server import prefect_server
from rllib_lite.hosting.supervision import STOPS, advice_after, completed
from rllib_lite.jobs.sweeps import Member
from rllib_lite.jobs.tuning.folder import tune_folder, tune_storage
from rllib_lite.jobs.tuning.record import Trial
from rllib_lite.jobs.tuning.results import progress_of
from rllib_lite.jobs.tuning.running import SearchRunner
from rllib_lite.jobs.tuning.search import Budget, Search, TrialStopping, check_search
from rllib_lite.jobs.tuning.space import (
    GivenSpace,
    check_with_users_code,
    code_of_search,
    space_of,
    warn_of_other_environments,
)
from rllib_lite.reports import headlines
from rllib_lite.reports.search import words
from rllib_lite.reports.search.cards import search_cards
from rllib_lite.reports.search.report import write_search_report
from rllib_lite.storage.layout import REPORT
from rllib_lite.storage.places import Location
from rllib_lite.tasks.page import conclude, progress_shown, publish

T = TypeVar("T")


@contextlib.contextmanager
def _prepared(
    config: Config | str,
    space: GivenSpace | None,
    trials: int,
    tune_dir: Location | None,
    parallel: int,
    minutes: float | None,
) -> Iterator[None]:
    """Refuse a bad space or budget before a server is started."""
    config = load_config(config)
    check_parallel(parallel)
    check_search(config, Budget(trials, parallel, minutes))
    space_of(config, space)
    with prefect_server():
        yield


@hosted_flow(_prepared, lambda parameters: f"tune-{load_config(parameters['config']).name}")
def tune(
    config: Config | str,
    space: dict[str, str | list[Any]] | None = None,
    trials: int = 30,
    tune_dir: Path | str | None = None,
    parallel: int = 1,
    minutes: float | None = None,
) -> dict[str, Any]:
    """Search `space` for better settings than those of `config`, and confirm the winner.

    The same call again continues the search. Returns `best`, `trials` and `confirmed`.

    Args:
        config: The user's own settings, which are the first trial. It may name a recipe or a file.
        space: For each dotted key, "log(a, b)", "linear(a, b)" or a list of values. By default,
            the algorithm's own space.
        trials: How many combinations of values to try. Raise it to extend a search.
        tune_dir: The folder of the search. By default NAME-tune in the runs folder.
        parallel: The most runs at a time. It changes no trial.
        minutes: No more trials begin once the search would take longer than this.
    """
    return run_search(load_config(config), space, Budget(trials, parallel, minutes), tune_dir)


def run_search(
    config: Config, given_space: GivenSpace | None, budget: Budget, named: Location | None
) -> Any:
    """The body of `tune`, in the current flow run. Returns the state Completed with its result."""
    check_parallel(budget.parallel)
    check_search(config, budget)
    space = space_of(config, given_space)
    folder = tune_folder(config, space, named)
    storage = tune_storage(folder, config, space)
    check_with_users_code(config, space)
    code = code_of_search(config, space)
    with training_members(storage, [config], code, budget.parallel) as trainer:
        warn_of_other_environments(config, space)
        search = Search(config, space, budget, storage, trainer.check_stop)
        announce(f"Searching {words.space_text(search.record.space)} in {folder}")
        host = _FlowHost(search, trainer)
        host.show("Searching")
        runner = SearchRunner(search, host)
        try:
            with progress_shown(runner.share_done):
                summary = runner.run()
        except (*STOPS, Error) as stop:
            _show_how_far(search, stop)
            raise
        trainer.check_stop()
        write_search_report(summary, folder / REPORT)

    summary["report"] = str(folder / REPORT)
    headline = words.headline(summary)
    if not trainer.has_trained:
        headline = headlines.with_nothing_trained(headline, "To search on, raise `trials`.")
    conclude(headline, search_cards(summary, headline, is_served(folder)))
    return completed(summary, headline)


def _show_how_far(search: Search, stop: BaseException) -> None:
    """Give a search that has not come to its end a summary that says so."""
    so_far = progress_of(search)
    advice = "" if search.record.has_given_up else advice_after(stop)
    state = "Failed" if isinstance(stop, Error) else "Interrupted"
    headline = words.unfinished_headline(so_far, search.budget.trials, state, advice)
    conclude(headline, search_cards(so_far, headline))


class _FlowHost:
    """The `Host` that trains a search's runs as subflows, and keeps its page current."""

    def __init__(self, search: Search, trainer: MemberTrainer) -> None:
        self._search = search
        self._trainer = trainer
        self._showing = threading.Lock()
        # Placed as if beside others, a run has one collector with any `parallel`. auto would go
        # by a timing, and another number of collectors may round differently.
        self._apart = search.config.rollout.workers == "auto"

    def run_all(self, jobs: Sequence[tuple[Callable[[], T], Config]]) -> list[T]:
        """Call the functions, as many at a time as the budget and the cluster allow."""
        return self._trainer.run_all(jobs)

    def train_trial(self, trial: Trial, member: Member, stopping: TrialStopping) -> None:
        """Train the run of `trial`."""
        name = words.trial_name(trial.number, trial.values)
        announce(f"Training {name} ({trial.number + 1} of {self._search.budget.trials})")
        self._trainer.train(member, name, apart=self._apart, early_stopping=stopping)

    def train_again(self, trial: Trial, member: Member) -> None:
        """Train a run of the confirmation."""
        name = f"trial {trial.number} seed={member.config.seed}"
        announce(f"Training {name}")
        self._trainer.train(member, name, apart=self._apart)

    def check_machinery(self, error: Error) -> None:
        """Raise if the flow is being stopped, or has lost its folder or its cluster."""
        self._trainer.check_stop()
        if isinstance(error, ClusterError):
            self._trainer.check_cluster(self._search.config)

    def trial_ended(self, trial: Trial) -> None:
        """Say how `trial` has ended, and which is the best so far."""
        announce(words.trial_news(progress_of(self._search), trial.number))
        self.show("Searching")

    def trials_ended(self) -> None:
        """Say that the confirmation begins."""
        announce(f"Trials: {words.trials_line(progress_of(self._search))}. Confirming the best.")
        self.show("Confirming the best on fresh seeds")

    def show(self, state: str) -> None:
        """Put the trials so far on the page. `state` opens its headline."""
        with self._showing:
            so_far = progress_of(self._search)
            headline = words.unfinished_headline(so_far, self._search.budget.trials, state, "")
            publish(search_cards(so_far, headline))
