"""`Network`: an actor or an ensemble of critics, together with its optimiser.

Off-policy algorithms, built in or a user's own, are written with these. A `Network` can be called,
stepped down a loss and copied as a target network, and is saved with the algorithm's attributes.
"""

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
    """`count` ReLU networks with one output each, on a shared encoder of observations."""

    def __init__(self, policy: Policy, hidden: Sequence[int], count: int, of_actions: bool) -> None:
        super().__init__()
        self.encoder = Encoder(policy.observation_space, policy.config.channels, policy.config.cnn)
        inputs = self.encoder.size
        if of_actions:
            inputs += Encoder(policy.action_space, ()).size
        self.stacks = nn.ModuleList(_relu_stack([inputs, *hidden, 1]) for _ in range(count))


def _relu_stack(widths: Sequence[int]) -> nn.Sequential:
    """Linear layers from each of `widths` to the next, with a ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Network:
    """A network that an off-policy algorithm trains, with an Adam optimiser of its own.

    Make one with `Network.of_policy` or `Network.critics`, in the algorithm's `__init__`. On the
    fast path of a built-in algorithm, its dense layers are computed by the kernels.

    Args:
        module: A `Policy`, or an ensemble of critics.
        make: Builds another module of the same shape, for a target network.
    """

    def __init__(
        self, learner: Learner[Policy], module: Any, make: Callable[[], nn.Module]
    ) -> None:
        self._learner = learner
        self._policy = learner.policy
        self._module = module
        self._make = make
        self._is_target = False
        self._is_critic = isinstance(module, _Critics)
        self._model = module if self._is_critic else module.model

        self._stacks: Any
        """The dense layers that follow the encoder. A user's own model has none that we know of."""
        if self._is_critic:
            self._stacks = module.stacks
        elif module.config.id:
            self._stacks = []
        else:
            self._stacks = [module.model.actor]

        self.compiled_layers = None
        if learner.method == Method.KERNELS:
            # Imports Numba, which the plain path does without.
            from rllib_lite.algorithms.off_policy.compiled_layers import CompiledLayers

            self.compiled_layers = CompiledLayers(module, self._stacks)
            self._optimizer = self.compiled_layers.optimizer
        else:
            self._optimizer = FlatAdam(module)

    @classmethod
    def of_policy(cls, learner: Learner[Policy]) -> Network:
        """The learner's policy, from observations to its unmasked outputs, [n, size]."""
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
        """New critics, from observations and actions to a value by each, [count, n].

        Args:
            hidden: The widths of each critic's hidden layers.
            count: The number of critics.
            of_actions: Whether they also take actions, in the form of `Transitions.units`. If not,
                they are state values.
        """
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
        """The network's outputs for the leaves of `obs`, and for `actions` if it takes those.

        If `frozen`, a gradient reaches `actions` and not the weights. A target is always frozen.
        """
        frozen = frozen or self._is_target
        tree = self._policy.tree
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            if not self._stacks:
                # A user's model gets copies, since it may change its inputs, and no hidden state.
                model_outputs = self._model(tree.unflatten([leaf.clone() for leaf in obs]), [])
                return model_outputs[0].float()
            features = self._model.encoder(tree.unflatten(obs))
        if actions is not None:
            features = torch.cat([features, actions], 1)
        if self.compiled_layers:
            outputs = self.compiled_layers(features, frozen)
        else:
            outputs = torch.stack([_run_stack(stack, features, frozen) for stack in self._stacks])
        # The outputs are [stacks, n, size]. A critic's size is 1, and a policy has one stack.
        return outputs.squeeze(2 if self._is_critic else 0)

    @property
    def updates(self) -> int:
        """How many steps `descend` has taken."""
        return self._optimizer.steps_taken

    def descend(self, loss: Tensor, rate: float, max_grad_norm: float | None = None) -> None:
        """Take one step of Adam down the gradient of `loss`.

        Args:
            loss: A scalar. Any other network in it must have been called with `frozen=True`.
            rate: The learning rate.
            max_grad_norm: A larger gradient is scaled down to this norm.
        """
        loss.backward()
        if self.compiled_layers:
            self.compiled_layers.step(rate, max_grad_norm)
            return
        if max_grad_norm:
            nn.utils.clip_grad_norm_(self._optimizer.weights, max_grad_norm)
        self._optimizer.step(rate)
        self._optimizer.zero_grad()

    def follow(self, other: Network, share: float = 1.0) -> None:
        """Go `share` of the way to the weights of `other`: a Polyak average, or with 1 a copy."""
        self._optimizer.weights.lerp_(other._optimizer.weights, share)

    def state_dict(self) -> dict[str, Tensor]:
        """The weights and the optimiser's state, as far as a checkpoint needs them."""
        state = {}
        for prefix, part in self._saved_parts().items():
            for name, tensor in part.state_dict().items():
                state[f"{prefix}.{name}"] = tensor
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the network from an earlier `state_dict`."""
        for prefix, part in self._saved_parts().items():
            part.load_state_dict(section(state, prefix))

    def _saved_parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        if self._module is not self._policy:  # The policy's own weights are saved anyway.
            parts["weights"] = self._module
        if not self._is_target:
            parts["optimizer"] = self._optimizer
        return parts


def _run_stack(stack: nn.Module, features: Tensor, frozen: bool) -> Tensor:
    """The outputs of `stack`. If `frozen`, a gradient reaches `features` and not the weights."""
    if not frozen:
        return stack(features)
    weights = {name: parameter.detach() for name, parameter in stack.named_parameters()}
    return torch.func.functional_call(stack, weights, features)
