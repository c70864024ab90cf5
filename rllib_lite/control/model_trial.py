"""A short trial of the model that `model.id` names, before a run starts.

The model is called on sample observations as collecting and training are going to call it. If it
breaks the contract in docs/models.md, the error says what was expected and what came.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from rllib_lite.errors import FAILURES, InputError, own_traceback
from rllib_lite.policies.policy import Policy

_log = logging.getLogger(__name__)
# Unlike each other and the usual sizes, so that swapped axes show.
_BATCH = 5
_TIME = 7
_TOLERANCE = 1e-3
"""How far single steps may be from a whole sequence, as a share of the largest output."""


class ModelTrial:
    """Tries the model of `policy`, which messages call `name`."""

    def __init__(self, policy: Policy, name: str) -> None:
        self._policy = policy
        self._model = policy.model
        self._name = name

    def run(self) -> None:
        """Raise `InputError` if the model breaks its contract."""
        self._check_parameters()
        initial_state = self._call("initial_state()", getattr(self._model, "initial_state", list))
        if not _is_state(initial_state):
            self._refuse(f"initial_state() gave {_describe(initial_state)}; give a list of tensors")

        if initial_state:
            self._forward((1, 1), initial_state)
            total = self._forward((_BATCH, _TIME), initial_state)
            self._compare_with_single_steps(initial_state)
        else:
            self._forward((1,), initial_state)
            total = self._forward((_BATCH,), initial_state)
        self._check_gradients(total)

    def _check_parameters(self) -> None:
        for name, parameter in self._model.named_parameters():
            is_lazy = isinstance(parameter, nn.UninitializedParameter)
            if is_lazy or (parameter.requires_grad and parameter.dtype != torch.float32):
                self._refuse(f"its parameter {name} is lazy or not float32; make it so")

    def _check_gradients(self, total: Tensor) -> None:
        """Run the backward pass from `total`, and warn of parameters that it does not reach."""
        if not total.requires_grad:
            self._refuse("its outputs depend on no parameter that can be trained")
        self._call("the backward pass", total.backward)
        unused = [
            name
            for name, parameter in self._model.named_parameters()
            if parameter.requires_grad and parameter.grad is None
        ]
        # In a run without a critic, a model's value head rightly gets no gradient.
        if unused and self._policy.has_critic:
            _log.warning("%s: no gradient reaches %s.", self._name, ", ".join(unused))

    def _forward(self, leading: tuple[int, ...], initial_state: Sequence[Tensor]) -> Tensor:
        """Check one forward pass, and return the sum of all that training would take from it.

        `leading` is (batch,), or (batch, time) for a recurrent model.
        """
        policy = self._policy
        state = [torch.stack([part] * leading[0]) for part in initial_state]
        obs = policy.tree.unflatten(policy.normalize(sample_observations(policy, *leading)))
        call = f"forward(obs, state), where obs is {_describe(obs)},"
        result = self._call(call, self._model, obs, list(state))
        if not (isinstance(result, tuple | list) and len(result) == 2 and _is_state(result[1])):
            self._refuse(
                f"{call} gave {_describe(result)}; give (outputs, state), where state is a list "
                "of tensors, or [] without memory"
            )
        outputs, next_state = result
        self._expect(f"{call} gave the outputs", outputs, (*leading, policy.distribution.size))
        if _describe(next_state) != _describe(state):
            self._refuse(
                f"{call} gave the state {_describe(next_state)}; by its initial_state() that "
                f"should be {_describe(state)}"
            )
        if not policy.has_critic:
            return outputs.sum()
        if not hasattr(self._model, "value_function"):
            self._refuse(
                "it has no value_function(), which PPO needs for the values of the last forward; "
                "add one, or choose an algorithm.estimator without a critic"
            )
        values = self._call("value_function()", self._model.value_function)
        self._expect("value_function() gave", values, leading)
        return outputs.sum() + values.sum()

    @torch.no_grad()
    def _compare_with_single_steps(self, initial_state: Sequence[Tensor]) -> None:
        """Refuse a recurrent model whose outputs depend on how many steps it gets at once.

        Collecting goes step by step, and training takes whole sequences. A model with random
        outputs cannot be checked, and passes.
        """
        policy = self._policy
        obs = sample_observations(policy, 1, _TIME)

        def outputs_by(steps_per_call: int) -> Tensor:
            state = [part[None].clone() for part in initial_state]
            pieces_by_leaf = [leaf.clone().split(steps_per_call, 1) for leaf in obs]
            all_outputs = []
            for piece in zip(*pieces_by_leaf, strict=True):
                outputs, state = policy(policy.normalize(piece), state)
                all_outputs.append(outputs)
            return torch.cat(all_outputs, 1)

        at_once = outputs_by(_TIME)
        gap = (outputs_by(1) - at_once).abs().max()
        is_repeatable = torch.equal(at_once, outputs_by(_TIME))
        if is_repeatable and gap > _TOLERANCE * at_once.abs().max():
            self._refuse(
                f"{_TIME} steps at once and one by one give outputs that differ by {gap:.2g}; "
                "return the state after the last step, and let no step see a later one"
            )

    def _expect(self, what: str, value: Any, shape: tuple[int, ...]) -> None:
        """Refuse a `value` that is not a finite float32 tensor of this `shape`."""
        expected = _describe(torch.empty(shape))
        if _describe(value) != expected:
            self._refuse(f"{what} {_describe(value)}; give {expected}")
        if not value.isfinite().all():
            self._refuse(f"{what} NaN or infinity")

    def _call(self, what: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call the user's code, and refuse the model if that raises."""
        try:
            return function(*args)
        except FAILURES as error:
            self._refuse(f"{what} raised:\n{own_traceback(error)}")

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(f"the model {self._name} failed its trial: {cause}") from None


def sample_observations(policy: Policy, *leading: int) -> list[Tensor]:
    """Random raw observations for `policy`, as leaves of shape [*leading, ...].

    Floats stay within 1 where the bounds allow, since a bound may be 1e38. All actions are legal.
    """
    leaves = []
    for leaf in policy.tree.leaves:
        space = copy.deepcopy(leaf.space)
        space.seed(0)
        values = np.array([space.sample() for _ in range(np.prod(leading))], space.dtype)
        if values.dtype.kind == "f":
            values = np.nan_to_num(values).clip(-1, 1).clip(space.low, space.high)
        leaves.append(torch.from_numpy(values.reshape(*leading, *space.shape)))
    if policy.is_masked:
        leaves[-1].fill_(True)
    return leaves


def _is_state(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(part, Tensor) for part in value)


def _describe(value: Any) -> str:
    """The types and shapes in `value`, for a message."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_describe(part)}" for key, part in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "[" + ", ".join(_describe(part) for part in value) + "]"
    return "None" if value is None else f"a {type(value).__name__}"
