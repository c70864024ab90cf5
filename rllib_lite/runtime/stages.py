"""The stages, as functions of files. Each runs once for its cache key.

A key is a digest of the stage's input files and of the settings that it reads. A result is used
again only if the journal has that key and the files that it names are intact.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from rllib_lite.errors import EnvError, InputError
from rllib_lite.runtime.crew import COLLECTOR, LEARNER
from rllib_lite.runtime.evaluating import Plan, score
from rllib_lite.runtime.files import batch_name
from rllib_lite.runtime.identity import fingerprint
from rllib_lite.runtime.records import (
    Checkpoint,
    Collected,
    Evaluation,
    File,
    Imagined,
    Persisted,
    Result,
    Selection,
    Tally,
    Trained,
)
from rllib_lite.runtime.run import Run

_log = logging.getLogger(__name__)
R = TypeVar("R", bound=Result)


def initialize(run: Run) -> Trained:
    """The first weights: random, or those of the run that this one starts from."""
    start = run.store.start
    key = _key(
        run,
        "initialize",
        ("seed", "env", "model", "algorithm", "dynamics"),
        [start] if start else [],
    )

    def make() -> Trained:
        return run.crew.first(LEARNER, "train_seconds", "initialize", start)

    return _once(run, Trained, key, 0, make)


def collect(run: Run, checkpoint: Checkpoint, round: int = 0) -> Collected:
    """Play the policy of `checkpoint`. Each collector leaves its rows in a scratch file."""
    iteration, problems = checkpoint.next_iteration, run.training_problems
    checkpoint = checkpoint.for_collectors()
    inputs = (*checkpoint.files, *([problems] if problems else []))
    settings = ("seed", "env", "rollout", "filter")
    key = _key(run, "collect", settings, inputs, checkpoint.rounds, round)

    # Scratch files go once an iteration is over, but a stored batch stands in for them.
    if before := run.store.recorded(Collected, key):
        stored = run.store.recorded(Persisted, _persist_key(run, before))
        if stored and all(map(run.files.intact, (stored.batch, *before.open_episodes))):
            return before

    def make() -> Collected:
        answers = run.crew.collect(checkpoint, round, problems)
        parts, open_episodes, tallies, seconds = zip(*answers, strict=True)
        if (tally := Tally.total(tallies)).excluded and not tally.episodes:
            raise EnvError("every episode's reward is None, NaN or infinite; return numbers")
        if tally.overflows and not tally.length_sum:
            raise InputError(
                "no episode could take a single turn within the context; shorten the prompts, "
                "or raise language.max_context"
            )
        return Collected(
            iteration=iteration,
            round=round,
            parts=parts,
            open_episodes=tuple(file for file in open_episodes if file),
            tally=tally,
            work_seconds=max(seconds),
        )

    return _once(run, Collected, key, iteration, make)


def persist(run: Run, collected: Collected) -> Persisted:
    """Join the collectors' parts into one durable batch."""
    name, parts = batch_name(collected.iteration, collected.round), collected.parts

    def make() -> Persisted:
        if len(parts) == 1:
            return Persisted(batch=run.files.keep(name, parts[0]))
        return Persisted(batch=run.crew.first(COLLECTOR, "collect_seconds", "merge", name, parts))

    return _once(run, Persisted, _persist_key(run, collected), collected.iteration, make)


def filter(run: Run, iteration: int, batches: Sequence[File]) -> Selection:
    """Choose the groups to train on, among those of all of the iteration's rounds so far."""

    def make() -> Selection:
        if run.config.filter is None:
            return Selection()
        return run.crew.first(LEARNER, "train_seconds", "select", iteration, batches)

    return _once(run, Selection, _key(run, "filter", ("filter",), batches), iteration, make)


def fit(run: Run, checkpoint: Checkpoint, batches: Sequence[File]) -> Trained:
    """Fit the dynamics of `checkpoint` to this iteration's `batches` and to earlier ones."""
    return _on_real_steps(run, "fit", Trained, checkpoint, batches)


def imagine(run: Run, checkpoint: Checkpoint, batches: Sequence[File]) -> Imagined:
    """Play the policy of `checkpoint` in its own dynamics."""
    return _on_real_steps(run, "imagine", Imagined, checkpoint, batches)


def _on_real_steps(
    run: Run, stage: str, kind: type[R], checkpoint: Checkpoint, batches: Sequence[File]
) -> R:
    real = [file for own in (*run.store.earlier_batches, batches) for file in own]
    key = _key(run, stage, ("seed", "dynamics"), (checkpoint.state, *real))

    def make() -> R:
        return run.crew.first(LEARNER, "train_seconds", stage, checkpoint, real)

    return _once(run, kind, key, checkpoint.next_iteration, make)


def train(
    run: Run, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
) -> Trained:
    """Update the state of `checkpoint` on the selected rows."""
    inputs = (checkpoint.state, *batches, *selection.files)
    key = _key(run, "train", ("seed", "iterations", "algorithm", "learner"), inputs)

    def make() -> Trained:
        trained, *others = run.crew.all(
            LEARNER, "train_seconds", "train", checkpoint, batches, selection
        )
        if others:
            run.crew.all(LEARNER, "train_seconds", "adopt", trained.state)
        return trained

    return _once(run, Trained, key, checkpoint.next_iteration, make)


def evaluate(run: Run, iteration: int, weights: File, episodes: int) -> Evaluation:
    """Score `weights` on the held-out problems, or on episodes whose seeds training never uses."""
    problems = run.store.data.evaluation
    key = _key(run, "evaluate", ("seed", "env", "evaluation"), [weights], episodes)
    plan = Plan.of(iteration, weights, episodes, problems)

    def make() -> Evaluation:
        evaluation = score(run.crew, run.files, plan, run.played.setdefault(key, {}))
        run.played.clear()
        return evaluation

    return _once(run, Evaluation, key, iteration, make)


def _key(run: Run, stage: str, settings: Sequence[str], inputs: Sequence[File], *more: int) -> str:
    values = [run.settings[name] for name in settings]
    return f"{stage}-{fingerprint(values, [file.digest for file in inputs], more)[:32]}"


def _persist_key(run: Run, collected: Collected) -> str:
    return _key(run, "persist", (), collected.parts)


def _once(run: Run, kind: type[R], key: str, iteration: int, make: Callable[[], R]) -> R:
    stage = key.partition("-")[0]
    if before := run.store.recorded(kind, key):
        damaged = [file for file in before.files if not run.files.intact(file)]
        if not damaged:
            return before
        if iteration > run.store.remade_until:
            _log.warning("%s. Running %s again.", run.files.damage(damaged[0]), stage)
    started = time.perf_counter()
    result = make().model_copy(update={"key": key, "seconds": time.perf_counter() - started})
    run.store.record(stage, iteration, result, wait=not run.quick)
    return result
