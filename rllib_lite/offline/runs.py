"""Another run's rollouts, joined into episodes again."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from rllib_lite.base.masks import mask_length
from rllib_lite.base.spaces import Leaf, Spaces, SpaceTree, space_from_json
from rllib_lite.errors import DamagedFileError, InputError
from rllib_lite.offline.base import Ending, Piece, Wanted, check_same_form, warn
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import ROLLOUTS
from rllib_lite.storage.places import Place
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import read_policy_spec
from rllib_lite.tables.data_set import MissingDataError


class _Row(NamedTuple):
    steps: list[np.ndarray]
    """The observation's leaves, the action's, and the rewards."""
    final_obs: list[np.ndarray]
    end: Ending
    length: int
    """Of the episode so far."""
    total: float


class RunLogs:
    def __init__(self, root: Place) -> None:
        self.root, self.history = root, History.of(root)
        entries = self.history.iterations.values()
        self._every = [File(**own) for entry in entries for own in entry["progress"]["batches"]]
        left = {f"{ROLLOUTS}/{name}" for name in self.history.storage.names(ROLLOUTS)}
        self._batches = [batch for batch in self._every if batch.path in left]
        if not self._batches:
            raise MissingDataError(f"{root} holds no rollouts to learn from.")

    def digest(self) -> str:
        return hashlib.sha256("".join(own.digest for own in self._batches).encode()).hexdigest()

    def spaces(self) -> Spaces:
        history = self.history
        if known := history.inputs.both_spaces:
            return known
        facts = read_policy_spec(history.storage.fetch(history.checkpoint().weights))
        if "action_space" not in facts:
            raise InputError(f"{self.root} holds a language model's tokens; give a control run")
        return space_from_json(facts["observation_space"]), space_from_json(facts["action_space"])

    def pieces(self, wanted: Wanted, scratch: Path) -> Iterator[Piece]:
        check_same_form(self.root, self.spaces(), spaces := wanted.spaces)
        if wanted.masks and not self.history.config.env.action_mask:
            raise InputError(f"{self.root} has no action masks; set env.action_mask=false")
        if gone := len(self._every) - len(self._batches):
            warn(f"{gone:,} of the {len(self._every):,} batches of {self.root} have been removed")
        obs = SpaceTree(spaces[0], mask_length(spaces[1]) if wanted.masks else 0).leaves
        actions, open_rows = SpaceTree(spaces[1]).leaves, dict[int, list[_Row]]()
        for file in self._batches:
            for episode, row in self._rows(file, obs, actions):
                rows = open_rows.setdefault(episode, [])
                if rows and rows[-1].length + len(row.steps[-1]) != row.length:
                    yield self._joined(episode, rows, actions)
                    rows.clear()
                rows.append(row)
                if row.end != "cut":
                    yield self._joined(episode, open_rows.pop(episode), actions)
        yield from (self._joined(episode, rows, actions) for episode, rows in open_rows.items())

    def _rows(
        self, file: File, obs: Sequence[Leaf], actions: Sequence[Leaf]
    ) -> Iterator[tuple[int, _Row]]:
        from rllib_lite.data.batch import Batch
        from rllib_lite.data.fields import End

        try:
            batch = Batch.read(self.history.storage.fetch(file))
        except DamagedFileError as error:
            raise InputError(f"{error}. Restore it, or remove it to do without it") from None
        keys = [leaf.key("obs") for leaf in obs] + [leaf.key("action") for leaf in actions]
        steps = [batch.steps[key].numpy() for key in (*keys, ("reward",))]
        finals, ends = (
            [batch.rows[own.key("final_obs")].numpy() for own in obs],
            batch.offsets.tolist(),
        )
        names = "episode_id", "end", "episode_length", "episode_return"
        facts = zip(*(batch.rows[name].tolist() for name in names), strict=True)
        for at, (episode, end, *totals) in enumerate(facts):  # Copies, so that the file can close.
            own = [values[ends[at] : ends[at + 1]].copy() for values in steps]
            final = [values[at : at + 1].copy() for values in finals]
            yield episode, _Row(own, final, cast(Ending, End(end).name.lower()), *totals)

    def _joined(self, episode: int, rows: list[_Row], actions: Sequence[Leaf]) -> Piece:
        last, count = rows[-1], len(rows[-1].final_obs)
        *fields, rewards = zip(*(row.steps for row in rows), strict=True)
        obs = [
            np.concatenate([*own, final])
            for own, final in zip(fields, last.final_obs, strict=False)
        ]
        taken = [
            _as_taken(leaf, np.concatenate(own))
            for leaf, own in zip(actions, fields[count:], strict=True)
        ]
        is_whole = last.end != "cut" and last.length == len(taken[0])
        return Piece(
            episode,
            obs,
            taken,
            np.concatenate(rewards),
            last.end,
            last.total if is_whole else None,
            lambda step: f"{self.root}, episode {episode}",
        )


def _as_taken(leaf: Leaf, sampled: np.ndarray) -> np.ndarray:
    """A batch holds what the policy sampled, and the environment got that within its bounds."""
    rounded = sampled if leaf.is_choice or leaf.space.dtype.kind == "f" else np.rint(sampled)
    return np.clip(rounded, *leaf.bounds).astype(leaf.space.dtype)
