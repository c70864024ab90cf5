"""The fast path of `Objective.backward`: the built-in tanh network on a CPU, without autograd.

Actor and critic run as one batch of two, so that each of two threads keeps to one network's
memory. Arrays are [network, features, steps]. A test holds the result equal to the plain path.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rllib_lite.algorithms.objective import Coefficients, Objective, Samples
from rllib_lite.policies.distributions import Gaussian
from rllib_lite.policies.networks import is_plain
from rllib_lite.policies.policy import Policy

_ONE, _TWO = torch.tensor(1.0), torch.tensor(2.0)  # A Python number is converted on every call.
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


def is_fusable(policy: Policy) -> bool:
    return (
        is_plain(model := policy.model)
        and all(isinstance(layer, nn.Tanh) for layer in list(model.actor)[1::2])
        and isinstance(policy.action_space, spaces.Discrete | spaces.Box)
    )


class FusedObjective(Objective):
    def __init__(self, policy: Policy, device: torch.device, bf16: bool) -> None:
        super().__init__(policy, device, bf16)
        model = policy.model
        networks: list[Any] = [list(n)[::2] for n in (model.actor, model.critic) if n is not None]
        # Each layer's weight and bias, stacked. The critic's one output is padded with zeros.
        self._stacked = [
            torch.zeros(len(networks), layer.out_features, width)
            for layer in networks[0]
            for width in (layer.in_features, 1)
        ]
        self._gradients = [torch.zeros_like(stacked) for stacked in self._stacked]
        self._parameters = [p for layers in networks for one in layers for p in one.parameters()]
        self._stacked_views, self._gradient_views = (
            [
                stack[at, : len(parameter)].view_as(parameter)
                for at, layers in enumerate(networks)
                for stack, parameter in zip(
                    stacks, nn.Sequential(*layers).parameters(), strict=True
                )
            ]
            for stacks in (self._stacked, self._gradients)
        )
        self._memory = torch.empty(0)
        self._buffers: list[Tensor] = []

    @torch.no_grad()
    def backward(self, samples: Samples, total: float, coefficients: Coefficients) -> Tensor:
        policy, weights, biases = self._policy, self._stacked[::2], self._stacked[1::2]
        torch._foreach_copy_(self._stacked_views, self._parameters)
        features = policy.model.encoder(policy.tree.unflatten(samples.obs)).t().contiguous()
        buffers = self._buffers_for(features.shape[1])
        layers, errors = [features.expand(len(weights[0]), -1, -1), *buffers[::2]], buffers[1::2]

        for at in range(len(weights) - 1):
            # tanh(x) = 2 sigmoid(2x) - 1, and torch's CPU sigmoid takes a third of the time.
            torch.baddbmm(biases[at], weights[at], layers[at], beta=2, alpha=2, out=layers[at + 1])
            layers[at + 1].sigmoid_().mul_(_TWO).sub_(_ONE)
        torch.baddbmm(biases[-1], weights[-1], layers[-2], out=layers[-1])

        with np.errstate(all="ignore"):  # The learner reports what is not finite.
            sums = self._head(layers[-1].numpy(), errors[-1].numpy(), samples, total, coefficients)

        for at in reversed(range(len(weights))):
            torch.bmm(errors[at], layers[at].mT, out=self._gradients[2 * at])
            torch.sum(errors[at], 2, keepdim=True, out=self._gradients[2 * at + 1])
            if at:
                torch.bmm(weights[at].mT, errors[at], out=errors[at - 1])
                _tanh_backward(errors[at - 1], layers[at], grad_input=errors[at - 1])
        torch._foreach_add_([p.grad for p in self._parameters], self._gradient_views)
        return torch.tensor(sums)

    def _buffers_for(self, steps: int) -> list[Tensor]:
        """For each layer, room for its outputs and for the loss's derivative by them."""
        if not self._buffers or self._buffers[0].shape[2] != steps:
            shapes = [(*stacked.shape[:2], steps) for stacked in self._stacked]
            sizes = [int(np.prod(shape)) for shape in shapes]
            if sum(sizes) > len(self._memory):
                self._memory = torch.empty(sum(sizes))
            parts = self._memory[: sum(sizes)].split(sizes)
            self._buffers = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return self._buffers

    def _head(
        self,
        outputs: np.ndarray,
        errors: np.ndarray,
        samples: Samples,
        total: float,
        c: Coefficients,
    ) -> list[float]:
        """Fill `errors` with the loss's derivative by `outputs`, and return the sums of `TERMS`."""
        distribution = self._policy.distribution
        weights, advantages = samples.weights.numpy() / total, samples.advantages.numpy()
        actions = samples.actions.numpy().reshape(len(weights), -1).T
        if isinstance(distribution, Gaussian):
            log_std = distribution.log_std.detach().numpy()[:, None]
            distance = (actions - outputs[0]) * np.exp(-log_std)
            normaliser = log_std.sum() + len(log_std) * np.float32(0.5 * np.log(2 * np.pi))
            log_probs = -0.5 * np.square(distance).sum(0) - normaliser
            entropy = np.full_like(weights, normaliser + 0.5 * len(log_std))
            slope = distance * np.exp(-log_std)
        else:
            logs = outputs[0] - outputs[0].max(0)
            logs -= np.log(np.exp(logs).sum(0))
            probs = np.exp(logs)
            taken = actions - distribution.space.start == np.arange(len(logs))[:, None]
            log_probs, entropy, slope = (logs * taken).sum(0), -(probs * logs).sum(0), taken - probs

        log_ratio = log_probs - samples.log_probs.numpy()
        ratio = np.exp(log_ratio)
        bounded = np.minimum(np.maximum(ratio, 1 - c.clip_low), 1 + c.clip_high)
        gain = ratio * advantages
        surrogate = np.minimum(gain, bounded * advantages)
        by_log_prob = (surrogate == gain) * gain * -weights
        np.multiply(slope, by_log_prob, out=errors[0])
        if isinstance(distribution, Gaussian):
            by_log_std = ((np.square(distance) - 1) * by_log_prob).sum(
                1
            ) - c.entropy * weights.sum()
            assert distribution.log_std.grad is not None
            distribution.log_std.grad += torch.from_numpy(by_log_std)
        elif c.entropy:
            errors[0] += c.entropy * weights * probs * (logs + entropy)

        value_loss = 0.0
        if samples.targets is not None:
            miss = outputs[1, 0] - samples.targets.numpy()
            errors[1, 0], errors[1, 1:] = 2 * c.value * weights * miss, 0
            value_loss = float((np.square(miss) * weights).sum())
        per_step = np.stack(
            [-surrogate, entropy, np.expm1(log_ratio) - log_ratio, bounded != ratio]
        )
        policy_loss, mean_entropy, kl, clipped = (per_step * weights).sum(1).tolist()
        loss = policy_loss + c.value * value_loss - c.entropy * mean_entropy
        return [loss, policy_loss, value_loss, mean_entropy, kl, clipped]
