"""Starting a policy from another run's weights, as `--from` does for either kind of agent."""

from collections.abc import Mapping

from torch import Tensor, nn

from rllib_lite.errors import StartingWeightsError


def take_weights(
    policy: nn.Module, weights: Mapping[str, Tensor], optional: tuple[str, ...]
) -> None:
    """Load `weights` into `policy`, or refuse them if a tensor is missing or has another shape.

    Either side may lack the tensors whose names start with one of `optional`.
    """
    policy_weights = policy.state_dict()
    for name in sorted(weights.keys() | policy_weights.keys()):
        is_in_both = name in weights and name in policy_weights
        if not is_in_both and name.startswith(optional):
            continue
        stored_shape = _shape_of(name, weights)
        policy_shape = _shape_of(name, policy_weights)
        if stored_shape != policy_shape:
            raise StartingWeightsError(
                f"{name} is {stored_shape} there and {policy_shape} here. Keep that run's `model` "
                "settings and spaces"
            )
    policy.load_state_dict(weights, strict=False)


def _shape_of(name: str, weights: Mapping[str, Tensor]) -> list[int] | str:
    return list(weights[name].shape) if name in weights else "absent"
