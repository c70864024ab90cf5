"""The networks that an off-policy algorithm trains, each with its optimiser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.fast_paths import Method
from rllib_lite.policies.encoders import Encoder
from rllib_lite.policies.policy import Policy
from rllib_lite.storage.checkpoints import section


class _Critics(nn.Module):
    def __init__(self, policy: Policy, hidden: Sequence[int], count: int, of_actions: bool) -> None:
        super().__init__()
        self.encoder = Encoder(policy.observation_space, policy.config.channels, policy.config.cnn)
        inputs = self.encoder.size + of_actions * Encoder(policy.action_space, ()).size
        widths = list(pairwise([inputs, *hidden, 1]))
        self.stacks = nn.ModuleList(
            nn.Sequential(*[own for pair in widths for own in (nn.Linear(*pair), nn.ReLU())][:-1])
            for _ in range(count)
        )


class Network:
    """Make one with `Network.of_policy` or `Network.critics`, in the algorithm's `__init__`.

    On the fast path of a built-in algorithm, its dense layers are computed by the kernels.
    """

    def __init__(
        self, learner: Learner[Policy], module: Any, make: Callable[[], nn.Module]
    ) -> None:
        self._learner, self._module, self._make = learner, module, make
        self._policy, self._is_target = learner.policy, False
        self._is_critic = isinstance(module, _Critics)
        self._model = model = module if self._is_critic else module.model
        is_ours = self._is_critic or not module.config.id
        self._stacks = (model.stacks if self._is_critic else [model.actor]) if is_ours else []
        self.compiled_layers = None
        if learner.method == Method.KERNELS:
            # Imports Numba, which the plain path does without.
            from rllib_lite.algorithms.off_policy.compiled_layers import CompiledLayers

            self.compiled_layers = CompiledLayers(module, self._stacks)
        self._optimizer = (
            self.compiled_layers.optimizer if self.compiled_layers else FlatAdam(module)
        )

    @classmethod
    def of_policy(cls, learner: Learner[Policy]) -> Network:
        """From observations to the policy's outputs, [n, size], with no action ruled out."""
        policy = learner.policy
        return cls(learner, policy, partial(Policy.from_spec, policy.spec()))

    @classmethod
    def critics(
        cls,
        learner: Learner[Policy],
        hidden: Sequence[int],
        count: int = 2,
        *,
        of_actions: bool = True,
    ) -> Network:
        """From observations, and actions in units, to a value by each critic, [count, n]."""
        make = partial(_Critics, learner.policy, hidden, count, of_actions)
        return cls(learner, make(), make)

    def target(self) -> Network:
        """A copy that is never trained, and can `follow` this one."""
        module = self._make().to(self._learner.device)
        module.load_state_dict(self._module.state_dict())
        copy = Network(self._learner, module, self._make)
        copy._is_target = True
        return copy

    def __call__(
        self, obs: Sequence[Tensor], actions: Tensor | None = None, *, frozen: bool = False
    ) -> Tensor:
        """If `frozen`, a gradient reaches `actions` and not the weights."""
        frozen, tree = frozen or self._is_target, self._policy.tree
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            if not self._stacks:  # Copies, since a user's model may change its inputs.
                return self._model(tree.unflatten([leaf.clone() for leaf in obs]), [])[0].float()
            features = self._model.encoder(tree.unflatten(obs))
        if actions is not None:
            features = torch.cat([features, actions], 1)
        if self.compiled_layers:
            outputs = self.compiled_layers(features, frozen)
        else:
            outputs = torch.stack([_through(stack, features, frozen) for stack in self._stacks])
        return outputs.squeeze(2 if self._is_critic else 0)

    @property
    def updates(self) -> int:
        """How often it has descended."""
        return self._optimizer.steps_taken

    def descend(self, loss: Tensor, rate: float, max_grad_norm: float | None = None) -> None:
        """One step of Adam down the gradient of `loss`, in which other networks are frozen."""
        loss.backward()
        if self.compiled_layers:
            return self.compiled_layers.step(rate, max_grad_norm)
        if max_grad_norm:
            nn.utils.clip_grad_norm_(self._optimizer.weights, max_grad_norm)
        self._optimizer.step(rate)
        self._optimizer.zero_grad()

    def follow(self, other: Network, share: float = 1.0) -> None:
        """Go `share` of the way to the weights of `other`."""
        self._optimizer.weights.lerp_(other._optimizer.weights, share)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{part}.{name}": own
            for part, held in self._parts()
            for name, own in held.state_dict().items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for part, held in self._parts():
            held.load_state_dict(section(state, part))

    def _parts(self) -> list[tuple[str, Any]]:
        """The policy's own weights are saved anyway."""
        weights = [("weights", self._module)] * (self._module is not self._policy)
        return weights + [("optimizer", self._optimizer)] * (not self._is_target)


def _through(stack: nn.Module, features: Tensor, frozen: bool) -> Tensor:
    if not frozen:
        return stack(features)
    weights = {name: own.detach() for name, own in stack.named_parameters()}
    return torch.func.functional_call(stack, weights, features)
