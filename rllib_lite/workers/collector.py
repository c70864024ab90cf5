"""A collector process: collects, merges and evaluates."""

import time
from collections.abc import Sequence

import numpy as np
from torch import nn

from rllib_lite.agents import agent_for
from rllib_lite.agents.base import Player
from rllib_lite.agents.collectors import Collector
from rllib_lite.agents.evaluation import evaluation_episode, finished_episodes, play_to_the_end
from rllib_lite.data.batch import Batch
from rllib_lite.policies.policy import seeded
from rllib_lite.problems.table import ProblemTable
from rllib_lite.seeds import derive_seed
from rllib_lite.storage.checkpoints import read_state
from rllib_lite.storage.layout import open_episodes_name, part_name
from rllib_lite.storage.records import Checkpoint, File, Part, Tally
from rllib_lite.workers.hardware import device_of, threads_of
from rllib_lite.workers.roles import Assignment


class CollectorRole:
    """Keeps weights and environments warm, each tagged with the file that it equals."""

    def __init__(self, assignment: Assignment, rank: int, world_size: int) -> None:
        self._config, self._storage = assignment.config, assignment.storage
        self._factory, self._rank = assignment.factory, rank
        self._agent = agent_for(self._config)
        self.threads = threads_of(assignment, world_size) if self._agent.is_large else 1
        self._device = device_of(assignment) if self._agent.is_large else "cpu"
        self._policy: nn.Module | None = None
        self._weights: File | None = None
        self._collector: Collector | None = None
        self._open_episodes: File | None = None
        self._evaluator: Player | None = None
        self._tables: dict[File, ProblemTable] = {}

    def collect(self, checkpoint: Checkpoint, round: int, problems: File | None) -> Part:
        """Play this rank's part of the next batch."""
        storage, rank, iteration = self._storage, self._rank, checkpoint.next_iteration
        policy = self._load(checkpoint.state)
        saved = checkpoint.open_episodes[rank] if checkpoint.open_episodes else None
        # Put back only on success: a failure leaves the environments in an unknown state.
        collector, self._collector = self._collector, None
        restarted = 0
        if collector is None or saved != self._open_episodes:
            if collector:
                collector.player.close()
            collector = self._agent.collector(policy, self._factory, rank, self._table(problems))
            restarted = collector.restore(Batch.read(storage.fetch(saved)) if saved else None)

        started = time.perf_counter()
        with seeded(derive_seed(self._config.seed, "model", iteration, round, rank)):
            batch = collector.collect(iteration, checkpoint.rounds + round)
        seconds = time.perf_counter() - started
        batch, excluded = _without_excluded(batch)
        part = storage.write(part_name(iteration, round, rank), batch.write, flush=False)
        if (left_open := collector.save()) is not None:
            name = open_episodes_name(iteration, rank)
            self._open_episodes = storage.write(name, left_open.write, flush=False)
        self._collector = collector
        tally = _tally(batch, restarted=restarted, excluded=excluded, **self._agent.tally(batch))
        return Part(part, self._open_episodes, tally, seconds)

    def merge(self, name: str, parts: Sequence[File]) -> File:
        batch = Batch.concat([Batch.read(self._storage.fetch(part)) for part in parts])
        return self._storage.write(name, batch.write, flush=False)

    def evaluate(
        self, weights: File, numbers: Sequence[int], problems: File | None
    ) -> dict[str, np.ndarray]:
        """Play the episodes or problems `numbers`. The outcome does not depend on the worker."""
        config, policy, table = self._config, self._load(weights), self._table(problems)
        lanes = min(len(numbers), config.rollout.envs)
        player, self._evaluator = self._evaluator, None
        if player is None or len(player.episodes) != lanes:
            if player:
                player.close()
            player = self._agent.player(policy, self._factory, lanes)
        episodes = (evaluation_episode(config.seed, table, number) for number in numbers)
        rng = np.random.default_rng(derive_seed(config.seed, "evaluation sampling", numbers[0]))
        with seeded(derive_seed(config.seed, "model in evaluation", numbers[0])):
            greedy = config.evaluation.deterministic
            results = play_to_the_end(player, episodes, None if greedy else rng)
        self._evaluator = player
        return results

    def close(self) -> None:
        for player in (self._collector and self._collector.player, self._evaluator):
            if player:
                player.close()

    def _table(self, problems: File | None) -> ProblemTable | None:
        if problems is None:
            return None
        if problems not in self._tables:
            self._tables[problems] = ProblemTable(self._storage.fetch(problems))
        return self._tables[problems]

    def _load(self, weights: File) -> nn.Module:
        if self._policy is None:
            policy: nn.Module = self._agent.stored_policy(read_state(self._storage, weights))
            self._policy = policy.to(self._device)
        elif weights != self._weights:
            self._policy.load_state_dict(read_state(self._storage, weights).weights)
        self._weights = weights
        return self._policy


def _without_excluded(batch: Batch) -> tuple[Batch, int]:
    """An episode that is excluded for its reward has the return NaN."""
    excluded = batch.rows["episode_return"].isnan()
    count = len(batch.rows["episode_id"][excluded].unique())
    return batch[~excluded] if count else batch, count


def _tally(batch: Batch, **more: float) -> Tally:
    episodes = finished_episodes(batch)
    judged = episodes["success"][~np.isnan(episodes["success"])]
    return Tally(
        steps=batch.num_steps,
        episodes=len(episodes["return"]),
        return_sum=episodes["return"].sum(),
        length_sum=int(episodes["length"].sum()),
        judged=len(judged),
        successes=judged.sum(),
        **more,
    )
