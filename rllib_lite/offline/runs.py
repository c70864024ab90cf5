"""Reading another run's stored rollouts as logged steps.

A run stores an episode in several segments if it spans iterations. They are joined again here.
"""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from rllib_lite.base.masks import mask_length
from rllib_lite.base.spaces import Leaf, Spaces, SpaceTree, space_from_json
from rllib_lite.errors import DamagedFileError, InputError
from rllib_lite.offline.base import Ending, LogRequirements, Piece, check_same_form, warn
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import ROLLOUTS
from rllib_lite.storage.places import Place
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import read_policy_spec
from rllib_lite.tables.data_set import MissingDataError


class _Segment(NamedTuple):
    """One row of a stored batch: the steps that an episode took in one iteration."""

    episode: int
    obs: list[np.ndarray]
    actions: list[np.ndarray]
    rewards: np.ndarray
    final_obs: list[np.ndarray]
    """For each leaf, the observation after the last step, [1, ...]."""
    end: Ending
    episode_length: int
    """The episode's length so far, with this segment."""
    episode_return: float


class RunLogs:
    """Reads the rollouts that are left in the run directory `root`."""

    def __init__(self, root: Place) -> None:
        self.root = root
        self.history = History.of(root)
        self._journaled_batches = [
            File(**record)
            for entry in self.history.iterations.values()
            for record in entry["progress"]["batches"]
        ]
        existing = {f"{ROLLOUTS}/{name}" for name in self.history.storage.names(ROLLOUTS)}
        self._batches = [batch for batch in self._journaled_batches if batch.path in existing]
        if not self._batches:
            raise MissingDataError(f"{root} holds no rollouts to learn from.")

    def digest(self) -> str:
        """A digest of the batches that are left, from their digests in the journal."""
        digests = "".join(batch.digest for batch in self._batches)
        return hashlib.sha256(digests.encode()).hexdigest()

    def spaces(self) -> Spaces:
        """The spaces that the run recorded, or else those in its checkpoint's policy spec."""
        history = self.history
        if history.config.multi_agent:
            raise InputError(f"{self.root} holds the steps of several agents; give a run of one")
        recorded = history.inputs.env_spaces
        if recorded:
            return recorded
        spec = read_policy_spec(history.storage.fetch(history.checkpoint().weights))
        if "action_space" not in spec:
            raise InputError(f"{self.root} holds a language model's tokens; give a control run")
        return space_from_json(spec["observation_space"]), space_from_json(spec["action_space"])

    def pieces(self, wanted: LogRequirements, scratch: Path) -> Iterator[Piece]:
        """The run's episodes. One with a gap, as a removed batch leaves, comes in several parts."""
        check_same_form(self.root, self.spaces(), wanted.spaces)
        if wanted.masks and not self.history.config.env.action_mask:
            raise InputError(f"{self.root} has no action masks; set env.action_mask=false")
        journaled = len(self._journaled_batches)
        removed = journaled - len(self._batches)
        if removed:
            warn(f"{removed:,} of the {journaled:,} batches of {self.root} have been removed")
        observation_space, action_space = wanted.spaces
        mask_size = mask_length(action_space) if wanted.masks else 0
        obs_leaves = SpaceTree(observation_space, mask_size).leaves
        action_leaves = SpaceTree(action_space).leaves

        unfinished: dict[int, list[_Segment]] = {}
        for file in self._batches:
            for segment in self._segments(file, obs_leaves, action_leaves):
                segments = unfinished.setdefault(segment.episode, [])
                steps_before = segment.episode_length - len(segment.rewards)
                if segments and segments[-1].episode_length != steps_before:
                    yield self._joined(segments, action_leaves)
                    segments.clear()
                segments.append(segment)
                if segment.end != "cut":
                    yield self._joined(unfinished.pop(segment.episode), action_leaves)
        for segments in unfinished.values():
            yield self._joined(segments, action_leaves)

    def _segments(
        self, file: File, obs_leaves: Sequence[Leaf], action_leaves: Sequence[Leaf]
    ) -> Iterator[_Segment]:
        """The rows of one batch. Their arrays are copies, so that the file can close."""
        # These import torch.
        from rllib_lite.data.batch import Batch
        from rllib_lite.data.fields import End

        try:
            batch = Batch.read(self.history.storage.fetch(file))
        except DamagedFileError as error:
            raise InputError(f"{error}. Restore it, or remove it to do without it") from None
        obs = [batch.steps[leaf.key("obs")].numpy() for leaf in obs_leaves]
        actions = [batch.steps[leaf.key("action")].numpy() for leaf in action_leaves]
        rewards = batch.steps["reward"].numpy()
        final_obs = [batch.rows[leaf.key("final_obs")].numpy() for leaf in obs_leaves]
        offsets = batch.offsets.tolist()
        episodes = batch.rows["episode_id"].tolist()
        ends = batch.rows["end"].tolist()
        lengths = batch.rows["episode_length"].tolist()
        returns = batch.rows["episode_return"].tolist()
        for row, episode in enumerate(episodes):
            steps = slice(offsets[row], offsets[row + 1])
            yield _Segment(
                episode=episode,
                obs=[values[steps].copy() for values in obs],
                actions=[values[steps].copy() for values in actions],
                rewards=rewards[steps].copy(),
                final_obs=[values[row : row + 1].copy() for values in final_obs],
                end=cast(Ending, End(ends[row]).name.lower()),
                episode_length=lengths[row],
                episode_return=returns[row],
            )

    def _joined(self, segments: list[_Segment], action_leaves: Sequence[Leaf]) -> Piece:
        """Consecutive segments of one episode as one."""
        last = segments[-1]
        episode = last.episode
        obs = []
        for index, final_obs in enumerate(last.final_obs):
            parts = [segment.obs[index] for segment in segments]
            obs.append(np.concatenate([*parts, final_obs]))
        actions = []
        for index, leaf in enumerate(action_leaves):
            parts = [segment.actions[index] for segment in segments]
            actions.append(_as_taken(leaf, np.concatenate(parts)))
        rewards = np.concatenate([segment.rewards for segment in segments])
        is_whole = last.end != "cut" and last.episode_length == len(rewards)
        return Piece(
            episode=episode,
            obs=obs,
            actions=actions,
            rewards=rewards,
            end=last.end,
            total=last.episode_return if is_whole else None,
            where=lambda step: f"{self.root}, episode {episode}",
        )


def _as_taken(leaf: Leaf, sampled: np.ndarray) -> np.ndarray:
    """The actions that the environment got: what the policy sampled, rounded and within bounds."""
    is_integer_box = not leaf.is_choice and leaf.space.dtype.kind != "f"
    rounded = np.rint(sampled) if is_integer_box else sampled
    return np.clip(rounded, *leaf.bounds).astype(leaf.space.dtype)
