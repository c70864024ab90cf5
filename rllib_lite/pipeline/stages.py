"""The stages that every run has: initialize, collect, persist, filter, train and evaluate.

A stage is a plain function from files to files, whose first argument is the iteration
that it belongs to. It returns the `StageCache`'s result if there is one, and otherwise has workers
do the job through their `Handle`. `remake` repairs a damaged batch, and is not cached.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

from rllib_lite.agents.base import Agent
from rllib_lite.pipeline.cache import StageCache
from rllib_lite.pipeline.evaluation import Scorer
from rllib_lite.storage.held import copy_as, make_durable
from rllib_lite.storage.layout import batch_name, part_name
from rllib_lite.storage.records import (
    Checkpoint,
    Collected,
    Evaluation,
    File,
    Part,
    Persisted,
    Remade,
    Result,
    RolloutStatistics,
    RunInputs,
    Selection,
    Trained,
)
from rllib_lite.workers.handles import Handle

if TYPE_CHECKING:
    from rllib_lite.workers.collector import CollectorRole
    from rllib_lite.workers.learner import LearnerRole

P = ParamSpec("P")
R = TypeVar("R", bound=Result)


class StageCaller(Protocol):
    """A way to run a stage: `directly`, or as a Prefect task with retries."""

    def __call__(
        self,
        stage: Callable[Concatenate[int, P], R],
        iteration: int,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Call `stage` with `iteration` and the other arguments, and return its result."""


def directly(
    stage: Callable[Concatenate[int, P], R], iteration: int, /, *args: P.args, **kwargs: P.kwargs
) -> R:
    """The `StageCaller` that calls a stage as a plain function, with no task and no retries."""
    return stage(iteration, *args, **kwargs)


def initialize(
    iteration: int,
    cache: StageCache,
    learners: Handle[LearnerRole],
    inputs: RunInputs,
) -> Trained:
    """Make the first weights: random ones, or those that the run starts from with `--from`."""
    start = [inputs.start] if inputs.start else []
    key = cache.key("initialize", start, inputs.data.columns)
    make = partial(_new_state, learners, lambda learner: learner.initialize(inputs))
    return cache.once(Trained, key, iteration, make)


def _new_state(
    learners: Handle[LearnerRole], call: Callable[[LearnerRole], Trained | None]
) -> Trained:
    """Have all learners make a `call` that ends with a stored state, and return that."""
    results = learners.all(call)
    trained = results[0]
    assert trained is not None
    if None in results:  # Learners that each hold the whole model leave the writing to the first.
        learners.all(lambda learner: learner.adopt(trained.state))
    return trained


@dataclass(frozen=True)
class Collection:
    """A request to a collector for one round of rollouts.

    Requests compare by value, so the collect stage finds an equal one that was sent early, and
    waits for that instead of collecting twice.
    """

    checkpoint: Checkpoint
    round: int
    problems: File | None

    def __call__(self, collector: CollectorRole) -> Part:
        return collector.collect(self.checkpoint, self.round, self.problems)


def collect(
    iteration: int,
    cache: StageCache,
    collectors: Handle[CollectorRole],
    agent: Agent,
    checkpoint: Checkpoint,
    round: int,
    problems: File | None,
) -> Collected:
    """Play the policy of `checkpoint`. Each collector leaves its rollouts in a scratch file.

    Args:
        iteration: The iteration that the rollouts are for.
        cache: The run's stage cache.
        collectors: The workers that play.
        agent: The run's agent, whose monitor checks the rollout statistics.
        checkpoint: The weights to play with, and the episodes that are still open.
        round: Counts from 0. A filter may ask for several rounds in one iteration.
        problems: The training problems, if the run has a data set.
    """
    checkpoint = checkpoint.for_collectors()
    inputs = list(checkpoint.files)
    if problems:
        inputs.append(problems)
    key = cache.key("collect", inputs, checkpoint.rounds, round)
    cached = _already_persisted(cache, key) or cache.lookup(Collected, key, iteration)
    if cached:
        return cached

    started = time.perf_counter()
    parts = collectors.all(Collection(checkpoint, round, problems))
    notices = {subject: text for part in parts for subject, text in part.notices.items()}
    statistics = RolloutStatistics.total([part.statistics for part in parts])
    agent.monitor.check(statistics, notices)
    collected = Collected(
        iteration=iteration,
        round=round,
        parts=tuple(part.rows for part in parts),
        open_episodes=tuple(part.open_episodes for part in parts if part.open_episodes),
        statistics=statistics,
        notices=notices,
        resolved={"collector threads": parts[0].threads},
        work_seconds=max(part.seconds for part in parts),
    )
    return cache.record(key, iteration, collected, started)


def _already_persisted(cache: StageCache, key: str) -> Collected | None:
    """The collection under `key`, if the batch that was persisted from it is intact.

    Scratch files are deleted once an iteration is over, but the stored batch stands in for them.
    """
    collected = cache.recorded(Collected, key)
    if not collected:
        return None
    persisted = cache.recorded(Persisted, _persist_key(cache, collected))
    if not persisted:
        return None
    files = (persisted.batch, *collected.open_episodes)
    if any(cache.storage.damage(file) for file in files):
        return None
    return collected


def persist(
    iteration: int, cache: StageCache, collectors: Handle[CollectorRole], collected: Collected
) -> Persisted:
    """Join the collectors' parts into one batch, which the journal makes durable."""
    name = batch_name(iteration, collected.round)
    parts = collected.parts

    def make() -> Persisted:
        if len(parts) == 1:
            return Persisted(batch=copy_as(cache.storage, parts[0], name))
        return Persisted(batch=collectors.first(lambda collector: collector.merge(name, parts)))

    return cache.once(Persisted, _persist_key(cache, collected), iteration, make)


def _persist_key(cache: StageCache, collected: Collected) -> str:
    if collected.statistics.steps:
        return cache.key("persist", collected.parts)
    # All empty batches are alike, but each has a file of its own.
    return cache.key("persist", collected.parts, collected.iteration, collected.round)


def remake(
    iteration: int,
    cache: StageCache,
    collectors: Handle[CollectorRole],
    request: Collection,
    batch: File,
) -> Remade:
    """Collect a damaged `batch` again, and put it back if it comes out the same, byte for byte.

    Until then only scratch files are written, so no checkpoint is at risk.
    """
    parts = collectors.all(
        lambda collector: collector.collect_again(
            request.checkpoint, request.round, request.problems
        )
    )
    collected = parts[0]
    if len(parts) > 1:
        name = part_name(iteration, request.round, len(parts))
        collected = collectors.first(lambda collector: collector.merge(name, parts))
    if collected.digest != batch.digest:
        return Remade(batch=None)
    restored = copy_as(cache.storage, collected, batch.path)
    make_durable(cache.storage, [restored])
    return Remade(batch=batch)


def filter(
    iteration: int,
    cache: StageCache,
    learners: Handle[LearnerRole],
    batches: Sequence[File],
    keeps_all: bool,
) -> Selection:
    """Choose the groups to train on, among the `batches` of the iteration's rounds so far.

    `keeps_all` is true for a run without a filter, and saves the call to a learner.
    """

    def make() -> Selection:
        if keeps_all:
            return Selection()
        return learners.first(lambda learner: learner.select(iteration, batches))

    return cache.once(Selection, cache.key("filter", batches), iteration, make)


def train(
    iteration: int,
    cache: StageCache,
    learners: Handle[LearnerRole],
    checkpoint: Checkpoint,
    batches: Sequence[File],
    selection: Selection,
    iterations: int,
) -> Trained:
    """Update the state of `checkpoint` on the part of `batches` that `selection` keeps.

    `iterations` is the run's planned length, which the schedules span.
    """
    inputs = (*_learner_inputs(checkpoint), *batches, *selection.files)
    key = cache.key("train", inputs, iterations, checkpoint.first_batch)

    def make() -> Trained:
        _catch_up(learners, checkpoint)
        return _new_state(learners, lambda learner: learner.train(checkpoint, batches, selection))

    return cache.once(Trained, key, iteration, make)


def save_learner(
    iteration: int, cache: StageCache, learners: Handle[LearnerRole], checkpoint: Checkpoint
) -> Trained:
    """Write the learner's state of a `checkpoint` that so far only says how to rebuild it."""
    key = cache.key("save_learner", _learner_inputs(checkpoint))

    def make() -> Trained:
        _catch_up(learners, checkpoint)
        return _new_state(learners, lambda learner: learner.save_learner(checkpoint))

    return cache.once(Trained, key, iteration, make)


def _catch_up(learners: Handle[LearnerRole], checkpoint: Checkpoint) -> None:
    """Have new learners rebuild the state that `checkpoint` lacks, an update at a time."""
    is_there = checkpoint.rebuild is None
    while not is_there:
        is_there = all(learners.all(lambda learner: learner.catch_up(checkpoint)))


def _learner_inputs(checkpoint: Checkpoint) -> tuple[File, ...]:
    """The files from which a new learner gets the state of `checkpoint`."""
    return checkpoint.state + (checkpoint.rebuild.files if checkpoint.rebuild else ())


def evaluate(
    iteration: int, cache: StageCache, scorer: Scorer, weights: File, episodes: int
) -> Evaluation:
    """Score `weights` on the held-out problems, or on episodes whose seeds training never uses."""
    plan = scorer.plan(iteration, weights, episodes)
    key = cache.key("evaluate", [weights], episodes, scorer.rules, *plan.opponent_digests)
    return cache.once(Evaluation, key, iteration, lambda: scorer.score(plan))
