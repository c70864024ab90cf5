"""The numbers that decide which of a table's episodes are held out.

An episode keeps its key when files are added to the log or taken from it, or are renamed. So a
policy that has learned from an earlier log has never seen an episode that is now held out.
Consecutive keys are held out at even intervals.
"""

import hashlib

import numpy as np

from rllib_lite.base.seeds import derive_seed
from rllib_lite.offline.base import Piece


def key_of_id(episode_id: object) -> int:
    """The key of an episode that has an id: a whole number itself, and otherwise a hash."""
    if isinstance(episode_id, int | float) and episode_id == int(episode_id):
        return int(episode_id)
    return derive_seed(0, "episode", str(episode_id))


class KeysByFile:
    """Keys that tell the episodes of different files apart, by a hash of each file's start.

    `file` is the index of the file in which `piece` lies. Pieces must come in their order.
    """

    def __init__(self) -> None:
        self._hashes: dict[int, int] = {}
        self._first_episodes: dict[int, int] = {}

    def hash_of(self, piece: Piece, file: int) -> int:
        """The hash of the file's first piece."""
        if file not in self._hashes:
            digest = hashlib.blake2b(digest_size=8)
            with np.errstate(over="ignore"):
                for values in (*piece.obs, *piece.actions, piece.rewards):
                    digest.update(values.astype(np.float32).tobytes())
            self._hashes[file] = int.from_bytes(digest.digest())
        return self._hashes[file]

    def key_of(self, piece: Piece, file: int) -> int:
        """The key of an episode that has no id: its position in its file, plus the file's hash."""
        first_episode = self._first_episodes.setdefault(file, piece.episode)
        return self.hash_of(piece, file) + piece.episode - first_episode
