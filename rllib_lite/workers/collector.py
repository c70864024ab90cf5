"""The collector role: it plays episodes for training and for evaluation, and merges batches.

A run has one collector or several, as `placement.py` decides. The stages in `pipeline/` call it
with references to files, and get references to files back.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from torch import nn

from rllib_lite.agents.base import Collector, Evaluator
from rllib_lite.agents.chunks import KEYS_LEFT_OUT, KEYS_LEFT_OUT_NOTICE, Chunk, info_columns
from rllib_lite.agents.collectors import share_of
from rllib_lite.agents.evaluation import evaluation_episode
from rllib_lite.agents.stand_ins import Others, Reference, StandIn
from rllib_lite.base.seeds import derive_seed
from rllib_lite.data.batch import Batch
from rllib_lite.envs.factory import OneInstance
from rllib_lite.errors import FAILURES
from rllib_lite.estimates.worker import Estimator
from rllib_lite.policies.policy import seeded
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.checkpoints import read_weights
from rllib_lite.storage.layout import open_episodes_name, part_name
from rllib_lite.storage.records import Checkpoint, File, Part, RolloutStatistics
from rllib_lite.storage.state_files import PolicySpec
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.batches import load_batch, merge_batches, store_batch
from rllib_lite.workers.hardware import device_of, end_turn, taking_turns, threads_of


class CollectorRole:
    """One collector. It keeps its policy and its environments between calls.

    Each is tagged with the file that it equals, and is loaded anew if a call names another file.
    """

    def __init__(self, assignment: Assignment, rank: int, world_size: int) -> None:
        self._config = assignment.config
        self._storage = assignment.storage
        self._rank = rank
        self._read_weights = partial(read_weights, self._storage)

        factory = assignment.factory
        # With one environment to a process, evaluation borrows it: there may be no room for two.
        self._single_env: OneInstance | None = None
        if assignment.has_single_env:
            self._single_env = OneInstance(factory.config, factory.source, factory.wrappers)
        self._factory = self._single_env or factory
        self._agent = agent_for(self._config)
        self._evaluation_factory = factory.for_evaluation
        """Makes the environment for evaluation, if that differs from the one for training."""

        self._agent.policies.warm_up(learns=False)
        self.threads = 1
        self._device = "cpu"
        if self._agent.is_large:
            self.threads = threads_of(assignment, "collector", world_size)
            self._device = device_of(assignment)
        self._has_own_gpu = self._config.rollout.gpus == "own"

        self._policy: nn.Module | None = None
        self._spec: PolicySpec = {}
        self._weights: File | None = None
        """The file that `_policy` equals."""
        self._collector: Collector | None = None
        self._open_episodes: File | None = None
        """The file that the unfinished episodes in `_collector` equal."""
        self._evaluator: Evaluator | None = None
        self._evaluator_built_for: tuple[int, StandIn | None] = (0, None)
        """The evaluator's number of environment slots, and what acts in the policy's place."""
        self._tables: dict[File, ProblemTable] = {}

    def collect(self, checkpoint: Checkpoint, round: int, problems: File | None) -> Part:
        """Play this rank's part of the next batch, and store it and the episodes left open.

        Args:
            checkpoint: The weights to play, and the unfinished episodes to continue.
            round: Counts the collections of this iteration. A filter may ask for several.
            problems: The data set to play, if the run has one.
        """
        iteration = checkpoint.next_iteration
        policy = self._load_policy(checkpoint.weights)
        with (
            self._closing_on_failure(),
            taking_turns(self._device, policy, stays=self._has_own_gpu),
        ):
            collector, restarted = self._collector_at(checkpoint, policy, problems)
            started = time.perf_counter()
            with seeded(self._model_seed(iteration, round)):
                played = collector.collect(
                    iteration, checkpoint.rounds + round, self._pool(checkpoint)
                )
            seconds = time.perf_counter() - started

            batch = _without_unscored(played)
            batches = {part_name(iteration, round, self._rank): batch}
            left_open = collector.save()
            if left_open is not None:
                batches[open_episodes_name(iteration, self._rank)] = left_open
            files = list(self._storage.each(lambda name: self._write(name, batches[name]), batches))
            self._open_episodes = None if left_open is None else files[1]

        counts = self._agent.monitor.counts(policy, played)
        statistics = _statistics_of(batch, collector.finished(batch), restarted, counts)
        notices = self._agent.monitor.notices(policy, played)
        if played.rows.get(("info", KEYS_LEFT_OUT), None) is not None:
            notices["info keys"] = KEYS_LEFT_OUT_NOTICE
        return Part(files[0], self._open_episodes, statistics, seconds, notices, self.threads)

    def collect_again(self, checkpoint: Checkpoint, round: int, problems: File | None) -> File:
        """Play this rank's part of an earlier batch as `collect` did, but store only that part."""
        iteration = checkpoint.next_iteration
        policy = self._load_policy(checkpoint.weights)
        with (
            self._closing_on_failure(),
            taking_turns(self._device, policy, stays=self._has_own_gpu),
        ):
            collector, _ = self._collector_at(checkpoint, policy, problems)
            with seeded(self._model_seed(iteration, round)):
                batch = collector.collect(
                    iteration, checkpoint.rounds + round, self._pool(checkpoint)
                )
            batch = _without_unscored(batch)
            self._close_collector()  # Its open episodes now equal no file.
        return self._write(part_name(iteration, round, self._rank), batch)

    def merge(self, name: str, parts: Sequence[File]) -> File:
        """Join the collectors' `parts` into one batch, and store it as `name`."""
        return merge_batches(self._storage, name, parts, self._config.storage.compression)

    def evaluate(
        self,
        weights: File,
        numbers: Sequence[int],
        problems: File | None,
        stand_in: StandIn | None = None,
        training_problems: int = 0,
        own_weights: File | None = None,
        opponents: Mapping[str, Reference] | None = None,
    ) -> Chunk:
        """Play evaluation episodes to their end. The outcome does not depend on the worker.

        The model stays on its device for the next episodes, until `end_evaluation`.

        Args:
            weights: The policy to play.
            numbers: Which episodes or problems to play, each `evaluation.samples` times.
            problems: The data set that `numbers` refer to, if there is one.
            stand_in: What acts in the policy's place, to play a reference.
            training_problems: How many problems the run trains on, if it has a data set.
            own_weights: The run's own weights, if `weights` are a reference's.
            opponents: Whom a competitive run is scored against.
        """
        config = self._config
        policy = self._load_policy(weights)
        table = self._table(problems)
        samples = config.evaluation.samples
        slots = 1 if self._single_env else min(len(numbers) * samples, config.rollout.envs)
        episodes = (
            replace(evaluation_episode(config.seed, table, number), id=number * samples + sample)
            for number in numbers
            for sample in range(samples)
        )
        is_greedy = config.evaluation.deterministic and samples == 1 and not stand_in
        noise_key = None if is_greedy else derive_seed(config.seed, "evaluation sampling")
        others = Others(self._read_weights, own_weights or weights, opponents or {})
        with self._closing_on_failure(), taking_turns(self._device, policy, stays=True):
            evaluator = self._evaluator_for(policy, slots, stand_in, training_problems)
            with seeded(derive_seed(config.seed, "model in evaluation", numbers[0])):
                return evaluator.play(episodes, noise_key, others)

    def end_evaluation(self) -> None:
        """Leave a shared GPU to the learner."""
        if not self._has_own_gpu:
            end_turn(self._device, self._policy)

    @cached_property
    def estimates(self) -> Estimator:
        """What scores a policy where there is a log, and no environment to evaluate it in."""
        policies = self._agent.policies
        return Estimator(
            self._config,
            self._storage,
            lambda weights: policies.stored_policy(self._read_weights(weights)),
        )

    def close(self) -> None:
        """Close all environments, even if closing one of them fails."""
        with contextlib.ExitStack() as closing:
            if self._single_env:
                closing.callback(self._single_env.close)
            closing.callback(self._close_collector)
            closing.callback(self._close_evaluator)

    def _pool(self, checkpoint: Checkpoint) -> Others:
        """The opponents with which the batch after `checkpoint` is collected."""
        pool = {
            str(iteration): Reference(weights.digest, weights)
            for iteration, weights in checkpoint.pool.items()
        }
        return Others(self._read_weights, checkpoint.weights, pool)

    def _model_seed(self, iteration: int, round: int) -> int:
        """The seed of whatever the model itself draws from torch during a collection."""
        return derive_seed(self._config.seed, "model", iteration, round, self._rank)

    def _collector_at(
        self, checkpoint: Checkpoint, policy: nn.Module, problems: File | None
    ) -> tuple[Collector, int]:
        """A collector in the open episodes of `checkpoint`, and how many it could not restore."""
        saved = checkpoint.open_episodes
        is_current = self._open_episodes in saved if saved else self._open_episodes is None
        if self._collector is not None and is_current:
            return self._collector, 0
        self._close_collector()
        if self._single_env:
            self._close_evaluator()
        table = self._table(problems)
        self._collector = self._agent.policies.collector(policy, self._factory, self._rank, table)
        open_episodes = None
        if saved:  # They may have been shared out among another number of collectors.
            own_envs = share_of(self._config.rollout.envs, self._config, self._rank)
            open_episodes = load_batch(self._storage, saved)[own_envs]
        restarted = self._collector.restore(open_episodes)
        return self._collector, restarted

    def _evaluator_for(
        self, policy: nn.Module, slots: int, stand_in: StandIn | None, training_problems: int
    ) -> Evaluator:
        """An evaluator with that many environment slots: the last one, if it was built alike."""
        if self._single_env:
            self._close_collector()
            if self._evaluation_factory:
                self._single_env.close()
        if self._evaluator is None or self._evaluator_built_for != (slots, stand_in):
            self._close_evaluator()
            limit = self._config.evaluation.max_episode_steps
            factory = self._evaluation_factory or self._factory
            self._evaluator = self._agent.policies.evaluator(
                policy, factory, slots, limit, stand_in, training_problems
            )
            self._evaluator_built_for = (slots, stand_in)
        return self._evaluator

    def _write(self, name: str, batch: Batch) -> File:
        return store_batch(self._storage, name, batch, self._config.storage.compression)

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """A failure leaves the environments in an unknown state, so a retry gets new ones."""
        try:
            yield
        except FAILURES:
            with contextlib.suppress(*FAILURES):
                self.close()
            raise

    def _close_collector(self) -> None:
        collector = self._collector
        self._collector = None
        if collector:
            collector.close()

    def _close_evaluator(self) -> None:
        evaluator = self._evaluator
        self._evaluator = None
        if evaluator:
            evaluator.close()

    def _table(self, problems: File | None) -> ProblemTable | None:
        if problems is None:
            return None
        if problems not in self._tables:
            self._tables[problems] = ProblemTable(self._storage.fetch(problems))
        return self._tables[problems]

    def _load_policy(self, weights: File) -> nn.Module:
        if self._policy is not None and weights == self._weights:
            return self._policy
        state = self._read_weights(weights)
        if self._policy is not None and state.spec == self._spec:
            self._policy.load_state_dict(state.weights)
        else:  # Another run's weights may be of another model.
            self._close_collector()
            self._close_evaluator()
            self._policy = None  # A device may have no room for two.
            self._policy = self._agent.policies.playing_policy(state, self._device, self._rank)
            self._spec = state.spec
        self._weights = weights
        return self._policy


def _without_unscored(batch: Batch) -> Batch:
    """`batch` less the episodes whose return is NaN."""
    is_unscored = batch.rows["episode_return"].isnan()
    return batch[~is_unscored] if is_unscored.any() else batch


def _statistics_of(
    batch: Batch, episodes: Chunk, restarted: int, counts: dict[str, float]
) -> RolloutStatistics:
    """Sums and counts, rather than means, so that those of several collectors can be added up.

    `episodes` has the results of those that have ended in `batch`.
    """
    successes = episodes["success"][~np.isnan(episodes["success"])]
    info_totals = {}
    for name, values in info_columns(episodes).items():
        finite = values[np.isfinite(values)]
        if len(finite):
            info_totals[name] = (finite.sum(), len(finite))
    return RolloutStatistics(
        steps=batch.num_steps,
        episodes=len(episodes["return"]),
        return_sum=episodes["return"].sum(),
        return_squares=np.square(episodes["return"], dtype=np.float64).sum(),
        rewarded_steps=np.count_nonzero(batch.steps["reward"].numpy()),
        length_sum=int(episodes["length"].sum()),
        judged=len(successes),
        successes=successes.sum(),
        info=info_totals,
        restarted=restarted,
        counts=counts,
    )
