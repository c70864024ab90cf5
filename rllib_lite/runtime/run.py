"""A run in progress: its settings, its directory, its workers and its bookkeeping."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import DamagedFileError, Error, RunError
from rllib_lite.loggers import Loggers
from rllib_lite.runtime.crew import Crew
from rllib_lite.runtime.evaluating import Played
from rllib_lite.runtime.files import behind_name
from rllib_lite.runtime.history import History
from rllib_lite.runtime.identity import default_run_dir, settings_of
from rllib_lite.runtime.outcome import RECENT_SPREADS, Outcome, advance, has_collapsed, metrics_of
from rllib_lite.runtime.records import (
    Checkpoint,
    Collected,
    Evaluation,
    File,
    Progress,
    Summary,
    Tally,
    Trained,
)
from rllib_lite.runtime.store import RunStore
from rllib_lite.runtime.trial import find_environment, try_episode, try_model

_log = logging.getLogger(__name__)
_open_run: ContextVar[Run | None] = ContextVar("open_run", default=None)
PathLike = str | os.PathLike[str]

QUICK_SECONDS = 3.0
"""A Prefect task for each stage costs up to 0.12 s an iteration, which is to stay under 5%."""


class Run:
    """A user's own iteration reads `config` and `checkpoint`, and calls `path`."""

    def __init__(
        self, config: Config, store: RunStore, factory: EnvFactory, loggers: Loggers
    ) -> None:
        self._loggers = loggers
        self.config, self.settings = config, settings_of(config, store.data.digests)
        self.store, self.files = store, store.files
        self.crew = Crew(config, store.files, factory)
        self.quick = False
        """Whether the next iteration can go into a block."""
        self.played: dict[str, Played] = {}
        """What an unfinished evaluation has played so far, by its cache key."""
        self._clock: float | None = None
        self._warned_of_restart = False
        self._setbacks = (-1, 0)

    @property
    def progress(self) -> Progress:
        assert self.store.progress is not None
        return self.store.progress

    @property
    def checkpoint(self) -> Checkpoint:
        """The last one, from which the next iteration goes on."""
        return self.progress.checkpoint

    def path(self, file: File) -> Path:
        """Where a stage's file lies."""
        return self.files.root / file.path

    @property
    def has_iterations_left(self) -> bool:
        progress = self.store.progress
        return not progress or (
            progress.iteration < self.config.iterations and not progress.stop_reason
        )

    @property
    def is_over(self) -> bool:
        """Whether an earlier process has left nothing to do."""
        ended = self.store.last_status["status"] in ("finished", "stopped")
        return ended and not self.has_iterations_left

    def evaluates_after(self, iteration: int) -> bool:
        every = self.config.evaluation.every
        return every is not None and iteration % every == 0

    @property
    def training_problems(self) -> File | None:
        return problems.file if (problems := self.store.data.training) else None

    @property
    def final_episodes(self) -> int:
        problems = self.store.data.evaluation
        return problems.count if problems else self.config.evaluation.final_episodes

    def start_clock(self) -> None:
        """`train_seconds` runs from the first collection on."""
        self._clock = self._clock or time.perf_counter()

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        self.crew.catch_up()  # That is training's time.
        started = time.perf_counter()
        try:
            yield
        finally:
            if self._clock:
                self._clock += time.perf_counter() - started

    def begin(self, trained: Trained) -> None:
        first = Checkpoint(iteration=0, state=trained.state, weights_digest=trained.weights_digest)
        self.store.commit(Progress(checkpoint=first))

    def collect_ahead(self, collected: Sequence[Collected], **changes: object) -> None:
        """Have the collectors begin on the next batch, as soon as its weights are known.

        Nothing is recorded. The next collect stage makes the same call, and finds it under way.
        """
        following = collected[-1].iteration + 1
        # Collecting again would write over the files of a stage that is recorded.
        if following <= self.config.iterations and not self.store.has_recorded(following):
            checkpoint = self._next_checkpoint(collected, **changes).for_collectors()
            self.crew.collect_ahead(checkpoint, 0, self.training_problems)

    def _next_checkpoint(self, collected: Sequence[Collected], **changes: object) -> Checkpoint:
        last, behind = self.checkpoint, None
        if self.config.rollout.overlap:  # A copy, so that it outlasts the pruning of `last`.
            behind = last.state.model_copy(update={"path": behind_name(last.next_iteration)})
            if not self.files.intact(behind):
                self.files.write(behind.path, self.files.read(last.state), flush=False)
        return last.after(collected, behind=behind, **changes)

    def commit(self, outcome: Outcome, evaluation: Evaluation | None) -> None:
        """Make an iteration count."""
        trained = outcome.trained
        checkpoint = self._next_checkpoint(
            outcome.collected, state=trained.state, weights_digest=trained.weights_digest
        )
        now = time.perf_counter()
        tally = Tally.total([collected.tally for collected in outcome.collected])
        seconds = now - (self._clock or now)
        progress = advance(
            self.progress, checkpoint, outcome, evaluation, tally, seconds, self.config
        )
        metrics = metrics_of(progress, outcome, evaluation, tally, seconds)
        collapses = has_collapsed(progress) and not has_collapsed(self.progress)
        self.store.commit(progress, metrics)
        self._loggers.log(metrics, progress.env_steps)
        if collapses and self.config.rollout.group_size > 1:
            _log.warning(
                "The spread of returns within groups has collapsed: for %d iterations it has been "
                "at most a tenth of its highest, %.3g. Groups that tie teach nothing. Unless the "
                "task is solved, raise language.temperature or language.kl_coef, or change the "
                "problems' difficulty.",
                RECENT_SPREADS,
                progress.spreads[0],
            )
        self._clock = now
        self.quick = sum(outcome.seconds.values()) < QUICK_SECONDS
        if tally.restarted and not self._warned_of_restart:
            self._warned_of_restart = True
            _log.warning(
                "%s cannot be restored: replaying an open episode from its seed and actions led "
                "elsewhere. Fresh episodes were started, so this run will not end on the weights "
                "of an undisturbed one. metrics.jsonl counts them as restarted_episodes.",
                self.config.env.id,
            )
        _log.info("iteration %d done", progress.iteration, extra={"metrics": metrics})

    @contextlib.contextmanager
    def mending(self) -> Iterator[None]:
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
            self.crew.drop_ahead()
            self.store.recover()
            self.quick = False

    def finish(self, evaluation: Evaluation) -> None:
        reason = self.progress.stop_reason
        self.store.set_status(
            "stopped" if reason else "finished", reason=reason, evaluation=evaluation.model_dump()
        )

    @contextlib.contextmanager
    def attempt(self, flow_run_id: str | None) -> Iterator[None]:
        """Record that the run is going on, and how it ends if it does not finish."""
        self.store.set_status("running", flow_run_id=flow_run_id)
        self.quick, self._clock = False, None
        try:
            with self._loggers.opened(self.files.root):
                yield
        except BaseException as error:
            with contextlib.suppress(Error):  # The disk may be what failed.
                if isinstance(error, Exception):
                    self.store.set_status("failed", reason=str(error) or repr(error))
                else:
                    self.store.set_status("interrupted")
            raise

    def summary(self) -> Summary:
        return History(self.files.root).summary()


@contextlib.contextmanager
def open_run(
    config: Config,
    run_dir: PathLike | None = None,
    from_run: PathLike | None = None,
    *,
    own_data: bool = False,
) -> Iterator[Run]:
    """Own the run directory, and release the cluster at the end whatever happens.

    Inside another `open_run` of the same directory it gives the same run. A caller can thus be
    refused, and hold the lock, before anything slow is started for the flow.
    """
    origin = Path(from_run) if from_run else None
    run = _open_run.get()
    if (
        run
        and run.config == config
        and run.files.root == Path(run_dir or run.files.root).absolute()
    ):
        yield run
        return
    root = Path(run_dir or default_run_dir(config, origin)).absolute()
    factory, loggers = find_environment(config), Loggers(config.loggers)
    try_model(config, factory)
    vet = partial(try_episode, config, factory)
    with RunStore.open(root, config, origin, vet, own_data) as store:
        run = Run(config, store, factory, loggers)
        token = _open_run.set(run)
        try:
            yield run
        finally:
            _open_run.reset(token)
            run.crew.release()
