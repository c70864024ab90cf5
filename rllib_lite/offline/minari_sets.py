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
from rllib_lite.offline.base import Ending, Piece, Wanted, check_same_form
from rllib_lite.tables.data_set import DataSet

_METADATA = "metadata.json"
_EPISODES_AT_ONCE = 16


def _home() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets")


def minari_folder(name: str) -> Path | None:
    """The `data` folder of the set that `name` is the folder or the id of."""
    path = Path(name).expanduser()
    places = (
        (path / "data", *[path] * (path.name == "data"))
        if path.exists()
        else (_home() / name / "data",)
    )
    return next((place for place in places if (place / _METADATA).is_file()), None)


@contextlib.contextmanager
def _library(doing: str) -> Iterator[Any]:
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
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def digest(self) -> str:
        files = tuple(sorted(path for path in self._folder.rglob("*") if path.is_file()))
        return DataSet(str(self._folder), "offline.data", files).digest()

    def spaces(self) -> Spaces:
        with _library(f"read {self._folder}") as minari:
            data = minari.MinariDataset(self._folder)
            return data.observation_space, data.action_space

    def pieces(self, wanted: Wanted, scratch: Path) -> Iterator[Piece]:
        check_same_form(self._folder, self.spaces(), wanted.spaces)
        if wanted.masks:
            raise InputError("a Minari data set has no action masks; set env.action_mask=false")
        obs, actions = map(SpaceTree, wanted.spaces)
        with _library(f"read {self._folder}") as minari:
            for episode in minari.MinariDataset(self._folder).iterate_episodes():
                if len(episode.rewards):
                    yield self._piece(episode, obs, actions)

    def _piece(self, episode: Any, obs: SpaceTree, actions: SpaceTree) -> Piece:
        def where(step: int) -> str:
            return f"{self._folder.parent}, episode {episode.id}, step {step}"

        if (early := np.flatnonzero(episode.terminations[:-1])).size:
            raise InputError(f"{where(early[0])} is terminated, and yet the episode goes on")
        end: Ending = "truncated" if episode.truncations[-1] else "cut"
        end = "terminated" if episode.terminations[-1] else end
        return Piece(
            episode.id,
            [*map(np.asarray, obs.flatten(episode.observations))],
            [*map(np.asarray, actions.flatten(episode.actions))],
            episode.rewards,
            end,
            None if end == "cut" else float(episode.rewards.sum()),
            where,
        )


def write_minari(
    name: str, pieces: Iterable[Piece], spaces: Spaces, **facts: Any
) -> dict[str, Any]:
    """A new data set with the id `name`, in Minari's own folder. A failure leaves none."""
    obs, actions = map(SpaceTree, spaces)
    if obs.left_out:
        raise InputError(
            f"the rollouts lack {obs.left_out[0].name}, which no network can use. For a data set, "
            "train with a wrapper that leaves it out, such as gymnasium.wrappers:FilterObservation"
        )
    if (_home() / name).exists():
        raise InputError(f"{_home() / name} exists; give another id, or run minari delete {name}")
    with _library(f"write {name}") as minari, warnings.catch_warnings(action="ignore"):
        from minari.data_collector import EpisodeBuffer

        def episode(piece: Piece) -> Any:
            is_last = np.arange(len(piece.rewards)) == len(piece.rewards) - 1
            return EpisodeBuffer(
                observations=obs.unflatten(piece.obs),
                actions=actions.unflatten(piece.actions),
                rewards=list(piece.rewards),
                terminations=list(is_last & (piece.end == "terminated")),
                truncations=list(is_last & (piece.end != "terminated")),
            )

        episodes, both = (
            map(episode, pieces),
            {"observation_space": spaces[0], "action_space": spaces[1]},
        )
        data = minari.create_dataset_from_buffers(name, [], **both, jpeg_encoding=False, **facts)
        try:
            while some := list(itertools.islice(episodes, _EPISODES_AT_ONCE)):
                data.update_dataset_from_buffer(some)
        except BaseException:
            shutil.rmtree(_home() / name, ignore_errors=True)
            raise
        counts = {"episodes": int(data.total_episodes), "steps": int(data.total_steps)}
        return {"id": name, "path": str(_home() / name), **counts}
