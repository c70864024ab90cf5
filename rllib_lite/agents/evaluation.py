"""Scoring a policy on a fixed list of episodes.

Each episode is chosen beforehand and played to its end. Taking the first N to finish in a set of
parallel environments would favour the short ones.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rllib_lite.agents.base import Player
from rllib_lite.agents.chunks import Chunk, concat_chunks
from rllib_lite.agents.collectors import fill_slots
from rllib_lite.agents.episodes import Episode, finished_episodes
from rllib_lite.agents.stand_ins import Others
from rllib_lite.base.seeds import evaluation_seed, problem_seed
from rllib_lite.problems.table import ProblemTable

_STEPS_PER_CALL = 256
"""Steps held at a time, so that memory does not grow with the length of an episode."""


def evaluation_episode(seed: int, problems: ProblemTable | None, number: int) -> Episode:
    """The evaluation episode with this `number`, for the run's `seed`.

    With `problems`, it plays the problem at that position, and its seed follows from that one's id.
    """
    if problems is None:
        return Episode(number, number, evaluation_seed(seed, number))
    problem = problems[number]
    return Episode(number, number, problem_seed(seed, problem.id), problem)


def play_to_the_end(
    player: Player, episodes: Iterable[Episode], noise_key: int | None
) -> dict[str, np.ndarray]:
    """Play all `episodes`, and return their results as columns, in the order of their ids.

    Without a `noise_key`, the policy acts greedily. `finished_episodes` lists the columns.
    """
    waiting = fill_slots(player, episodes)
    chunks = []
    while any(player.episodes):
        batch = player.play(lambda _: next(waiting, None), noise_key, _STEPS_PER_CALL)
        chunks.append(finished_episodes(batch))
    columns = concat_chunks(chunks)
    order = np.argsort(columns["episode_id"])
    return {name: values[order] for name, values in columns.items()}


@dataclass(frozen=True)
class WholeEpisodes:
    """The `Evaluator` of a single agent, which has its `player` play each episode to the end."""

    player: Player

    def play(self, episodes: Iterable[Episode], noise_key: int | None, others: Others) -> Chunk:
        """Play all `episodes`, and return their results in the order of their ids."""
        return play_to_the_end(self.player, episodes, noise_key)

    def close(self) -> None:
        """Close the environments."""
        self.player.close()
