"""Starting from the weights of another algorithm's policy, whose action distribution may differ.

For Box actions, a Gaussian head has one output for each mean, and a parameter for the log standard
deviations. A squashed head, as SAC has, gives both as outputs. So the last layer is converted.
"""

import torch
from torch import Tensor

from rllib_lite.policies.policy import Policy
from rllib_lite.storage.checkpoints import State

_RANDOM_SHARE = "distribution.random_share"
_LOG_STD = "distribution.log_std"


def for_head_of(policy: Policy, start: State) -> dict[str, Tensor]:
    """The weights of `start`, in the form that the head of `policy` needs."""
    weights = dict(start.weights)
    new_weights = policy.state_dict()
    # A run that starts from weights plays its first batch with them, and not at random.
    weights.pop(_RANDOM_SHARE, None)
    if _RANDOM_SHARE in new_weights:
        weights[_RANDOM_SHARE] = torch.zeros(())

    was_squashed = start.spec["head"] == "squashed"
    is_squashed = policy.head == "squashed"
    if was_squashed == is_squashed:
        return weights

    last_layer = f"model.actor.{len(policy.model.actor) - 1}"
    weight = weights[f"{last_layer}.weight"]
    bias = weights[f"{last_layer}.bias"]
    if was_squashed:
        # Keep the outputs for the means. The standard deviation starts as in a new policy.
        weight = weight.chunk(2)[0]
        bias = bias.chunk(2)[0]
        weights[_LOG_STD] = new_weights[_LOG_STD]
    else:
        # Add outputs that give the learned log standard deviation, whatever the observation.
        weight = torch.cat([weight, 0 * weight])
        bias = torch.cat([bias, weights.pop(_LOG_STD)])
    return weights | {f"{last_layer}.weight": weight, f"{last_layer}.bias": bias}
