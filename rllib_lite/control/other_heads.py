"""Starting from the weights of another algorithm's policy, whose outputs may differ."""

import torch
from torch import Tensor

from rllib_lite.policies.policy import Policy
from rllib_lite.storage.checkpoints import State

_SHARE, _SPREAD = "distribution.random_share", "distribution.log_std"


def for_head_of(policy: Policy, start: State) -> dict[str, Tensor]:
    """`start`'s weights as `policy` has them. The first batch of such a run is not random."""
    weights, ours, theirs = start.weights, policy.state_dict(), start.spec["head"]
    weights.pop(_SHARE, None)
    if _SHARE in ours:
        weights[_SHARE] = torch.zeros(())
    if (theirs == "squashed") == (policy.head == "squashed"):
        return weights
    last = f"model.actor.{len(policy.model.actor) - 1}"
    weight, bias = weights[f"{last}.weight"], weights[f"{last}.bias"]
    if theirs == "squashed":
        weight, bias, weights[_SPREAD] = weight.chunk(2)[0], bias.chunk(2)[0], ours[_SPREAD]
    else:
        weight, bias = torch.cat([weight, 0 * weight]), torch.cat([bias, weights.pop(_SPREAD)])
    return weights | {f"{last}.weight": weight, f"{last}.bias": bias}
