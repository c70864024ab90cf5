"""Turning trajectory segments into the rows of a `Batch`. docs/formats.md has the columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rllib_lite.agents.episodes import episode_fields, info_fields
from rllib_lite.base.spaces import Leaf
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import Key, nest, offsets_of
from rllib_lite.multi_agent.columns import (
    FINAL_GLOBAL_STATE,
    GLOBAL_STATE,
    BatchLayout,
    state_leaves,
)
from rllib_lite.multi_agent.games.base import Leaves, Turn
from rllib_lite.multi_agent.playing.controllers import memory_size, split_memory, stacked
from rllib_lite.multi_agent.playing.recording import Segment, Step
from rllib_lite.multi_agent.policy_set import NamedPolicy
from rllib_lite.policies.policy import Policy


class BatchMaker:
    """Makes the batches of the policies that `members` are."""

    def __init__(self, members: Sequence[NamedPolicy]) -> None:
        self._members = members
        self._layout = BatchLayout(members)
        self._state_leaves = state_leaves(members[0])
        self._policy_of = {agent: member.name for member in members for agent in member.agents}

    def batch_of(self, segments: Sequence[Segment], policy_version: int) -> Batch:
        """A batch with a row for each of `segments`, in their order."""
        steps = [step for segment in segments for step in segment.steps]
        lengths = np.array([len(segment.steps) for segment in segments], int)
        text = self._text_fields(segments)

        row_fields = self._row_fields(segments, policy_version)
        step_fields = self._step_fields(steps)
        row_fields |= self._layout.rows.zeros(len(segments))
        step_fields |= self._layout.steps.zeros(len(steps))
        for member in self._members:
            is_of_policy = text["policy"] == member.name
            if not is_of_policy.any():
                continue
            row_indices = np.flatnonzero(is_of_policy)
            policy_segments = [segments[index] for index in row_indices.tolist()]
            fields = _policy_row_fields(member.policy, policy_segments)
            self._layout.rows.fill(row_fields, row_indices, fields)

            step_indices = np.flatnonzero(is_of_policy.repeat(lengths))
            policy_steps = [steps[index] for index in step_indices.tolist()]
            fields = _policy_step_fields(member.policy, policy_steps)
            self._layout.steps.fill(step_fields, step_indices, fields)

        offsets = offsets_of(torch.from_numpy(lengths))
        return Batch(nest(row_fields, len(segments)), nest(step_fields, len(steps)), offsets, text)

    def _text_fields(self, segments: Sequence[Segment]) -> dict[str, np.ndarray]:
        texts: Mapping[str, list[Any]] = {
            "problem_id": [None] * len(segments),
            "agent": [segment.agent for segment in segments],
            "policy": [self._policy_of[segment.agent] for segment in segments],
            "opponent": [segment.opponent for segment in segments],
        }
        return {name: np.array(values, object) for name, values in texts.items()}

    def _row_fields(self, segments: Sequence[Segment], version: int) -> dict[Key, np.ndarray]:
        """The row fields that have the same form for all policies."""
        of_episodes = episode_fields([segment.episode for segment in segments])
        fields = {key: values.astype(np.int64) for key, values in of_episodes.items()}
        fields[("episode_return",)] = np.array([segment.total for segment in segments], float)
        fields[("episode_length",)] = np.array([segment.length for segment in segments], np.int64)
        fields[("policy_version",)] = np.full(len(segments), version)
        fields[("end",)] = np.array([segment.end for segment in segments], np.int8)
        states = [segment.final_state for segment in segments]
        fields |= _state_fields(FINAL_GLOBAL_STATE, self._state_leaves, states)
        return fields | info_fields([segment.info for segment in segments])

    def _step_fields(self, steps: Sequence[Step]) -> dict[Key, np.ndarray]:
        """The step fields that have the same form for all policies."""
        fields: dict[Key, np.ndarray] = {
            ("time",): np.array([step.time for step in steps], np.int64),
            ("reward",): np.array([step.reward for step in steps], np.float32),
            ("log_prob",): np.array([step.choice.log_prob for step in steps], np.float32),
            ("entropy",): np.array([step.choice.entropy for step in steps], np.float32),
            ("loss_mask",): np.ones(len(steps), bool),
        }
        states = [step.global_state for step in steps]
        return fields | _state_fields(GLOBAL_STATE, self._state_leaves, states)


def _state_fields(
    name: str, leaves: Sequence[Leaf], states: Sequence[Leaves]
) -> dict[Key, np.ndarray]:
    fields = {}
    for index, leaf in enumerate(leaves):
        values = np.array([state[index] for state in states], leaf.space.dtype)
        fields[leaf.key(name)] = values.reshape(len(states), *leaf.space.shape)
    return fields


def _observation_fields(name: str, policy: Policy, turns: Sequence[Turn]) -> dict[Key, np.ndarray]:
    arrays = stacked(policy, [turn.obs for turn in turns], [turn.mask for turn in turns])
    return {leaf.key(name): array for leaf, array in zip(policy.tree.leaves, arrays, strict=True)}


def _policy_row_fields(policy: Policy, segments: Sequence[Segment]) -> dict[Key, np.ndarray]:
    fields = _observation_fields("final_obs", policy, [segment.final_turn for segment in segments])
    size = memory_size(policy)
    if size:
        first_choices: list[Any] = [segment.steps[0].choice for segment in segments]
        memories = np.array([choice.memory_before[:size] for choice in first_choices])
        for index, part in enumerate(split_memory(policy, memories)):
            fields["state_in", str(index)] = part
    return fields


def _policy_step_fields(policy: Policy, steps: Sequence[Step]) -> dict[Key, np.ndarray]:
    fields = _observation_fields("obs", policy, [step.turn for step in steps])
    actions = np.array([step.choice.action for step in steps], policy.distribution.blank().dtype)
    action_leaves = policy.distribution.split(torch.from_numpy(actions))
    for leaf, values in zip(policy.action_tree.leaves, action_leaves, strict=True):
        fields[leaf.key("action")] = values.numpy()
    return fields
