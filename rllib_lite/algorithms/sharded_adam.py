"""Adam for a model that is sharded over several learners.

It takes the same steps as `FlatAdam`, and its state has the same names, so a run can go on with
either. It keeps no flat vector, since FSDP2 decides where weights and gradients lie.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rllib_lite.algorithms.optimizer import FlatAdam, adam_step
from rllib_lite.base.sharding import copy_into, is_sharded, local_part


class ShardedAdam:
    """Optimises the parameters of `module` that require a gradient.

    Each learner keeps the moments of its own rows, and steps those rows.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parameters = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        self.param_groups: list[dict[str, Any]] = [{"params": list(self._parameters.values())}]
        self._state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self._state[f"mean.{name}"] = torch.zeros_like(parameter)
            self._state[f"square.{name}"] = torch.zeros_like(parameter)
        self._state["steps"] = torch.zeros((), device=parameter.device)

    def zero_grad(self) -> None:
        """Free the gradients. FSDP2 makes them anew, layer by layer, as activations are freed."""
        for parameter in self._parameters.values():
            parameter.grad = None

    def step(self, learning_rate: float) -> None:
        """Take one step of Adam on the present gradient, and free that."""
        steps = self._state["steps"]
        for name, parameter in self._parameters.items():
            weights = local_part(parameter).detach()
            if not weights.numel():  # A tensor may have fewer rows than there are learners.
                continue
            gradient = torch.zeros_like(weights) if parameter.grad is None else parameter.grad
            adam_step(
                weights,
                local_part(gradient),
                local_part(self._state[f"mean.{name}"]),
                local_part(self._state[f"square.{name}"]),
                steps.clone(),
                learning_rate,
            )
        steps += 1
        self.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        """The number of steps, and the sharded moments by parameter name."""
        return self._state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy in the moments and the step count of an earlier `state_dict`."""
        for name, tensor in self._state.items():
            copy_into(tensor, state[name])


def adam_for(module: nn.Module) -> FlatAdam | ShardedAdam:
    """The Adam optimiser that suits `module`, which may be sharded."""
    if any(is_sharded(parameter) for parameter in module.parameters()):
        return ShardedAdam(module)
    return FlatAdam(module)
