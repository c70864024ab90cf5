"""A fast back end for PPO's loss: the built-in tanh network on a CPU, without autograd.

Actor and critic run as one batch of two, so that each of two threads keeps to one network's
memory. Hidden layers are [network, steps, features], the layout in which MKL shares the work out
so; the few outputs are [network, outputs, steps], which suits NumPy. A test holds the result
equal to the plain path.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rllib_lite.algorithms.backend import Sums
from rllib_lite.algorithms.backends.autograd import AutogradBackend, Observations
from rllib_lite.algorithms.ppo import ClippedLoss
from rllib_lite.algorithms.samples import Columns, Loss, Samples
from rllib_lite.config import Config
from rllib_lite.cpu import is_intel
from rllib_lite.policies.distributions import Gaussian
from rllib_lite.policies.networks import is_plain
from rllib_lite.policies.policy import Policy

_TERMS = ("loss", "policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
_MOST_SIZES = 8
_SMALL_WORK = 4_000_000
"""Below this many steps times weights in an update, a second thread only slows it down."""
_MINUS_ONE = torch.tensor(-1.0)  # A Python number is converted on every call.
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


def is_fusable(policy: Policy) -> bool:
    return (
        is_plain(model := policy.model)
        and len(model.actor) > 1
        and not policy.is_masked
        and all(isinstance(layer, nn.Tanh) for layer in list(model.actor)[1::2])
        and isinstance(policy.action_space, spaces.Discrete | spaces.Box)
    )


def _tanh(bias: Tensor, inputs: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    return torch.baddbmm(bias, inputs, weight, out=out).tanh_()


def _tanh_by_sigmoid(bias: Tensor, inputs: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """tanh(x) = 2 sigmoid(2x) - 1."""
    torch.baddbmm(bias, inputs, weight, beta=2, alpha=2, out=out)
    return torch.add(_MINUS_ONE, out.sigmoid_(), alpha=2, out=out)


# torch's tanh is MKL's: half the time of the detour on Intel's CPUs, and thrice on others.
_hidden = _tanh if is_intel() else _tanh_by_sigmoid


class FusedBackend(AutogradBackend):
    def __init__(self, policy: Policy, config: Config, device: torch.device) -> None:
        super().__init__(policy, config, device)
        weights = sum(p.numel() for p in policy.parameters() if p.requires_grad)
        if (config.algorithm.steps_per_update or math.inf) * weights < _SMALL_WORK:
            self.threads = 1
        model = policy.model
        networks: list[Any] = [list(n)[::2] for n in (model.actor, model.critic) if n is not None]
        # Each layer's weight and bias, stacked. The critic's one output is padded with zeros.
        stacked = [
            torch.zeros(len(networks), *shape)
            for layer in networks[0]
            for shape in (layer.weight.shape, (1, layer.out_features))
        ]
        gradients = [torch.zeros_like(stack) for stack in stacked]
        self._weights, self._biases = stacked[::2], stacked[1::2]
        self._transposed = [weight.mT for weight in self._weights]
        self._critic_twice = [
            [part[-1:].expand(2, -1, -1) for part in layer]
            for layer in zip(self._biases, self._transposed, strict=True)
        ]
        self._by_weight, self._by_bias = gradients[::2], gradients[1::2]
        self._parameters = [p for layers in networks for one in layers for p in one.parameters()]
        self._stacked_views, self._gradient_views = (
            [
                (stack[at] if parameter.ndim == 2 else stack[at, 0])[: len(parameter)]
                for at, layers in enumerate(networks)
                for stack, parameter in zip(
                    stacks, nn.Sequential(*layers).parameters(), strict=True
                )
            ]
            for stacks in (stacked, gradients)
        )
        self._memory = torch.empty(0)
        self._buffers: dict[int, list[Tensor]] = {}

    def views(self, samples: Samples, order: Tensor, count: int) -> list[Samples] | None:
        """Gathered at once, each field stays in the cache while it is read."""
        taken = samples.take(order)
        leaves = zip(*(leaf.tensor_split(count) for leaf in taken.inputs.leaves), strict=True)
        parts = {name: column.tensor_split(count) for name, column in taken.columns.items()}
        return [
            Samples(Observations(list(own)), {name: part[at] for name, part in parts.items()})
            for at, own in enumerate(leaves)
        ]

    def backward(self, loss: Loss, samples: Samples[Observations], total: float) -> Sums:
        if isinstance(loss, ClippedLoss):
            return Sums(_TERMS, self._backward_by_hand(loss, samples, total))
        return super().backward(loss, samples, total)

    @torch.no_grad()
    def _critic(self, obs: list[Tensor]) -> Tensor:
        torch._foreach_copy_(self._stacked_views, self._parameters)
        features = self._features(obs)
        # Two halves in place of the two networks.
        half = (len(features) + 1) // 2
        layer = torch.stack([features[:half], features[-half:]])
        *hidden, (bias, weight) = self._critic_twice
        for (own_bias, own), out in zip(hidden, self._buffers_for(half)[::2], strict=False):
            layer = _hidden(own_bias, layer, own, out)
        first, second = torch.baddbmm(bias.mT, weight.mT, layer.mT)[:, 0]
        return torch.cat([first, second[2 * half - len(features) :]])

    @torch.no_grad()
    def _backward_by_hand(
        self, loss: ClippedLoss, samples: Samples[Observations], total: float
    ) -> Tensor:
        torch._foreach_copy_(self._stacked_views, self._parameters)
        weights, biases, features = (
            self._weights,
            self._biases,
            self._features(samples.inputs.leaves),
        )
        *buffers, outputs, by_output = self._buffers_for(len(features))
        layers, errors = [features.expand(len(outputs), -1, -1)], [*buffers[1::2], by_output.mT]

        for at, out in enumerate(buffers[::2]):
            layers.append(_hidden(biases[at], layers[at], self._transposed[at], out))
        torch.baddbmm(biases[-1].mT, weights[-1], layers[-1].mT, out=outputs)

        with np.errstate(all="ignore"):  # The learner reports what is not finite.
            sums = self._head(outputs.numpy(), by_output.numpy(), samples.columns, total, loss)

        for at in reversed(range(len(weights))):
            if at:
                torch.bmm(errors[at].mT, layers[at], out=self._by_weight[at])
                torch.bmm(errors[at], weights[at], out=errors[at - 1])
                _tanh_backward(errors[at - 1], layers[at], grad_input=errors[at - 1])
            else:  # With few inputs, three times as fast this way round.
                self._by_weight[0].copy_(torch.bmm(layers[0].mT, errors[0]).mT)
            torch.sum(errors[at], 1, keepdim=True, out=self._by_bias[at])
        torch._foreach_add_([p.grad for p in self._parameters], self._gradient_views)
        return torch.from_numpy(np.array(sums, np.float32))

    def _features(self, obs: list[Tensor]) -> Tensor:
        if len(obs) == 1 and obs[0].dtype == torch.float32 and obs[0].ndim == 2:
            return obs[0]  # What the encoder would give, without the cost of its calls.
        return self._policy.model.encoder(self._policy.tree.unflatten(obs))

    def _buffers_for(self, steps: int) -> list[Tensor]:
        """For each layer, room for its outputs and for the loss's derivative by them."""
        if steps not in self._buffers:
            *hidden, last = [weight.shape[:2] for weight in self._weights]
            once = [*((count, steps, width) for count, width in hidden), (*last, steps)]
            shapes = [shape for shape in once for _ in range(2)]
            sizes = [math.prod(shape) for shape in shapes]
            if sum(sizes) > len(self._memory) or len(self._buffers) > _MOST_SIZES:
                self._memory, self._buffers = torch.empty(sum(sizes)), {}
            parts = self._memory[: sum(sizes)].split(sizes)
            self._buffers[steps] = [part.view(own) for part, own in zip(parts, shapes, strict=True)]
        return self._buffers[steps]

    def _head(
        self,
        outputs: np.ndarray,
        errors: np.ndarray,
        columns: Columns,
        total: float,
        c: ClippedLoss,
    ) -> list[float]:
        """Fill `errors` with the loss's derivative by `outputs`. Returns the sums of `_TERMS`."""
        distribution = self._policy.distribution
        weights, advantages = columns["weight"].numpy() / total, columns["advantage"].numpy()
        taken, distribution = columns["action"], self._policy.distribution
        taken = distribution.in_units(taken) if isinstance(distribution, Gaussian) else taken
        actions = taken.numpy().reshape(len(weights), -1).T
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

        log_ratio = log_probs - columns["log_prob"].numpy()
        ratio = np.exp(log_ratio)
        bounded = np.minimum(np.maximum(ratio, 1 - c.clip_low), 1 + c.clip_high)
        gain = ratio * advantages
        surrogate = np.minimum(gain, bounded * advantages)
        by_log_prob = (surrogate == gain) * gain * -weights
        np.multiply(slope, by_log_prob, out=errors[0])
        if isinstance(distribution, Gaussian):
            by_log_std = ((np.square(distance) - 1) * by_log_prob).sum(
                1
            ) - c.entropy_coef * weights.sum()
            assert distribution.log_std.grad is not None
            distribution.log_std.grad += torch.from_numpy(by_log_std)
        elif c.entropy_coef:
            errors[0] += c.entropy_coef * weights * probs * (logs + entropy)

        value_loss = 0.0
        if "target" in columns:
            miss = outputs[1, 0] - columns["target"].numpy()
            errors[1, 0], errors[1, 1:] = 2 * c.value_coef * weights * miss, 0
            value_loss = float((np.square(miss) * weights).sum())
        per_step = np.empty((4, len(weights)), np.float32)
        per_step[0], per_step[1], per_step[3] = -surrogate, entropy, bounded != ratio
        np.subtract(np.expm1(log_ratio), log_ratio, out=per_step[2])
        policy_loss, mean_entropy, kl, clipped = np.einsum("ij,j", per_step, weights).tolist()
        loss = policy_loss + c.value_coef * value_loss - c.entropy_coef * mean_entropy
        return [loss, policy_loss, value_loss, mean_entropy, kl, clipped]
