"""What a collector plays in an iteration, and collecting whole episodes in groups."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from rllib_lite.agents.base import Player
from rllib_lite.agents.episodes import Episode
from rllib_lite.base.seeds import derive_seed, shuffled_row, training_seed
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.problems.table import ProblemTable


def training_episode(
    config: Config, problems: ProblemTable | None, number: int, group: int
) -> Episode:
    problem = problems[shuffled_row(config.seed, group, len(problems))] if problems else None
    return Episode(number, group, training_seed(config.seed, group), problem)


def share_of(total: int, config: Config, rank: int) -> range:
    """This rank's stretch of `range(total)`."""
    workers = max(config.rollout.workers, 1)
    return range(total * rank // workers, total * (rank + 1) // workers)


def noise_key(config: Config, round: int) -> int:
    """The key of the exploration noise in a round of collection. All collectors share it."""
    rng = np.random.default_rng(derive_seed(config.seed, "sampling", round, 0))
    return int(rng.integers(2**63))


class GroupCollector:
    """Whole episodes, in groups that share a reset seed and differ in what the policy samples."""

    def __init__(
        self,
        config: Config,
        make_player: Callable[[int], Player],
        rank: int,
        problems: ProblemTable | None,
    ) -> None:
        rollout = config.rollout
        self._config = config
        self._problems = problems
        self._groups = share_of(rollout.groups, config, rank)
        slots = len(share_of(rollout.envs, config, rank))
        self.player = make_player(min(slots, len(self._groups) * rollout.group_size))

    def restore(self, open_episodes: Batch | None) -> int:
        return 0

    def collect(self, iteration: int, round: int) -> Batch:
        config, size = self._config, self._config.rollout.group_size
        episodes = (
            training_episode(config, self._problems, group * size + member, group)
            for group in (round * config.rollout.groups + own for own in self._groups)
            for member in range(size)
        )
        waiting = fill_slots(self.player, episodes)
        key = noise_key(config, round)
        version = config.rollout.policy_version(iteration)
        return self.player.play(lambda _: next(waiting, None), key, policy_version=version)

    def save(self) -> None:
        return None


def fill_slots(player: Player, episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Start as many of `episodes` as there are slots, and return those left waiting."""
    waiting = iter(episodes)
    for slot in range(len(player.episodes)):
        player.start(slot, next(waiting, None))
    return waiting
