"""Scoring a policy on a fixed list of episodes.

Each episode is chosen beforehand and played to its end. Taking the first N to finish in a set of
parallel environments would favour the short ones.
"""

from collections.abc import Iterable

import numpy as np

from rllib_lite.agents.base import Player
from rllib_lite.agents.chunks import INFO, TEXTS, concat_chunks
from rllib_lite.agents.collectors import fill_slots
from rllib_lite.agents.episodes import Episode
from rllib_lite.base.seeds import evaluation_seed, problem_seed
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End
from rllib_lite.envs.slots import CUT_OFF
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


def finished_episodes(batch: Batch) -> dict[str, np.ndarray]:
    """The results of the episodes that end in `batch`. Success is NaN where it is unknown."""
    rows = batch.rows
    ended = rows["end"].numpy() != End.CUT
    columns = {
        "episode_id": rows["episode_id"].numpy()[ended],
        "problem_id": batch.text["problem_id"][ended],
        "seed": rows["seed"].numpy()[ended],
        "return": rows["episode_return"].numpy()[ended],
        "length": rows["episode_length"].numpy()[ended],
        "success": np.full(ended.sum(), np.nan),
        "cut_off": np.zeros(ended.sum(), bool),
    }
    for name in TEXTS:
        if name in batch.text:
            columns[name] = batch.text[name][ended]
    for name, values in rows.get("info", {}).items():
        if name == CUT_OFF:
            columns["cut_off"] = values.numpy()[ended] == 1
        else:
            columns[INFO + name] = values.numpy()[ended]
        if name == "success":
            columns["success"] = values.numpy()[ended]
    return columns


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
