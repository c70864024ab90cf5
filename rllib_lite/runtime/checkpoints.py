"""A learner's state as one safetensors file. docs/formats.md describes the format."""

import hashlib
import json
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from rllib_lite.algorithms.learner import Learner, section
from rllib_lite.errors import InputError
from rllib_lite.policies.building import policy_from
from rllib_lite.runtime.files import RunFiles, state_name
from rllib_lite.runtime.records import File, Metrics, Trained

CHECKPOINT_VERSION = 1
_METADATA = "rllib_lite"
_OPTIONAL = ("model.critic", "dynamics_model", "value_head")


def write_state(
    files: RunFiles, learner: Learner, iteration: int, metrics: Metrics, name: str | None = None
) -> Trained:
    state = {name: tensor.cpu().contiguous() for name, tensor in learner.state().items()}
    facts = {"format": "checkpoint", "version": CHECKPOINT_VERSION, "iteration": iteration}
    # Under one key: safetensors orders several at random, and equal states must give equal files.
    metadata = {_METADATA: json.dumps(facts | {"policy": learner.policy.blueprint()})}
    file = files.write(name or state_name(iteration), _serialized(state, metadata), flush=False)
    digest = weights_digest(section(state, "policy"))
    return Trained(state=file, weights_digest=digest, metrics=metrics)


def _serialized(state: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    try:  # The same bytes in a quarter of the time, but NumPy has no bfloat16.
        return safetensors.numpy.save({name: t.numpy() for name, t in state.items()}, metadata)
    except TypeError:  # Copies, since views that share storage are refused.
        return safetensors.torch.save({name: t.clone() for name, t in state.items()}, metadata)


def read_state(files: RunFiles, file: File) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the blueprint of the policy."""
    data = files.read(file)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    facts = json.loads(header["__metadata__"][_METADATA])
    if facts["version"] > CHECKPOINT_VERSION:
        raise InputError(
            f"{files.root / file.path} has checkpoint format version {facts['version']}, and this "
            f"rllib-lite reads up to {CHECKPOINT_VERSION}; upgrade rllib-lite"
        )
    return safetensors.torch.load(data), facts["policy"]


def read_policy(files: RunFiles, file: File) -> Any:
    state, blueprint = read_state(files, file)
    policy = policy_from(blueprint)
    policy.load_state_dict(section(state, "policy"))
    return policy


def take_weights(policy: Any, files: RunFiles, file: File) -> None:
    """Start `policy` from another run's weights. Either may lack a critic or dynamics."""
    state, blueprint = read_state(files, file)
    theirs, ours = section(state, "policy"), policy.state_dict()
    if blueprint.get("base") != policy.blueprint().get("base"):
        raise InputError("the run of --from has another base model; keep its `language.model`")
    for name in sorted(theirs.keys() | ours.keys()):
        shapes = [list(side[name].shape) if name in side else "absent" for side in (theirs, ours)]
        if shapes[0] != shapes[1] and not ("absent" in shapes and name.startswith(_OPTIONAL)):
            raise InputError(
                f"the weights of --from do not fit this run: {name} is {shapes[0]} there and "
                f"{shapes[1]} here. Keep that run's `model` settings and spaces"
            )
    policy.load_state_dict(theirs, strict=False)


def weights_digest(weights: dict[str, Tensor]) -> str:
    """SHA-256 of the names and bytes of a policy's tensors, normalisers included."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
