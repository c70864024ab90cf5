"""Adam over one flat vector of parameters, which all built-in algorithms optimise with.

`kernels/adam.py` takes the same step on the fast path on a CPU.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from rllib_lite.kernels.layout import LINE, padded

BETAS = (0.9, 0.999)
EPSILON = 1e-5


def adam_step(
    weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, steps: Tensor, rate: float
) -> None:
    """Take one step of Adam. The weights, their two moments and the count `steps` are changed."""
    adam(
        params=[weights],
        grads=[gradient],
        exp_avgs=[mean],
        exp_avg_sqs=[square],
        max_exp_avg_sqs=[],
        state_steps=[steps],
        fused=True,
        lr=rate,
        beta1=BETAS[0],
        beta2=BETAS[1],
        weight_decay=0.0,
        eps=EPSILON,
        amsgrad=False,
        maximize=False,
    )


class Place(NamedTuple):
    """Where a parameter's entries lie in the flat vector."""

    strides: tuple[int, ...]
    offset: int


class FlatAdam:
    """An Adam optimiser that makes a module's parameters and gradients views into two vectors.

    Zeroing, clipping, summing over learners and stepping are then one operation each. For a
    small network that is most of the cost of an optimiser.

    Args:
        module: Its parameters that require a gradient are optimised.
        places: Fixed places for some parameters, such as the layout that the kernels read.
        size: How many entries at the start of the vector are set aside for `places`. The other
            parameters follow, each contiguous.
    """

    def __init__(
        self, module: nn.Module, places: dict[Tensor, Place] | None = None, size: int = 0
    ) -> None:
        self._parameters = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        self._places = dict(places or {})
        for parameter in self._parameters.values():
            if parameter not in self._places:
                contiguous_strides = torch.empty(parameter.shape, device="meta").stride()
                self._places[parameter] = Place(contiguous_strides, size)
                size += parameter.numel()
        if places:
            size = padded(size, LINE)  # The kernels work on whole lines.

        self.weights = parameter.new_zeros(size)  # With the parameters' dtype and device.
        self.gradient = torch.zeros_like(self.weights)
        self.weights.grad = self.gradient
        self.param_groups: list[dict[str, Any]] = [{"params": [self.weights]}]
        self._mean = torch.zeros_like(self.weights)
        self._square = torch.zeros_like(self.weights)
        self._steps = self.weights.new_zeros(())

        weight_views = self._views(self.weights)
        gradient_views = self._views(self.gradient)
        for name, parameter in self._parameters.items():
            weight_views[name].copy_(parameter.data)
            parameter.data = weight_views[name]
            parameter.grad = gradient_views[name]
        self._state = {
            "steps": self._steps,
            **{f"mean.{name}": view for name, view in self._views(self._mean).items()},
            **{f"square.{name}": view for name, view in self._views(self._square).items()},
        }

    @property
    def vectors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weights and their two moments, for a back end that takes the steps itself."""
        return self.weights, self._mean, self._square

    @property
    def steps_taken(self) -> int:
        """The number of steps so far. A back end that takes steps itself must add them here."""
        return int(self._steps)

    @steps_taken.setter
    def steps_taken(self, count: int) -> None:
        self._steps.fill_(count)

    def zero_grad(self) -> None:
        """Set every parameter's gradient to zero."""
        self.gradient.zero_()

    def step(self, learning_rate: float) -> None:
        """Take one step of Adam on the present gradient."""
        adam_step(self.weights, self.gradient, self._mean, self._square, self._steps, learning_rate)

    def state_dict(self) -> dict[str, Tensor]:
        """Views of the moments by parameter name, so that the format outlives the flat layout."""
        return self._state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy in the moments and the step count of an earlier `state_dict`."""
        for name, view in self._state.items():
            view.copy_(state[name])

    def _views(self, vector: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of `vector`, in the parameter's shape."""
        views = {}
        for name, parameter in self._parameters.items():
            place = self._places[parameter]
            views[name] = vector.as_strided(parameter.shape, place.strides, place.offset)
        return views
