"""Exporting a policy as a program that runs without this package: ONNX or `torch.export`.

The program takes raw observations and gives greedy actions, as the environment takes them.
docs/export.md describes it for users.
"""

import contextlib
import io
import json
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rllib_lite.base.import_strings import require_extra
from rllib_lite.base.masks import MASK, is_in_observation
from rllib_lite.base.spaces import Leaf
from rllib_lite.control.model_trial import sample_observations
from rllib_lite.errors import InputError
from rllib_lite.policies.policy import Policy

_METADATA = "rllib_lite"
"""The key under which the file holds the description of its inputs and outputs."""
_EXAMPLE_ROWS = 3
"""The batch size that is traced. torch would take an axis of one for a constant."""


class _Greedy(nn.Module):
    """The exported program.

    Its inputs are the raw observation's leaves and then the recurrent state's tensors. Its outputs
    are the action's leaves and then the next state's tensors.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        policy = self.policy
        leaf_count = len(_input_leaves(policy))
        obs = list(inputs[:leaf_count])
        state = inputs[leaf_count:]
        if leaf_count < len(policy.tree.leaves):
            obs.append(_mask_inside(policy, obs))
        outputs, next_state = policy.step(obs, state)

        spaces = [leaf.space for leaf in policy.action_tree.leaves]
        widths = [math.prod(space.shape) for space in spaces]
        flat_leaves = policy.distribution.greedy(outputs).split(widths, 1)
        action_leaves = [
            flat.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))
            for flat, space in zip(flat_leaves, spaces, strict=True)
        ]
        return (*action_leaves, *next_state)


def _input_leaves(policy: Policy) -> tuple[Leaf, ...]:
    """The leaves that the program takes. A mask inside the observation is not asked for twice."""
    return policy.tree.observed if is_in_observation(policy.tree.space) else policy.tree.leaves


def _mask_inside(policy: Policy, obs: list[Tensor]) -> Tensor:
    """The flat action mask, from the leaves of an observation that holds it."""
    parts = [
        values.flatten(1)
        for leaf, values in zip(policy.tree.observed, obs, strict=True)
        if leaf.path[0] == MASK
    ]
    return torch.cat(parts, 1).bool()


def export_policy(policy: Policy, ending: str) -> tuple[bytes, dict[str, Any]]:
    """The exported file's contents, and the description of its inputs and outputs that it holds.

    Args:
        policy: The policy to export. It loses its dynamics model and its gradients.
        ending: .onnx, or .pt2 for `torch.export`.
    """
    if ending == ".onnx":
        require_extra("onnx", "onnx", "onnxscript")
    policy.dynamics_model = None
    policy.requires_grad_(False)
    program = _Greedy(policy).eval()
    initial_state = policy.initial_state()

    input_names = [leaf.name for leaf in _input_leaves(policy)]
    example_obs = sample_observations(policy, _EXAMPLE_ROWS)[: len(input_names)]
    example_state = [torch.stack([part] * _EXAMPLE_ROWS) for part in initial_state]
    example = (*example_obs, *example_state)
    output_names = [".".join(leaf.key("action")) for leaf in policy.action_tree.leaves]
    for index in range(len(initial_state)):
        input_names.append(f"state_in.{index}")
        output_names.append(f"state_out.{index}")
    description = {
        "format": "policy",
        "version": 1,
        "inputs": _signature(input_names, example),
        "outputs": _signature(output_names, program(*example)),
        "initial_state": [part.tolist() for part in initial_state],
    }

    with _quietly():
        any_batch_size = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
        exported = torch.export.export(program, example, dynamic_shapes=(any_batch_size,))
        if ending == ".pt2":
            file = io.BytesIO()
            torch.export.save(exported, file, extra_files={_METADATA: json.dumps(description)})
            return file.getvalue(), description
        onnx = torch.onnx.export(
            exported, input_names=input_names, output_names=output_names, verbose=False
        )
        assert onnx is not None
        onnx.model.metadata_props[_METADATA] = json.dumps(description)
        return onnx.model_proto.SerializeToString(), description


def _signature(names: list[str], tensors: tuple[Tensor, ...]) -> list[dict[str, Any]]:
    """The name, the dtype and the shape without the batch axis, for each of `tensors`."""
    signature = []
    for name, tensor in zip(names, tensors, strict=True):
        dtype = str(tensor.dtype).removeprefix("torch.")
        signature.append({"name": name, "dtype": dtype, "shape": list(tensor.shape[1:])})
    return signature


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch's exporters, and turn their failure into a short `InputError`.

    They print pages about their own workings, also when they succeed.
    """
    level_before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"torch cannot export this model: {cause:.300}. Its forward must take any batch size "
            "and not branch on values; load_policy runs it as it is"
        ) from error
    finally:
        logging.disable(level_before)
