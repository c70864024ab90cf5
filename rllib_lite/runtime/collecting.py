"""A collector process: collects, merges and evaluates."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import rllib_lite.data.arrow  # noqa: F401 - slow, so while the other processes start
from rllib_lite.algorithms.learner import section
from rllib_lite.data.batch import Batch
from rllib_lite.data.groups import Groups
from rllib_lite.policies.building import policy_from
from rllib_lite.policies.policy import seeded
from rllib_lite.problems.table import ProblemTable
from rllib_lite.rollout.collectors import Collector, make_collector, make_player
from rllib_lite.rollout.evaluation import evaluation_episode, finished_episodes, play_to_the_end
from rllib_lite.rollout.player import Player
from rllib_lite.runtime.checkpoints import read_state
from rllib_lite.runtime.files import open_episodes_name, part_name
from rllib_lite.runtime.hardware import device_of, threads_of
from rllib_lite.runtime.records import Checkpoint, File, Tally
from rllib_lite.runtime.roles import Assignment
from rllib_lite.seeds import derive_seed


class CollectorRole:
    """Keeps weights and environments warm, each tagged with the file that it equals."""

    def __init__(self, assignment: Assignment, rank: int, world_size: int) -> None:
        self._config, self._files = assignment.config, assignment.files
        self._factory, self._rank = assignment.factory, rank
        # A small network steps fastest on one thread of a CPU.
        large = self._config.language
        self.threads = threads_of(assignment, world_size) if large else 1
        self._device = device_of(assignment) if large else "cpu"
        self._policy: Any = None
        self._weights: File | None = None
        self._collector: Collector | None = None
        self._open_episodes: File | None = None
        self._evaluator: Player | None = None
        self._tables: dict[File, ProblemTable] = {}

    def collect(
        self, checkpoint: Checkpoint, round: int, problems: File | None
    ) -> tuple[File, File | None, Tally, float]:
        """This rank's part of the next batch, the episodes left open, and the time it played."""
        files, rank, iteration = self._files, self._rank, checkpoint.next_iteration
        policy = self._load(checkpoint.state)
        saved = checkpoint.open_episodes[rank] if checkpoint.open_episodes else None
        # Put back only on success: a failure leaves the environments in an unknown state.
        collector, self._collector = self._collector, None
        restarted = 0
        if collector is None or saved != self._open_episodes:
            if collector:
                collector.player.close()
            collector = make_collector(
                self._config, policy, self._factory, rank, self._table(problems)
            )
            restarted = collector.restore(Batch.read(files.verified(saved)) if saved else None)

        started = time.perf_counter()
        with seeded(derive_seed(self._config.seed, "model", iteration, round, rank)):
            batch = collector.collect(iteration, checkpoint.rounds + round)
        seconds = time.perf_counter() - started
        batch, excluded = _without_excluded(batch)
        part = files.write(part_name(iteration, round, rank), batch.write, flush=False)
        if (left_open := collector.save()) is not None:
            name = open_episodes_name(iteration, rank)
            self._open_episodes = files.write(name, left_open.write, flush=False)
        self._collector = collector
        return part, self._open_episodes, _tally(batch, restarted, excluded), seconds

    def merge(self, name: str, parts: Sequence[File]) -> File:
        batch = Batch.concat([Batch.read(self._files.verified(part)) for part in parts])
        return self._files.write(name, batch.write, flush=False)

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
            player = make_player(config, policy, self._factory, lanes)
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
            self._tables[problems] = ProblemTable(self._files.verified(problems))
        return self._tables[problems]

    def _load(self, weights: File) -> Any:
        if self._policy is None or weights != self._weights:
            state, blueprint = read_state(self._files, weights)
            self._policy = self._policy or policy_from(blueprint).to(self._device)
            self._policy.load_state_dict(section(state, "policy"))
            self._weights = weights
        return self._policy


def _without_excluded(batch: Batch) -> tuple[Batch, int]:
    """An episode that is excluded for its reward has the return NaN."""
    excluded = batch.rows["episode_return"].isnan()
    count = len(batch.rows["episode_id"][excluded].unique())
    return batch[~excluded] if count else batch, count


def _text_tally(batch: Batch) -> dict[str, Any]:
    if "transcript" not in batch.text or not batch:
        return {}
    groups, rewards = Groups.of(batch), batch.steps["reward"]
    returns, sizes = (groups.per_episode(batch.sum_per_row(r)) for r in (rewards, rewards.abs()))
    return {
        "groups": len(groups),
        "overflows": int((batch.text["stop_reason"] == "context").sum()),
        "spread_sum": groups.std(returns, sizes).sum(),
        **{
            name: int(batch.rows["info", name].nansum()) for name in ("unreadable", "answer_tokens")
        },
    }


def _tally(batch: Batch, restarted: int, excluded: int) -> Tally:
    episodes = finished_episodes(batch)
    judged = episodes["success"][~np.isnan(episodes["success"])]
    return Tally(
        steps=batch.num_steps,
        episodes=len(episodes["return"]),
        return_sum=episodes["return"].sum(),
        length_sum=int(episodes["length"].sum()),
        judged=len(judged),
        successes=judged.sum(),
        restarted=restarted,
        excluded=excluded,
        **_text_tally(batch),
    )
