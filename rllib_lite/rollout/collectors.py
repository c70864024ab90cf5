"""What each collector plays in an iteration, in the two modes of collection."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.native import make_lanes
from rllib_lite.envs.pool import PoolLanes
from rllib_lite.policies.policy import Policy
from rllib_lite.problems.table import ProblemTable
from rllib_lite.rollout.player import Player
from rllib_lite.rollout.replay import restore_open_episodes, save_open_episodes
from rllib_lite.rollout.tape import Episode
from rllib_lite.seeds import derive_seed, shuffled_row, training_seed


class Collector(Protocol):
    player: Player

    def restore(self, open_episodes: Batch | None) -> int:
        """Go back to what `save` returned, or to the start. Returns how many had to restart."""

    def collect(self, iteration: int, round: int) -> Batch:
        """`round` counts all of the run's rounds of collection, from 0."""

    def save(self) -> Batch | None:
        """The episodes that are still open."""


def make_collector(
    config: Config,
    policy: Policy,
    factory: EnvFactory,
    rank: int,
    problems: ProblemTable | None = None,
) -> Collector:
    kind = StepCollector if config.rollout.mode == "steps" else GroupCollector
    return kind(config, policy, factory, rank, problems)


def make_player(config: Config, policy: Any, factory: EnvFactory, count: int) -> Any:
    if not config.language:
        return Player.of(policy, factory, count)
    from rllib_lite.rollout.text import TextPlayer  # Imports transformers.

    return TextPlayer(policy, factory, count, config.learner.bf16)


def _episode(config: Config, problems: ProblemTable | None, number: int, group: int) -> Episode:
    problem = problems[shuffled_row(config.seed, group, len(problems))] if problems else None
    return Episode(number, group, training_seed(config.seed, group), problem)


def _share(total: int, config: Config, rank: int) -> range:
    """This rank's stretch of `range(total)`."""
    workers = max(config.rollout.workers, 1)
    return range(total * rank // workers, total * (rank + 1) // workers)


def _sampling(config: Config, round: int, rank: int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(config.seed, "sampling", round, rank))


class StepCollector:
    """A fixed number of steps in each lane. Lane i plays episodes i, i + envs, i + 2 envs..."""

    def __init__(
        self,
        config: Config,
        policy: Policy,
        factory: EnvFactory,
        rank: int,
        problems: ProblemTable | None,
    ) -> None:
        self._config, self._rank, self._problems = config, rank, problems
        self._first_ids = _share(config.rollout.envs, config, rank)
        count = len(self._first_ids)
        self._pool = PoolLanes(factory, count) if config.env.backend == "envpool" else None
        self.player = Player(
            policy, self._pool or make_lanes(factory, count), factory.success_return
        )

    def restore(self, open_episodes: Batch | None) -> int:
        if open_episodes is None:
            for lane, number in enumerate(self._first_ids):
                self.player.start(lane, self._episode(number))
            return 0
        if self._pool:
            lost = list(range(len(open_episodes)))
        else:
            lost = restore_open_episodes(self.player, open_episodes, self._episode)
        for lane in lost:
            number = int(open_episodes.rows["episode_id"][lane]) + self._config.rollout.envs
            self.player.start(lane, self._episode(number))
        return len(lost)

    def collect(self, iteration: int, round: int) -> Batch:
        rollout = self._config.rollout
        return self.player.play(
            lambda ended: self._episode(ended.id + rollout.envs),
            _sampling(self._config, round, self._rank),
            rollout.steps,
            rollout.policy_version(iteration),
        )

    def save(self) -> Batch:
        return save_open_episodes(self.player)

    def _episode(self, number: int) -> Episode:
        return _episode(self._config, self._problems, number, group=number)


class GroupCollector:
    """Whole episodes, in groups that share a reset seed and differ in what the policy samples."""

    def __init__(
        self,
        config: Config,
        policy: Policy,
        factory: EnvFactory,
        rank: int,
        problems: ProblemTable | None,
    ) -> None:
        rollout = config.rollout
        self._config, self._rank, self._problems = config, rank, problems
        self._groups = _share(rollout.groups, config, rank)
        lanes = len(_share(rollout.envs, config, rank))
        self.player = make_player(
            config, policy, factory, min(lanes, len(self._groups) * rollout.group_size)
        )

    def restore(self, open_episodes: Batch | None) -> int:
        return 0

    def collect(self, iteration: int, round: int) -> Batch:
        config, size = self._config, self._config.rollout.group_size
        episodes = (
            _episode(config, self._problems, group * size + member, group)
            for group in (round * config.rollout.groups + own for own in self._groups)
            for member in range(size)
        )
        waiting = fill_lanes(self.player, episodes)
        rng = _sampling(config, round, self._rank)
        version = config.rollout.policy_version(iteration)
        return self.player.play(lambda _: next(waiting, None), rng, policy_version=version)

    def save(self) -> None:
        return None


def fill_lanes(player: Player, episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Start as many of `episodes` as there are lanes, and return those left waiting."""
    waiting = iter(episodes)
    for lane in range(len(player.episodes)):
        player.start(lane, next(waiting, None))
    return waiting
