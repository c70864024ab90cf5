"""A run in progress: the parts that its stages are handed, and where it stands."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rllib_lite.config import Config
from rllib_lite.errors import DamagedFileError, Error, InputError, RunError, StartingWeightsError
from rllib_lite.errors.redaction import redacted
from rllib_lite.loggers import Loggers
from rllib_lite.pipeline.cache import StageCache
from rllib_lite.pipeline.clock import Clock
from rllib_lite.pipeline.evaluation import Scorer
from rllib_lite.pipeline.identity import identity_of
from rllib_lite.pipeline.outcome import Outcome, evaluation_metrics, metrics_of, progress_after
from rllib_lite.pipeline.steering import config_at
from rllib_lite.pipeline.stopping import has_iterations_left, why_finished, why_unscored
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
    RunData,
    RunInputs,
    Summary,
    Trained,
    Verdict,
)
from rllib_lite.storage.store import RunStore
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.provisioning import Workers

_log = logging.getLogger(__name__)

QUICK_SECONDS = 3.0
"""A Prefect task for each stage costs up to 0.12 s an iteration, which is to stay under 5%."""
_NO_RETURN = "it has no environment to be evaluated on, and so no return"
_RESTARTED = (
    "{} cannot be restored: replaying an open episode from its seed and actions led elsewhere. "
    "Fresh episodes were started, so this run will not end on the weights of an undisturbed one. "
    "metrics.jsonl counts them as restarted_episodes."
)


class Run:
    """A user's own iteration reads `config` and `checkpoint`, and calls `path`."""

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
        """`code` is a digest of the user's code as it is now. `user_files` adds their files.

        `restore_data` copies the user's data into the run again, if the copy is damaged.
        """
        self._restore_data = restore_data
        self.user_files = user_files
        self.config, self.store, self.storage = config, store, store.storage
        self.requested, self._code = config, code
        """`config` differs from it while iterations from before a change are remade."""
        self.workers, self.inputs, self.data = workers, inputs, inputs.data
        self.agent, self.clock = agent_for(config), Clock()
        self.cache = StageCache(store, identity_of(config, self.data.digests, code))
        self.scorer = Scorer(
            workers.evaluators,
            store.storage,
            self.data.evaluation,
            config,
            inputs.judged_with,
        )
        self.listeners: list[Callable[[Metrics], None]] = []
        """Each is told of every iteration that counts."""
        self._loggers = loggers
        self._said: Notices = {}
        self._setbacks = (-1, 0)
        """The furthest iteration at which damage was met, and how often it was met since."""

    @property
    def progress(self) -> Progress:
        assert self.store.progress is not None
        return self.store.progress

    @property
    def checkpoint(self) -> Checkpoint:
        """The last one, from which the next iteration goes on."""
        return self.progress.checkpoint

    def path(self, file: File) -> Path:
        """A local path of a stage's file. For a run in a bucket, open it soon: it is a copy."""
        return self.storage.local_path(file)

    @property
    def iteration(self) -> int:
        """How many iterations are done."""
        return self.store.progress.iteration if self.store.progress else 0

    @property
    def has_iterations_left(self) -> bool:
        return has_iterations_left(self.store.progress, self.requested, self.store.ending)

    @property
    def is_over(self) -> bool:
        ended = self.store.status["status"] in ("finished", "stopped")
        return ended and not self.has_iterations_left

    @property
    def is_quick(self) -> bool:
        """Whether the next iteration can go into a block, judging by the last."""
        return not self.cache.waits_for_disk and self.has_iterations_left

    def follow_steering(self) -> None:
        """Take on the settings of the next iteration's time."""
        config = config_at(self.iteration + 1, self.requested, self.inputs.steering)
        if config is not self.config and config != self.config:
            self.config = config
            self.cache = StageCache(self.store, identity_of(config, self.data.digests, self._code))
            self.workers.reconfigure(config)

    def slow_down(self) -> None:
        """Have the next iteration run as separate tasks, each with its retries."""
        self.cache.waits_for_disk = True

    @property
    def training_problems(self) -> File | None:
        return self.data.training.file if self.data.training else None

    def next_checkpoint(
        self, collected: Sequence[Collected], trained: Trained | None = None
    ) -> Checkpoint:
        """The checkpoint after this iteration. Until it is `trained`, that has the old weights."""
        last = self.checkpoint
        behind = None
        if self.config.rollout.overlap:  # A copy, so that it outlasts the pruning of `last`.
            behind = last.weights.model_copy(update={"path": behind_name(last.next_iteration)})
            if self.storage.damage(behind):
                self.storage.write(behind.path, self.storage.read(last.weights), flush=False)
        checkpoint = last.after(collected, behind=behind)
        return checkpoint.with_state(trained) if trained else checkpoint

    def begin(self, trained: Trained, evaluation: Evaluation | None) -> None:
        """The evaluation is the curve's starting point, and no candidate for the best."""
        first = Checkpoint(
            iteration=0,
            weights=trained.weights,
            learner=trained.learner,
            weights_digest=trained.weights_digest,
        )
        progress = Progress(checkpoint=first, resolved=self._resolve(trained.resolved))
        if evaluation:
            start = {f"start_{name}": own for name, own in evaluation_metrics(evaluation).items()}
            progress = progress.model_copy(update={"start": start})
            self._say_of(evaluation)
        self.store.commit(progress)

    def commit(self, outcome: Outcome, evaluation: Evaluation | None) -> None:
        """Make an iteration count."""
        before, trained, statistics = self.progress, outcome.trained, outcome.statistics
        checkpoint = self.next_checkpoint(outcome.collected, trained)
        seconds = self.clock.lap()
        after = progress_after(
            before, checkpoint, outcome, evaluation, statistics, seconds, self.config
        )
        monitor = self.agent.monitor.review(before.monitor, statistics, trained)
        of_collectors = outcome.collected[-1].resolved if outcome.collected else {}
        resolved = self._resolve(of_collectors | trained.resolved)
        after = after.model_copy(update={"monitor": monitor, "resolved": resolved})
        metrics = metrics_of(
            after, outcome, evaluation, statistics, seconds, self.agent.monitor.metrics(statistics)
        )
        metrics |= before.start
        self.store.commit(after, metrics)
        self._loggers.log(metrics)
        self.cache.waits_for_disk = sum(outcome.seconds.values()) >= QUICK_SECONDS
        for result in (*outcome.collected, trained):
            self.say(result.notices)
        if evaluation:
            self._say_of(evaluation)
        if evaluation and (why := why_unscored(evaluation, self.config.evaluation)):
            self.say({"unscored": why})
        if statistics.restarted:
            env = self.config.env
            wrapped = f", in the wrappers {', '.join(own.id for own in env.wrappers)},"
            self.say({"restarted": _RESTARTED.format(env.id + wrapped * bool(env.wrappers))})
        for listener in self.listeners:
            listener(metrics)
        _log.info(
            "iteration %d done",
            after.iteration,
            extra={"metrics": metrics, "run": self.storage.root.name},
        )

    def say(self, notices: Notices) -> None:
        for subject, notice in notices.items():
            if subject not in self._said:
                _log.warning("%s", redacted(notice))
                self._said[subject] = notice

    def _say_of(self, evaluation: Evaluation) -> None:
        self.say({f"evaluation: {about}": text for about, text in evaluation.notices.items()})

    def _resolve(self, now: Resolved) -> Resolved:
        """Keep what the workers resolved for any that replace them, and say what has changed."""
        before = self.workers.resolved
        if changes := [
            f"{name} was {before[name]}, now {value}"
            for name, value in now.items()
            if before.get(name, value) != value
        ]:
            _log.warning(
                "The run goes on in another way than it began: %s. That alters rounding, so it "
                "will not end on the weights of an undisturbed one.",
                "; ".join(changes),
            )
        self.workers.resolved = before | now
        return self.workers.resolved

    def finish(self, evaluation: Evaluation | None, verdict: Verdict | None = None) -> None:
        early = why_finished(self.progress, self.requested, self.store.ending)
        if evaluation is None:
            reason = early or _NO_RETURN
            if _NO_RETURN not in reason:
                reason += f"; {_NO_RETURN}"
            self.store.set_status("finished", reason=reason)
            return
        for notice in evaluation.notices.values():
            if notice not in self._said.values():  # An earlier evaluation may have had the same.
                _log.warning("%s", notice)
        settings = self.config.evaluation
        unscored = why_unscored(evaluation, settings)
        if unscored and not self.progress.best_under(settings.yardstick):
            raise InputError(f"{unscored} Give one of those, and the same run is finished with it")
        stuck = self.progress.stop_reason
        self.store.set_status(
            "stopped" if stuck else "finished",
            reason=stuck or early,
            evaluation=evaluation.model_dump(),
            verdict=verdict.model_dump() if verdict else {},
        )

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """On a damaged file, go back to the last sound checkpoint instead of failing."""
        try:
            yield
        except DamagedFileError as error:
            at = self.store.progress.iteration if self.store.progress else -1
            furthest, count = self._setbacks
            self._setbacks = (at, 1) if at > furthest else (furthest, count + 1)
            if self._setbacks[1] > self.config.faults.retries + 1:
                raise RunError(f"{error}, and remaking it did not help. Check the disk") from None
            _log.warning("%s.", error)
            self.workers.collectors.wait_for_early()
            self.workers.collectors.forget_early()
            if any(map(self.storage.damage, self.data.files)):
                self.data = self._restore_data(self.data)
                self.scorer.problems = self.data.evaluation
            self.store.recover()
            self.slow_down()

    @contextlib.contextmanager
    def attempt(self, flow_run_id: str | None) -> Iterator[None]:
        """Record that the run is going on, and how it ends if it does not finish."""
        self.store.set_status("running", flow_run_id=flow_run_id)
        self.clock = Clock()
        self.slow_down()
        try:
            settings = self.requested.model_dump(mode="json")
            with self._loggers.opened(
                self.storage.workspace(), settings, lambda: History(self.storage).metrics()
            ):
                yield
        except BaseException as error:
            with contextlib.suppress(Error):  # The disk may be what failed.
                if isinstance(error, StartingWeightsError):
                    self.store.set_status("failed", reason=str(error), start_refused=True)
                elif isinstance(error, Exception):
                    self.store.set_status("failed", reason=redacted(str(error) or repr(error)))
                else:
                    self.store.set_status("interrupted")
            raise

    def summary(self) -> Summary:
        return History(self.storage).summary()
