"""The stages that every run has, as functions of files. Each runs once for its cache key."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

from rllib_lite.agents.base import Agent
from rllib_lite.pipeline.cache import StageCache
from rllib_lite.pipeline.evaluation import Scorer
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
    ) -> R: ...


def directly(
    stage: Callable[Concatenate[int, P], R], iteration: int, /, *args: P.args, **kwargs: P.kwargs
) -> R:
    return stage(iteration, *args, **kwargs)


def initialize(
    iteration: int,
    cache: StageCache,
    learners: Handle[LearnerRole],
    inputs: RunInputs,
) -> Trained:
    """The first weights: random, or those of the run that this one starts from."""
    start = [inputs.start] if inputs.start else []
    key = cache.key("initialize", start, inputs.data.columns)
    return cache.once(
        Trained,
        key,
        iteration,
        lambda: learners.first(lambda learner: learner.initialize(inputs)),
    )


@dataclass(frozen=True)
class Collection:
    """The call that collects a round. It compares by value, so one sent early is found again."""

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
    """Play the policy of `checkpoint`. Each collector leaves its rows in a scratch file."""
    checkpoint = checkpoint.for_collectors()
    inputs = (*checkpoint.files, *([problems] if problems else []))
    key = cache.key("collect", inputs, checkpoint.rounds, round)

    # Scratch files go once an iteration is over, but a stored batch stands in for them.
    if before := cache.recorded(Collected, key):
        stored = cache.recorded(Persisted, cache.key("persist", before.parts))
        if stored and not any(map(cache.storage.damage, (stored.batch, *before.open_episodes))):
            return before

    def make() -> Collected:
        parts = collectors.all(Collection(checkpoint, round, problems))
        notices = {subject: text for part in parts for subject, text in part.notices.items()}
        agent.monitor.check(
            statistics := RolloutStatistics.total([part.statistics for part in parts]), notices
        )
        return Collected(
            iteration=iteration,
            round=round,
            parts=tuple(part.rows for part in parts),
            open_episodes=tuple(part.open_episodes for part in parts if part.open_episodes),
            statistics=statistics,
            notices=notices,
            resolved={"collector threads": parts[0].threads},
            work_seconds=max(part.seconds for part in parts),
        )

    return cache.once(Collected, key, iteration, make)


def persist(
    iteration: int, cache: StageCache, collectors: Handle[CollectorRole], collected: Collected
) -> Persisted:
    """Join the collectors' parts into one durable batch."""
    name, parts = batch_name(iteration, collected.round), collected.parts

    def make() -> Persisted:
        if len(parts) == 1:
            return Persisted(batch=cache.storage.copy(parts[0], name))
        return Persisted(batch=collectors.first(lambda collector: collector.merge(name, parts)))

    return cache.once(Persisted, cache.key("persist", parts), iteration, make)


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
    cache.storage.make_durable([cache.storage.copy(collected, batch.path)])
    return Remade(batch=batch)


def filter(
    iteration: int,
    cache: StageCache,
    learners: Handle[LearnerRole],
    batches: Sequence[File],
    keeps_all: bool,
) -> Selection:
    """Choose the groups to train on, among those of all of the iteration's rounds so far."""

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
    """Update the state of `checkpoint` on the selected rows. Schedules span `iterations`."""
    inputs = (*checkpoint.state, *batches, *selection.files)
    key = cache.key("train", inputs, iterations, checkpoint.first_batch)

    def make() -> Trained:
        trained, *others = learners.all(lambda own: own.train(checkpoint, batches, selection))
        assert trained is not None
        if others:
            learners.all(lambda learner: learner.adopt(trained.files))
        return trained

    return cache.once(Trained, key, iteration, make)


def evaluate(
    iteration: int, cache: StageCache, scorer: Scorer, weights: File, episodes: int
) -> Evaluation:
    """Score `weights` on the held-out problems, or on episodes whose seeds training never uses."""
    key = cache.key("evaluate", [weights], episodes, scorer.rules)
    plan = scorer.plan(iteration, weights, episodes)
    return cache.once(Evaluation, key, iteration, lambda: scorer.score(plan))
