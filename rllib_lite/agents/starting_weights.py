"""Starting a policy from another run's weights."""

from collections.abc import Mapping

from torch import Tensor, nn

from rllib_lite.errors import StartingWeightsError


def take_weights(
    policy: nn.Module, theirs: Mapping[str, Tensor], optional: tuple[str, ...]
) -> None:
    """Either side may lack the tensors whose names start with one of `optional`."""
    ours = policy.state_dict()
    for name in sorted(theirs.keys() | ours.keys()):
        shapes = [list(side[name].shape) if name in side else "absent" for side in (theirs, ours)]
        if shapes[0] != shapes[1] and not ("absent" in shapes and name.startswith(optional)):
            raise StartingWeightsError(
                f"{name} is {shapes[0]} there and {shapes[1]} here. Keep that run's `model` "
                "settings and spaces"
            )
    policy.load_state_dict(theirs, strict=False)
