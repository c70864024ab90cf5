"""Minari data sets, read and written by the `minari` library. Nothing is ever downloaded."""

import contextlib
import itertools
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rllib_lite.base.import_strings import require_extra
from rllib_lite.base.spaces import Spaces, SpaceTree
from rllib_lite.errors import InputError
from rllib_lite.offline.base import Ending, LogRequirements, Piece, check_same_form
from rllib_lite.tables.data_set import DataSet

_METADATA = "metadata.json"
_EPISODES_AT_ONCE = 16
"""How many episodes are held in memory while a data set is written."""


def _home() -> Path:
    """The folder in which Minari keeps its data sets."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets")


def minari_folder(name: str) -> Path | None:
    """The `data` folder of the Minari data set whose folder or id is `name`, if there is one."""
    path = Path(name).expanduser()
    if path.exists():
        candidates = [path / "data"]
        if path.name == "data":
            candidates.append(path)
    else:
        candidates = [_home() / name / "data"]
    for folder in candidates:
        if (folder / _METADATA).is_file():
            return folder
    return None


@contextlib.contextmanager
def _library(doing: str) -> Iterator[Any]:
    """Give the `minari` module, and turn its failures into "Minari cannot `doing`"."""
    require_extra("minari", "minari")
    import minari

    try:
        yield minari
    except (
        OSError,
        ValueError,
        KeyError,
        AssertionError,
        ImportError,
        NotImplementedError,
    ) as error:
        raise InputError(f"Minari cannot {doing}: {error!r:.300}") from None


class MinariLogs:
    """Reads the episodes of the Minari data set whose `data` folder is `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def digest(self) -> str:
        """A digest of all the files in the folder."""
        files = tuple(sorted(path for path in self._folder.rglob("*") if path.is_file()))
        return DataSet(str(self._folder), "offline.data", files).digest()

    def spaces(self) -> Spaces:
        """The spaces that the data set declares."""
        with _library(f"read {self._folder}") as minari:
            data = minari.MinariDataset(self._folder)
            return data.observation_space, data.action_space

    def pieces(self, wanted: LogRequirements, scratch: Path) -> Iterator[Piece]:
        """One segment for each episode that has any steps."""
        check_same_form(self._folder, self.spaces(), wanted.spaces)
        if wanted.masks:
            raise InputError("a Minari data set has no action masks; set env.action_mask=false")
        obs_tree, action_tree = map(SpaceTree, wanted.spaces)
        with _library(f"read {self._folder}") as minari:
            for episode in minari.MinariDataset(self._folder).iterate_episodes():
                if len(episode.rewards):
                    yield self._piece(episode, obs_tree, action_tree)

    def _piece(self, episode: Any, obs_tree: SpaceTree, action_tree: SpaceTree) -> Piece:
        def where(step: int) -> str:
            return f"{self._folder.parent}, episode {episode.id}, step {step}"

        early_ends = np.flatnonzero(episode.terminations[:-1])
        if early_ends.size:
            raise InputError(f"{where(early_ends[0])} is terminated, and yet the episode goes on")
        end: Ending = "cut"
        if episode.terminations[-1]:
            end = "terminated"
        elif episode.truncations[-1]:
            end = "truncated"
        return Piece(
            episode=episode.id,
            obs=[np.asarray(values) for values in obs_tree.flatten(episode.observations)],
            actions=[np.asarray(values) for values in action_tree.flatten(episode.actions)],
            rewards=episode.rewards,
            end=end,
            total=None if end == "cut" else float(episode.rewards.sum()),
            where=where,
        )


def write_minari(
    name: str, pieces: Iterable[Piece], spaces: Spaces, **metadata: Any
) -> dict[str, Any]:
    """Write a new data set into Minari's own folder. A failure leaves none behind.

    Args:
        name: The data set's id.
        pieces: The segments. Each becomes an episode, which is truncated unless it terminated.
        spaces: The observation space and the action space.
        metadata: Further arguments for `minari.create_dataset_from_buffers`.

    Returns:
        The data set's `id` and `path`, and its counts of `episodes` and `steps`.
    """
    observation_space, action_space = spaces
    obs_tree = SpaceTree(observation_space)
    action_tree = SpaceTree(action_space)
    if obs_tree.left_out:
        raise InputError(
            f"the rollouts lack {obs_tree.left_out[0].name}, which no network can use. For a data "
            "set, train with a wrapper that leaves it out, such as "
            "gymnasium.wrappers:FilterObservation"
        )
    if (_home() / name).exists():
        raise InputError(f"{_home() / name} exists; give another id, or run minari delete {name}")
    with _library(f"write {name}") as minari, warnings.catch_warnings(action="ignore"):
        from minari.data_collector import EpisodeBuffer

        def as_episode(piece: Piece) -> Any:
            is_last = np.arange(len(piece.rewards)) == len(piece.rewards) - 1
            return EpisodeBuffer(
                observations=obs_tree.unflatten(piece.obs),
                actions=action_tree.unflatten(piece.actions),
                rewards=list(piece.rewards),
                terminations=list(is_last & (piece.end == "terminated")),
                truncations=list(is_last & (piece.end != "terminated")),
            )

        episodes = (as_episode(piece) for piece in pieces)
        data_set = minari.create_dataset_from_buffers(
            name,
            [],
            observation_space=observation_space,
            action_space=action_space,
            jpeg_encoding=False,
            **metadata,
        )
        try:
            while True:
                next_episodes = list(itertools.islice(episodes, _EPISODES_AT_ONCE))
                if not next_episodes:
                    break
                data_set.update_dataset_from_buffer(next_episodes)
        except BaseException:
            shutil.rmtree(_home() / name, ignore_errors=True)
            raise
        return {
            "id": name,
            "path": str(_home() / name),
            "episodes": int(data_set.total_episodes),
            "steps": int(data_set.total_steps),
        }
