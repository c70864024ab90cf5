"""Which episodes a collector plays in an iteration, and collecting whole episodes in groups.

An episode's seed, problem and noise follow from the run's seed and the episode's number. So the
data is the same however many collectors share the work.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from rllib_lite.agents.base import Player
from rllib_lite.agents.chunks import Chunk
from rllib_lite.agents.episodes import Episode, finished_episodes
from rllib_lite.agents.stand_ins import Others
from rllib_lite.base.seeds import derive_seed, shuffled_problem, training_seed
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.problems.table import ProblemTable


def training_episode(
    config: Config, problems: ProblemTable | None, number: int, group: int
) -> Episode:
    """The training episode with the id `number`. A `group` shares its seed and its problem."""
    problem = None
    if problems:
        problem = problems[shuffled_problem(config.seed, group, len(problems))]
    return Episode(number, group, training_seed(config.seed, group), problem)


def share_of(total: int, config: Config, rank: int) -> range:
    """The part of `range(total)` that falls to the collector with this `rank`."""
    workers = config.rollout.collectors
    return range(total * rank // workers, total * (rank + 1) // workers)


def noise_key(config: Config, round: int) -> int:
    """The key of the exploration noise in a round of collection. All collectors share it."""
    rng = np.random.default_rng(derive_seed(config.seed, "sampling", round, 0))
    return int(rng.integers(2**63))


class GroupCollector:
    """The `Collector` of `rollout.mode: groups`, which plays whole episodes.

    The episodes of a group share a reset seed, and differ only in what the policy samples.

    Args:
        config: The run's settings.
        make_player: Makes a player with a given number of environment slots.
        rank: The collector's number from 0, which decides its share of the groups.
        problems: The data set that groups take their problems from, if the run has one.
    """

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
        """Do nothing, since no episode is ever left open."""
        return 0

    def collect(self, iteration: int, round: int, others: Others | None = None) -> Batch:
        """Play this collector's groups of the run's round number `round` to their ends."""
        waiting = fill_slots(self.player, self._episodes(round))
        key = noise_key(self._config, round)
        version = self._config.rollout.policy_version(iteration)
        return self.player.play(lambda _: next(waiting, None), key, policy_version=version)

    def save(self) -> None:
        """Save nothing, since no episode is ever left open."""
        return None

    def finished(self, batch: Batch) -> Chunk:
        """The results of the episodes that end in `batch`."""
        return finished_episodes(batch)

    def close(self) -> None:
        """Close the environments."""
        self.player.close()

    def _episodes(self, round: int) -> Iterator[Episode]:
        rollout = self._config.rollout
        for group_in_round in self._groups:
            group = round * rollout.groups + group_in_round
            for member in range(rollout.group_size):
                number = group * rollout.group_size + member
                yield training_episode(self._config, self._problems, number, group)


def fill_slots(player: Player, episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Start as many of `episodes` as there are slots, and return those left waiting."""
    waiting = iter(episodes)
    for slot in range(len(player.episodes)):
        player.start(slot, next(waiting, None))
    return waiting
