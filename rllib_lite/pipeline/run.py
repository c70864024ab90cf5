"""`Run`: a training run while it is open, with its settings, storage, workers and progress.

opening.py makes it, and loop.py hands its parts to the stages. Its methods record what the stages
achieve: the first weights (`begin`), each iteration (`commit`) and the end (`finish`).
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rllib_lite.agents.stand_ins import Reference
from rllib_lite.config import Config
from rllib_lite.errors import DamagedFileError, Error, InputError, RunError, StartingWeightsError
from rllib_lite.errors.redaction import redacted
from rllib_lite.loggers import Loggers
from rllib_lite.pipeline.cache import StageCache
from rllib_lite.pipeline.clock import Clock
from rllib_lite.pipeline.evaluation import Scorer, references_for
from rllib_lite.pipeline.identity import identity_of
from rllib_lite.pipeline.outcome import Outcome, evaluation_metrics, metrics_of, progress_after
from rllib_lite.pipeline.steering import config_at
from rllib_lite.pipeline.stopping import (
    EarlyStopping,
    has_iterations_left,
    why_finished,
    why_unscored,
)
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import behind_name
from rllib_lite.storage.records import (
    Checkpoint,
    Collected,
    Evaluation,
    File,
    Metrics,
    Notices,
    Progress,
    Resolved,
    RolloutStatistics,
    RunData,
    RunInputs,
    Summary,
    Trained,
    Verdict,
)
from rllib_lite.storage.records.estimates import Estimate
from rllib_lite.storage.retention.pool import pool_after
from rllib_lite.storage.state_files import copy_with_shards, first_damage, renamed
from rllib_lite.storage.store import RunStore
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.placement import COLLECTORS
from rllib_lite.workers.provisioning import Workers

_log = logging.getLogger(__name__)

QUICK_SECONDS = 3.0
"""After an iteration whose stages took less than this, the next ones count as quick. They are
committed in groups, and share one Prefect task. A task for each stage costs up to 0.12 s an
iteration, which is to stay under 5%."""
_NO_RETURN = "it has no environment to be evaluated on, and so no return"
_RESTARTED = (
    "{} cannot be restored: replaying an open episode from its seed and actions led elsewhere. "
    "Fresh episodes were started, so this run will not end on the weights of an undisturbed one. "
    "metrics.jsonl counts them as restarted_episodes."
)


class Run:
    """A training run that is open. `open_run` makes it.

    A user's own iteration function reads `config` and `checkpoint`, and calls `path`.

    Args:
        config: The settings that the user asked for, with defaults chosen.
        store: The run's journal and checkpoints.
        workers: The collectors, learners and evaluators, which need not have started.
        loggers: Where else each iteration's metrics go.
        inputs: The data, starting weights and other inputs that the journal records.
        code: A digest of the user's code as it is now, for the cache keys.
        user_files: A digest of that code and of the files that the settings name.
        restore_data: Copies the user's data into the run again, if the run's copy is damaged.
    """

    def __init__(
        self,
        config: Config,
        store: RunStore,
        workers: Workers,
        loggers: Loggers,
        inputs: RunInputs,
        code: str,
        user_files: str,
        restore_data: Callable[[RunData], RunData],
    ) -> None:
        self.requested = config
        """The settings that the user asked for."""
        self.config = config
        """The settings in force. They differ from `requested` only while iterations from before a
        change of settings are run again."""
        self.store = store
        self.storage = store.storage
        self.workers = workers
        self.inputs = inputs
        self.data = inputs.data
        self.user_files = user_files
        self.agent = agent_for(config)
        self.clock = Clock()
        self.cache = StageCache(store, identity_of(config, self.data.digests, code))
        self.scorer = Scorer(
            workers.evaluators,
            store.storage,
            self.data.evaluation,
            config,
            inputs.judged_with,
            self.data.training_count,
            self._opponents_of,
        )
        self.listeners: list[Callable[[Metrics], None]] = []
        """Functions that get the metrics of each finished iteration, durable or not yet."""
        self.early_stopping: EarlyStopping | None = None
        self.shared_results: dict[str, bytes] | None = None
        """The references' results that the runs of this sweep or search have played."""
        self._is_cut_short = False
        self._loggers = loggers
        self._unlogged: dict[int, Metrics] = {}
        """Metrics by iteration, which the loggers get only once they are durable."""
        self._code = code
        self._restore_data = restore_data
        self._logged_notices: Notices = {}
        self._damaged_iteration = -1
        """The furthest iteration at which a damaged file was met."""
        self._damage_count = 0
        """How often damage has been met since the run first got to `_damaged_iteration`."""

    @property
    def progress(self) -> Progress:
        """Where the run stands. There is no progress until the first weights have been made."""
        assert self.store.progress is not None
        return self.store.progress

    @property
    def checkpoint(self) -> Checkpoint:
        """The latest checkpoint, from which the next iteration goes on."""
        return self.progress.checkpoint

    def path(self, file: File) -> Path:
        """Return a local path of a file that a stage wrote.

        For a run in a bucket the path is that of a cached copy, so open it soon.
        """
        return self.storage.local_path(file)

    @property
    def iteration(self) -> int:
        """How many iterations are done."""
        return self.store.progress.iteration if self.store.progress else 0

    @property
    def has_iterations_left(self) -> bool:
        """Whether the run is short of `iterations`, and nothing has stopped it early."""
        if self._is_cut_short:
            return False
        return has_iterations_left(self.store.progress, self.requested, self.store.ending)

    @property
    def is_over(self) -> bool:
        """Whether the run has recorded its end, and has nothing more to train."""
        ended = self._is_cut_short or self.store.status["status"] in ("finished", "stopped")
        return ended and not self.has_iterations_left

    @property
    def is_quick(self) -> bool:
        """Whether the last iteration was fast enough for the next to run inside a block."""
        return not self.cache.waits_for_disk and self.has_iterations_left

    @property
    def must_save_learner(self) -> bool:
        """Whether the settings are about to change, while the learner's state is not written.

        It could not be rebuilt afterwards, since the updates would then have other settings.
        """
        if not (self.store.progress and self.checkpoint.rebuild and self.has_iterations_left):
            return False
        return any(steer.iteration == self.iteration + 1 for steer in self.inputs.steering)

    def go_on_with(self, saved: Trained) -> None:
        """Give the latest checkpoint the learner's state that has now been `saved`."""
        checkpoint = self.checkpoint.with_state(saved)
        self.store.progress = self.progress.model_copy(update={"checkpoint": checkpoint})

    def follow_steering(self) -> None:
        """Switch to the settings that hold for the next iteration.

        This matters after the run has gone back to a checkpoint from before a change of settings.
        """
        iteration = self.iteration if self.must_save_learner else self.iteration + 1
        config = config_at(iteration, self.requested, self.inputs.steering)
        if config is not self.config and config != self.config:
            self.config = config
            self.cache = StageCache(self.store, identity_of(config, self.data.digests, self._code))
            self.workers.reconfigure(config)

    def slow_down(self) -> None:
        """Have the next iteration run as separate tasks, each with its retries."""
        self.cache.waits_for_disk = True

    @property
    def training_problems(self) -> File | None:
        """The run's copy of the problems to train on, if it has a data set."""
        return self.data.training.file if self.data.training else None

    def next_checkpoint(
        self, collected: Sequence[Collected], trained: Trained | None = None
    ) -> Checkpoint:
        """Return the checkpoint that follows the rounds `collected` in this iteration.

        Without `trained`, it still has the old weights.
        """
        last = self.checkpoint
        behind = None
        if self.config.rollout.overlap:
            # The next batch is collected with the old weights. A copy outlasts pruning `last`.
            behind = renamed(last.weights, behind_name(last.next_iteration))
            if behind.content is None and first_damage(self.storage, behind):
                copy_with_shards(self.storage, last.weights, self.storage, behind.path)
        checkpoint = last.after(
            collected, behind=behind, pool=pool_after(last, self.agent.pool_size)
        )
        return checkpoint.with_state(trained) if trained else checkpoint

    def _opponents_of(self, weights: File) -> dict[str, Reference]:
        """Whom `weights` are scored against. Before the first commit they are the first weights."""
        if not self.config.is_competitive:
            return {}
        first_weights = self.checkpoint.first_opponent if self.store.progress else weights
        return references_for(self.config, first_weights, self.inputs.baseline)

    def begin(self, trained: Trained, evaluation: Evaluation | None) -> None:
        """Commit the first weights as iteration 0.

        Their `evaluation` is the learning curve's starting point, and no candidate for the best.
        """
        first = Checkpoint(
            iteration=0,
            weights=trained.weights,
            learner=trained.learner,
            weights_digest=trained.weights_digest,
        )
        progress = Progress(checkpoint=first, resolved=self._resolve(trained.resolved))
        if evaluation:
            metrics = evaluation_metrics(evaluation)
            start = {f"start_{name}": value for name, value in metrics.items()}
            progress = progress.model_copy(update={"start": start})
            self._say_evaluation_notices(evaluation)
        self.store.commit(progress, wait=True)

    def commit(self, outcome: Outcome, evaluation: Evaluation | None) -> None:
        """Give an iteration to the journal, which makes it count, and report its metrics."""
        before = self.progress
        trained = outcome.trained
        statistics = outcome.statistics
        checkpoint = self.next_checkpoint(outcome.collected, trained)
        seconds = self.clock.lap()
        after = progress_after(
            before, checkpoint, outcome, evaluation, statistics, seconds, self.config
        )
        monitor = self.agent.monitor.review(before.monitor, statistics, trained)
        resolved_by_collectors = outcome.collected[-1].resolved if outcome.collected else {}
        resolved = self._resolve(resolved_by_collectors | trained.resolved)
        after = after.model_copy(update={"monitor": monitor, "resolved": resolved})

        agent_metrics = self.agent.monitor.metrics(statistics)
        metrics = metrics_of(after, outcome, evaluation, statistics, seconds, agent_metrics)
        metrics |= before.start  # The first line also holds the evaluation of the first weights.
        if self.requested.loggers:
            self._unlogged[after.iteration] = metrics
        self.store.commit(after, metrics, wait=self.cache.waits_for_disk)
        if self._unlogged:
            self.store.catch_up()  # A kill must not come between a commit and its logging.
            self._log_committed()
        self.cache.waits_for_disk = sum(outcome.seconds.values()) >= QUICK_SECONDS

        self._say_iteration_notices(outcome, evaluation, statistics)
        for listener in self.listeners:
            listener(metrics)
        _log.info(
            "iteration %d done",
            after.iteration,
            extra={"metrics": metrics, "run": self.storage.root.name},
        )

    def _log_committed(self) -> None:
        for iteration in sorted(self._unlogged):
            if iteration <= self.store.committed:
                self._loggers.log(self._unlogged.pop(iteration))

    def warn_once(self, notices: Notices) -> None:
        """Log each notice as a warning, unless one on the same subject has been logged."""
        for subject, notice in notices.items():
            if subject not in self._logged_notices:
                _log.warning("%s", redacted(notice))
                self._logged_notices[subject] = notice

    def _say_iteration_notices(
        self, outcome: Outcome, evaluation: Evaluation | None, statistics: RolloutStatistics
    ) -> None:
        for collected in outcome.collected:
            self.warn_once(collected.notices)
        self.warn_once(outcome.trained.notices)
        if evaluation:
            self._say_evaluation_notices(evaluation)
            unscored = why_unscored(evaluation, self.config.evaluation)
            if unscored:
                self.warn_once({"unscored": unscored})
        if statistics.restarted:
            env = self.config.env
            env_name = env.id
            if env.wrappers:
                wrapper_names = ", ".join(wrapper.id for wrapper in env.wrappers)
                env_name += f", in the wrappers {wrapper_names},"
            self.warn_once({"restarted": _RESTARTED.format(env_name)})

    def _say_evaluation_notices(self, evaluation: Evaluation) -> None:
        for subject, notice in evaluation.notices.items():
            self.warn_once({f"evaluation: {subject}": notice})

    def _resolve(self, now: Resolved) -> Resolved:
        """Remember what the workers chose, such as thread counts, and return all choices so far.

        Workers that replace these then make the same choices. One that has changed gets a warning.
        """
        before = self.workers.resolved
        collectors: Resolved = {COLLECTORS: self.workers.collector_count}
        if self.workers.placement.count_alters_rounding and self.store.progress:
            now = now | collectors
        changes = [
            f"{name} was {before[name]}, now {value}"
            for name, value in now.items()
            if before.get(name, value) != value
        ]
        if changes:
            _log.warning(
                "The run goes on in another way than it began: %s. That alters rounding, so it "
                "will not end on the weights of an undisturbed one.",
                "; ".join(changes),
            )
        self.workers.resolved = before | now | collectors
        return self.workers.resolved

    def stop_if_told(self) -> bool:
        """Record the run as interrupted if its `early_stopping` says so. Returns whether it did."""
        if not self.early_stopping:
            return False
        with self.clock.paused():
            reason = self.early_stopping.why_stop(self.iteration)
        if reason:
            self.workers.collectors.wait_for_early()
            self.store.set_status("interrupted", reason=reason)
            self._is_cut_short = True
        return self._is_cut_short

    def finish_unplayed(self, estimate: Estimate | None) -> None:
        """Record the end of a run that has no environment, with its `estimate` if it has one."""
        reason = why_finished(self.progress, self.requested, self.store.ending)
        if estimate:
            self.store.set_status("finished", reason=reason, estimate=estimate.model_dump())
            return
        reason = reason or _NO_RETURN
        if _NO_RETURN not in reason:
            reason += f"; {_NO_RETURN}"
        self.store.set_status("finished", reason=reason)

    def finish(self, evaluation: Evaluation, verdict: Verdict) -> None:
        """Record the run's end, with its final evaluation and verdict.

        The status is "stopped" if the run could not go on, as when no group passes the filter.
        Otherwise it is "finished".
        """
        stop_rule_reason = why_finished(self.progress, self.requested, self.store.ending)
        for notice in evaluation.notices.values():
            # An earlier evaluation may have had the same notice.
            if notice not in self._logged_notices.values():
                _log.warning("%s", notice)
        unscored = why_unscored(evaluation, self.config.evaluation)
        if unscored and not self.progress.best_under(self.config.yardstick):
            raise InputError(f"{unscored} Give one of those, and the same run is finished with it")
        stuck_reason = self.progress.stop_reason
        self.store.set_status(
            "stopped" if stuck_reason else "finished",
            reason=stuck_reason or stop_rule_reason,
            evaluation=evaluation.model_dump(),
            verdict=verdict.model_dump(),
        )

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """On a damaged file, go back to the last sound checkpoint instead of failing."""
        try:
            yield
        except DamagedFileError as error:
            iteration = self.store.progress.iteration if self.store.progress else -1
            if iteration > self._damaged_iteration:
                self._damaged_iteration = iteration
                self._damage_count = 0
            self._damage_count += 1
            if self._damage_count > self.config.faults.retries + 1:
                raise RunError(f"{error}, and remaking it did not help. Check the disk") from None
            _log.warning("%s.", error)
            self.workers.collectors.wait_for_early()
            self.workers.collectors.forget_early()
            if any(self.storage.damage(file) for file in self.data.files):
                self.data = self._restore_data(self.data)
                self.scorer.problems = self.data.evaluation
            self.store.settle()
            self._log_committed()
            self.store.recover()
            self.slow_down()

    @contextlib.contextmanager
    def attempt(self, flow_run_id: str | None) -> Iterator[None]:
        """Mark the run as running inside the `with` block, and record a failure or interruption.

        `flow_run_id` is that of the Prefect flow run that makes this attempt, if there is one.
        """
        self.store.set_status("running", flow_run_id=flow_run_id)
        self.clock = Clock()
        try:
            with self.logging_metrics():
                yield
        except BaseException as error:
            self.slow_down()
            with contextlib.suppress(Error):  # The disk may be what failed.
                if isinstance(error, StartingWeightsError):
                    self.store.set_status("failed", reason=str(error), start_refused=True)
                elif isinstance(error, Exception):
                    self.store.set_status("failed", reason=redacted(str(error) or repr(error)))
                else:
                    self.store.set_status("interrupted")
            raise

    @contextlib.contextmanager
    def logging_metrics(self) -> Iterator[None]:
        """Have the loggers open during the block, and leave nothing uncommitted or unlogged."""
        with contextlib.ExitStack() as stack:
            if not self._loggers.are_open:
                settings = self.requested.model_dump(mode="json")
                stack.enter_context(
                    self._loggers.opened(
                        self.storage.workspace(), settings, lambda: History(self.storage).metrics()
                    )
                )
            try:
                yield
            finally:
                self.store.settle()
                self._log_committed()

    def summary(self) -> Summary:
        """Read the run's summary from its journal."""
        self.store.settle()
        return History(self.storage).summary()
