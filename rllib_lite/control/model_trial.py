"""A short trial of the user's own model, which says what was expected and what came."""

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
_BATCH, _TIME = 5, 7


class ModelTrial:
    def __init__(self, policy: Policy, name: str, critic: bool) -> None:
        self._policy, self._model, self._name, self._critic = policy, policy.model, name, critic

    def run(self) -> None:
        for name, parameter in self._model.named_parameters():
            if isinstance(parameter, nn.UninitializedParameter) or (
                parameter.requires_grad and parameter.dtype != torch.float32
            ):
                self._refuse(f"its parameter {name} is lazy or not float32; make it so")
        initial = self._call("initial_state()", getattr(self._model, "initial_state", list))
        if not _is_state(initial):
            self._refuse(f"initial_state() gave {_describe(initial)}; give a list of tensors")
        for leading in ((1, 1), (_BATCH, _TIME)) if initial else ((1,), (_BATCH,)):
            total = self._forward(leading, initial)
        if initial:
            self._compare_with_single_steps(initial)
        if not total.requires_grad:
            self._refuse("its outputs depend on no parameter that can be trained")
        self._call("the backward pass", total.backward)
        parameters = self._model.named_parameters()
        unused = [name for name, one in parameters if one.requires_grad and one.grad is None]
        if unused and self._critic:
            _log.warning("%s: no gradient reaches %s.", self._name, ", ".join(unused))

    def _forward(self, leading: tuple[int, ...], initial: Sequence[Tensor]) -> Tensor:
        """Returns a sum of all that training would take from the pass."""
        policy, state = (
            self._policy,
            [part.repeat(leading[0], *[1] * part.ndim) for part in initial],
        )
        obs = policy.normalize(sample_observations(policy, *leading))
        call = f"forward(obs, state), where obs is {_describe(policy.tree.unflatten(obs))},"
        result = self._call(call, self._model, policy.tree.unflatten(obs), list(state))
        if not (isinstance(result, tuple | list) and len(result) == 2 and _is_state(result[1])):
            self._refuse(
                f"{call} gave {_describe(result)}; give (outputs, state), where state is a list "
                "of tensors, or [] without memory"
            )
        outputs, after = result
        self._expect(f"{call} gave the outputs", outputs, (*leading, policy.distribution.size))
        if _describe(list(after)) != _describe(state):
            self._refuse(
                f"{call} gave the state {_describe(list(after))}; by its initial_state() that "
                f"should be {_describe(state)}"
            )
        if not self._critic:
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
    def _compare_with_single_steps(self, initial: Sequence[Tensor]) -> None:
        """Collection goes step by step, and training in windows. A noisy model cannot be told."""
        policy, obs = self._policy, sample_observations(self._policy, 1, _TIME)

        def outputs(size: int) -> Tensor:
            state, found = [part[None].clone() for part in initial], []
            for window in zip(*(leaf.clone().split(size, 1) for leaf in obs), strict=True):
                own, state = policy(policy.normalize(window), state)
                found.append(own)
            return torch.cat(found, 1)

        whole = outputs(_TIME)
        gap = (outputs(1) - whole).abs().max()
        if torch.equal(whole, outputs(_TIME)) and gap > 1e-3 * whole.abs().max():
            self._refuse(
                f"{_TIME} steps at once and one by one give outputs that differ by {gap:.2g}; "
                "return the state after the last step, and let no step see a later one"
            )

    def _expect(self, what: str, found: Any, shape: tuple[int, ...]) -> None:
        if _describe(found) != (wanted := _describe(torch.empty(shape))):
            self._refuse(f"{what} {_describe(found)}; give {wanted}")
        if not found.isfinite().all():
            self._refuse(f"{what} NaN or infinity")

    def _call(self, what: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except FAILURES as error:
            self._refuse(f"{what} raised:\n{own_traceback(error)}")

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(f"the model {self._name} failed its trial: {cause}") from None


def sample_observations(policy: Policy, *leading: int) -> list[Tensor]:
    """Raw leaves, [*leading, ...]. Floats stay within 1, since a bound may be 1e38."""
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
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_describe(one)}" for key, one in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_describe, value))}]"
    return "None" if value is None else f"a {type(value).__name__}"
