"""Adam over one flat vector of parameters."""

import torch
from torch import Tensor, nn


class FlatAdam:
    """Makes the module's parameters and gradients views into two vectors.

    Zeroing, clipping, summing over learners and stepping are then one operation each. For a
    small network that is most of the cost of an optimiser.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.weights = torch.cat([p.detach().flatten() for p in self._parameters.values()])
        self.gradient = torch.zeros_like(self.weights)
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.vectors = self.weights, self._mean, self._square
        self._steps = self.weights.new_zeros(())
        weights, gradients = self._by_name(self.weights), self._by_name(self.gradient)
        for name, parameter in self._parameters.items():
            parameter.data, parameter.grad = weights[name], gradients[name]
        self._state = {
            "steps": self._steps,
            **{f"mean.{name}": view for name, view in self._by_name(self._mean).items()},
            **{f"square.{name}": view for name, view in self._by_name(self._square).items()},
        }

    def step(self, learning_rate: float) -> None:
        # The kernel behind torch.optim.Adam(fused=True), whose checks cost ten times as much.
        torch._fused_adam_(
            [self.weights],
            [self.gradient],
            [self._mean],
            [self._square],
            [],
            [self._steps.add_(1)],
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-5,
            amsgrad=False,
            maximize=False,
        )

    def spoiled(self) -> list[str]:
        """The parameters whose gradient is not finite."""
        return [name for name, g in self._by_name(self.gradient).items() if not g.isfinite().all()]

    def state(self) -> dict[str, Tensor]:
        """Views of the moments by parameter name, so that the format outlives the flat layout."""
        return self._state

    def load(self, state: dict[str, Tensor]) -> None:
        for name, view in self.state().items():
            view.copy_(state[name])

    def _by_name(self, vector: Tensor) -> dict[str, Tensor]:
        parameters = self._parameters
        parts = vector.split([parameter.numel() for parameter in parameters.values()])
        return {n: part.view_as(parameters[n]) for n, part in zip(parameters, parts, strict=True)}
