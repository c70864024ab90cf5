"""A policy as a program that runs without this package. docs/export.md describes it."""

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


class _Greedy(nn.Module):
    """Takes the raw leaves and the state. Gives the action's leaves and the next state."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        policy, count = self.policy, len(_input_leaves(self.policy))
        obs = list(inputs[:count])
        if count < len(policy.tree.leaves):
            each = zip(policy.tree.observed, obs, strict=True)
            parts = [own.flatten(1) for leaf, own in each if leaf.path[0] == MASK]
            obs.append(torch.cat(parts, 1).bool())
        outputs, state = policy.step(obs, inputs[count:])
        spaces = [leaf.space for leaf in policy.action_tree.leaves]
        actions = policy.distribution.greedy(outputs).split(
            [math.prod(own.shape) for own in spaces], 1
        )
        return *(
            action.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))
            for action, space in zip(actions, spaces, strict=True)
        ), *state


def _input_leaves(policy: Policy) -> tuple[Leaf, ...]:
    """A mask that is part of the observation is not asked for twice."""
    return policy.tree.observed if is_in_observation(policy.tree.space) else policy.tree.leaves


def export_policy(policy: Policy, ending: str) -> tuple[bytes, dict[str, Any]]:
    """The file's contents, and the description of its inputs and outputs that it holds."""
    if ending == ".onnx":
        require_extra("onnx", "onnx", "onnxscript")
    policy.dynamics_model = None
    program, initial = _Greedy(policy.requires_grad_(False)).eval(), policy.initial_state()
    # Three rows, since torch takes an axis of one for a constant.
    inputs = [leaf.name for leaf in _input_leaves(policy)]
    obs = sample_observations(policy, 3)[: len(inputs)]
    example = (*obs, *(torch.stack([part] * 3) for part in initial))
    inputs += [f"state_in.{at}" for at in range(len(initial))]
    outputs = [".".join(leaf.key("action")) for leaf in policy.action_tree.leaves]
    outputs += [f"state_out.{at}" for at in range(len(initial))]
    facts = {
        "format": "policy",
        "version": 1,
        "inputs": _signature(inputs, example),
        "outputs": _signature(outputs, program(*example)),
        "initial_state": [part.tolist() for part in initial],
    }
    with _quietly():
        shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
        exported = torch.export.export(program, example, dynamic_shapes=shapes)
        if ending == ".pt2":
            torch.export.save(
                exported, file := io.BytesIO(), extra_files={_METADATA: json.dumps(facts)}
            )
            return file.getvalue(), facts
        onnx = torch.onnx.export(exported, input_names=inputs, output_names=outputs, verbose=False)
        assert onnx is not None
        onnx.model.metadata_props[_METADATA] = json.dumps(facts)
        return onnx.model_proto.SerializeToString(), facts


def _signature(names: list[str], tensors: tuple[Tensor, ...]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": str(one.dtype).removeprefix("torch."), "shape": list(one.shape[1:])}
        for name, one in zip(names, tensors, strict=True)
    ]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters print pages about their own workings, also when they succeed."""
    before = logging.root.manager.disable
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
        logging.disable(before)
