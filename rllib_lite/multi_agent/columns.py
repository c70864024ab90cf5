"""The steps of several policies in one batch, and each policy's own batch out of that again.

All policies share the columns of a batch, such as `obs`. Where their shapes differ, the column is
flat and as wide as the widest, and the narrower values are padded with zeros. A policy that lacks a
column has only zeros there. The text column `policy` says whose row it is.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from rllib_lite.base.spaces import Leaf, SpaceTree
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import Key, leaves, nest
from rllib_lite.multi_agent.policy_set import NamedPolicy

GLOBAL_STATE = "global_state"
FINAL_GLOBAL_STATE = "final_global_state"
"""The step field with what a central critic sees, and the row field for the last state."""


class Form(NamedTuple):
    """The shape and the dtype of one step's or one row's value."""

    shape: tuple[int, ...]
    dtype: np.dtype


def state_leaves(member: NamedPolicy) -> Sequence[Leaf]:
    """The leaves of the global state that the member's central critic takes, if it has one."""
    if not member.critic:
        return ()
    critic_space: Any = member.critic.observation_space
    return SpaceTree(critic_space[0]).observed


def _step_forms(member: NamedPolicy) -> dict[Key, Form]:
    """The step fields whose forms depend on the policy."""
    policy = member.policy
    forms = {leaf.key("obs"): _form_of(leaf.space) for leaf in policy.tree.leaves}
    actions = policy.distribution.split(torch.from_numpy(policy.distribution.blank(1)))
    for leaf, values in zip(policy.action_tree.leaves, actions, strict=True):
        forms[leaf.key("action")] = Form(tuple(values.shape[1:]), values.numpy().dtype)
    return forms


def _row_forms(member: NamedPolicy) -> dict[Key, Form]:
    """The row fields whose forms depend on the policy."""
    policy = member.policy
    forms = {leaf.key("final_obs"): _form_of(leaf.space) for leaf in policy.tree.leaves}
    for index, part in enumerate(policy.initial_state()):
        forms["state_in", str(index)] = Form(tuple(part.shape), part.numpy(force=True).dtype)
    return forms


def _form_of(space: Space[Any]) -> Form:
    return Form(space.shape or (), np.dtype(space.dtype))


class SharedColumns:
    """The columns that hold the step fields, or the row fields, of all policies.

    `forms` has, by each policy's name, the forms of its own fields.
    """

    def __init__(self, forms: Mapping[str, Mapping[Key, Form]]) -> None:
        self._forms = forms
        keys = dict.fromkeys(key for by_key in forms.values() for key in by_key)
        prefixes = {key[:length] for key in keys for length in range(len(key))}
        # One policy's observation may be an array, while another's is a Dict.
        self._column_of = {key: (*key, "value") if key in prefixes else key for key in keys}
        self._shared_forms: dict[Key, Form] = {}
        for key in keys:
            all_forms = [by_key[key] for by_key in forms.values() if key in by_key]
            shapes = {form.shape for form in all_forms}
            shape = shapes.pop() if len(shapes) == 1 else (max(map(math.prod, shapes)),)
            dtype = np.result_type(*(form.dtype for form in all_forms))
            self._shared_forms[self._column_of[key]] = Form(shape, dtype)

    def zeros(self, count: int) -> dict[Key, np.ndarray]:
        """The columns for `count` steps or rows, to be filled by `fill`."""
        return {
            column: np.zeros((count, *form.shape), form.dtype)
            for column, form in self._shared_forms.items()
        }

    def fill(
        self,
        columns: Mapping[Key, np.ndarray],
        places: np.ndarray,
        fields: Mapping[Key, np.ndarray],
    ) -> None:
        """Write one policy's `fields` into the `places` of `columns`."""
        for key, values in fields.items():
            flat_values = _flat(values)
            _flat(columns[self._column_of[key]])[places, : flat_values.shape[1]] = flat_values

    def unpadded(self, columns: Mapping[Key, torch.Tensor], policy: str) -> dict[Key, torch.Tensor]:
        """`columns`, which hold only entries of `policy`, with its fields in their own forms."""
        fields = {key: values for key, values in columns.items() if key not in self._shared_forms}
        for key, form in self._forms[policy].items():
            values = _flat(columns[self._column_of[key]].numpy())[:, : math.prod(form.shape)]
            values = values.reshape(len(values), *form.shape)
            fields[key] = torch.from_numpy(np.ascontiguousarray(values, form.dtype))
        return fields


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), math.prod(values.shape[1:]))


class BatchLayout:
    """How a batch holds the rows of the policies that `members` are."""

    def __init__(self, members: Sequence[NamedPolicy]) -> None:
        self.steps = SharedColumns({member.name: _step_forms(member) for member in members})
        self.rows = SharedColumns({member.name: _row_forms(member) for member in members})

    def batch_of(self, member: NamedPolicy, batch: Batch) -> Batch:
        """The rows of `member`, as a run of a single agent would have collected them.

        Each agent's part in an episode gets an `episode_id` of its own.
        """
        is_of_policy = batch.text["policy"] == member.name
        part = batch if is_of_policy.all() else batch[is_of_policy]
        rows = self.rows.unpadded(leaves(part.rows), member.name)
        steps = self.steps.unpadded(leaves(part.steps), member.name)
        numbers = {agent: number for number, agent in enumerate(member.agents)}
        agents = torch.tensor([numbers[agent] for agent in part.text["agent"]], dtype=torch.int64)
        rows[("agent_number",)] = agents
        rows[("episode_id",)] = rows[("episode_id",)] * len(member.agents) + agents
        return Batch(nest(rows, len(part)), nest(steps, part.num_steps), part.offsets, part.text)
