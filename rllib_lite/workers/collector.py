"""A collector process: collects, merges and evaluates."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from rllib_lite.agents.base import Collector, Player
from rllib_lite.agents.chunks import KEYS_LEFT_OUT, KEYS_LEFT_OUT_NOTICE, info_columns
from rllib_lite.agents.evaluation import evaluation_episode, finished_episodes, play_to_the_end
from rllib_lite.agents.stand_ins import StandIn
from rllib_lite.base.seeds import derive_seed
from rllib_lite.data.arrow import is_compressed, join_compressed
from rllib_lite.data.batch import Batch
from rllib_lite.envs.factory import OneInstance
from rllib_lite.errors import FAILURES
from rllib_lite.policies.policy import seeded
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.checkpoints import read_weights
from rllib_lite.storage.layout import open_episodes_name, part_name
from rllib_lite.storage.records import Checkpoint, File, Part, RolloutStatistics
from rllib_lite.storage.state_files import PolicySpec
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.hardware import device_of, taking_turns, threads_of


class CollectorRole:
    """Keeps weights and environments warm, each tagged with the file that it equals."""

    def __init__(self, assignment: Assignment, rank: int, world_size: int) -> None:
        self._config, self._storage, self._rank = assignment.config, assignment.storage, rank
        factory, rollout = assignment.factory, assignment.config.rollout
        # With one environment to a process, evaluation borrows it: there may be no room for two.
        is_alone = rollout.envs == max(rollout.workers, 1)
        self._only = (
            OneInstance(factory.config, factory.source, factory.wrappers) if is_alone else None
        )
        self._factory, self._agent = self._only or factory, agent_for(self._config)
        self._judging = factory.for_evaluation
        self._agent.policies.warm_up(learns=False)
        is_large = self._agent.is_large
        self.threads = threads_of(assignment, "collector", world_size) if is_large else 1
        self._device = device_of(assignment) if is_large else "cpu"
        self._policy: nn.Module | None = None
        self._spec: PolicySpec = {}
        self._weights: File | None = None
        self._collector: Collector | None = None
        self._open_episodes: File | None = None
        self._evaluator: Player | None = None
        self._evaluator_is_for: tuple[int, StandIn | None] = (0, None)
        """Its number of slots, and what acts in them in the policy's place."""
        self._tables: dict[File, ProblemTable] = {}

    def collect(self, checkpoint: Checkpoint, round: int, problems: File | None) -> Part:
        """Play this rank's part of the next batch."""
        iteration = checkpoint.next_iteration
        policy = self._load(checkpoint.weights)
        with self._closing_on_failure(), taking_turns(self._device, policy):
            collector, restarted = self._collector_at(checkpoint, policy, problems)
            started = time.perf_counter()
            played = self._play(collector, checkpoint, round)
            seconds = time.perf_counter() - started
            batch = _scored(played)
            batches = {part_name(iteration, round, self._rank): batch}
            left_open = collector.save()
            if left_open is not None:
                batches[open_episodes_name(iteration, self._rank)] = left_open
            part, *rest = self._storage.each(
                lambda name: self._stored(name, batches[name]), batches
            )
            self._open_episodes = rest[0] if rest else None
        statistics = _statistics_of(batch, restarted, self._agent.monitor.counts(policy, played))
        notices = self._agent.monitor.notices(policy, played)
        if played.rows.get(("info", KEYS_LEFT_OUT), None) is not None:
            notices["info keys"] = KEYS_LEFT_OUT_NOTICE
        return Part(part, self._open_episodes, statistics, seconds, notices, self.threads)

    def collect_again(self, checkpoint: Checkpoint, round: int, problems: File | None) -> File:
        """Play this rank's part of an earlier batch, and write no file of any checkpoint."""
        policy = self._load(checkpoint.weights)
        with self._closing_on_failure(), taking_turns(self._device, policy):
            collector, _ = self._collector_at(checkpoint, policy, problems)
            batch = _scored(self._play(collector, checkpoint, round))
            self._close_collector()  # Its open episodes now equal no file.
        return self._stored(part_name(checkpoint.next_iteration, round, self._rank), batch)

    def _collector_at(
        self, checkpoint: Checkpoint, policy: nn.Module, problems: File | None
    ) -> tuple[Collector, int]:
        """A collector in the open episodes of `checkpoint`, and how many it could not restore."""
        saved = checkpoint.open_episodes[self._rank] if checkpoint.open_episodes else None
        if self._collector is not None and saved == self._open_episodes:
            return self._collector, 0
        self._close_collector()
        if self._only and self._judging:
            self._close_evaluator()
        table = self._table(problems)
        self._collector = self._agent.policies.collector(policy, self._factory, self._rank, table)
        open_episodes = Batch.read(self._storage.fetch(saved)) if saved else None
        return self._collector, self._collector.restore(open_episodes)

    def _play(self, collector: Collector, checkpoint: Checkpoint, round: int) -> Batch:
        iteration = checkpoint.next_iteration
        with seeded(derive_seed(self._config.seed, "model", iteration, round, self._rank)):
            return collector.collect(iteration, checkpoint.rounds + round)

    def merge(self, name: str, parts: Sequence[File]) -> File:
        paths = [*self._storage.each(self._storage.fetch, parts)]
        if is_compressed(paths[0]):
            return self._storage.write(name, partial(join_compressed, paths), flush=False)
        return self._stored(name, Batch.concat([Batch.read(path) for path in paths]))

    def evaluate(
        self,
        weights: File,
        numbers: Sequence[int],
        problems: File | None,
        stand_in: StandIn | None = None,
    ) -> dict[str, np.ndarray]:
        """Play the episodes or problems `numbers`. The outcome does not depend on the worker."""
        config, policy, table = self._config, self._load(weights), self._table(problems)
        samples = config.evaluation.samples
        slots = 1 if self._only else min(len(numbers) * samples, config.rollout.envs)
        episodes = (
            replace(evaluation_episode(config.seed, table, number), id=number * samples + sample)
            for number in numbers
            for sample in range(samples)
        )
        noise_key = derive_seed(config.seed, "evaluation sampling")
        with self._closing_on_failure(), taking_turns(self._device, policy):
            if self._only:
                self._close_collector()
                if self._judging:
                    self._only.close()
            if self._evaluator is None or self._evaluator_is_for != (slots, stand_in):
                self._close_evaluator()
                limit = config.evaluation.max_episode_steps
                factory = self._judging or self._factory
                self._evaluator = self._agent.policies.player(
                    policy, factory, slots, limit, stand_in
                )
                self._evaluator_is_for = (slots, stand_in)
            with seeded(derive_seed(config.seed, "model in evaluation", numbers[0])):
                greedy = config.evaluation.deterministic and samples == 1 and not stand_in
                return play_to_the_end(self._evaluator, episodes, None if greedy else noise_key)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            if self._only:
                closing.callback(self._only.close)
            closing.callback(self._close_collector)
            closing.callback(self._close_evaluator)

    def _stored(self, name: str, batch: Batch) -> File:
        write = partial(batch.write, compression=self._config.storage.compression)
        return self._storage.write(name, write, flush=False)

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
        collector, self._collector = self._collector, None
        if collector:
            collector.player.close()

    def _close_evaluator(self) -> None:
        player, self._evaluator = self._evaluator, None
        if player:
            player.close()

    def _table(self, problems: File | None) -> ProblemTable | None:
        if problems is None:
            return None
        if problems not in self._tables:
            self._tables[problems] = ProblemTable(self._storage.fetch(problems))
        return self._tables[problems]

    def _load(self, weights: File) -> nn.Module:
        if self._policy is not None and weights == self._weights:
            return self._policy
        state = read_weights(self._storage, weights)
        if self._policy is not None and state.spec == self._spec:
            self._policy.load_state_dict(state.weights)
        else:  # Another run's weights may be of another model.
            self._close_collector()
            self._close_evaluator()
            self._policy = None  # A device may have no room for two.
            self._policy = self._agent.policies.playing_policy(state, self._device)
            self._spec = state.spec
        self._weights = weights
        return self._policy


def _scored(batch: Batch) -> Batch:
    """`batch` less the episodes whose return is NaN."""
    is_unscored = batch.rows["episode_return"].isnan()
    return batch[~is_unscored] if is_unscored.any() else batch


def _statistics_of(batch: Batch, restarted: int, counts: dict[str, float]) -> RolloutStatistics:
    episodes = finished_episodes(batch)
    judged = episodes["success"][~np.isnan(episodes["success"])]
    return RolloutStatistics(
        steps=batch.num_steps,
        episodes=len(episodes["return"]),
        return_sum=episodes["return"].sum(),
        return_squares=np.square(episodes["return"], dtype=np.float64).sum(),
        rewarded_steps=np.count_nonzero(batch.steps["reward"].numpy()),
        length_sum=int(episodes["length"].sum()),
        judged=len(judged),
        successes=judged.sum(),
        info={
            name: (own.sum(), len(own))
            for name, values in info_columns(episodes).items()
            if len(own := values[np.isfinite(values)])
        },
        restarted=restarted,
        counts=counts,
    )
