"""The fast path on a CPU for the built-in algorithms that learn from stored steps.

SAC and DQN make many whole updates in one call of a kernel. Cloning and IQL keep their losses in
torch, and only the dense layers are compiled: see `off_policy/compiled_layers.py`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_lite.algorithms.backends.autograd import AutogradBackend
from rllib_lite.algorithms.backends.helper_threads import HelperThreads
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.compiled_layers import CompiledLayers, adam_settings
from rllib_lite.algorithms.off_policy.dqn import DQN
from rllib_lite.algorithms.off_policy.networks import Network
from rllib_lite.algorithms.off_policy.replay import StoredSteps, Transitions
from rllib_lite.algorithms.off_policy.sac import SAC
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import DQNSettings, SACSettings
from rllib_lite.fast_paths import Method
from rllib_lite.kernels.layout import LINE, TILE, aligned
from rllib_lite.kernels.off_policy import NetworkArrays, ReplayRows
from rllib_lite.kernels.scheduling import COUNTERS
from rllib_lite.policies.policy import Policy

_MAX_SLABS = 4
"""A minibatch is cut into at most so many slabs, which threads compute side by side.

The number decides the order of sums, and so the last bits of the weights."""

_Kernel = Callable[[Any], None]
"""A kernel with all its arguments but the last, which is one thread's scratch buffers."""


class CompiledOffPolicyBackend(AutogradBackend):
    """Puts SAC and DQN on their kernels, and has every `Network` compile its layers."""

    method = Method.KERNELS

    def __init__(self, policy: Policy, config: Config, device: torch.device) -> None:
        super().__init__(policy, config, device)
        self.threads = 1  # For torch. The kernels have threads of their own.
        compiled_classes: dict[type, type] = {SAC: CompiledSAC, DQN: CompiledDQN}
        self.algorithm_class = compiled_classes.get(self.algorithm_class, self.algorithm_class)


class CompiledSAC(SAC):
    """SAC, with `kernels/sac.py` in place of `SAC._step`."""

    def __init__(self, settings: SACSettings, learner: Learner[Policy]) -> None:
        from rllib_lite.kernels import sac  # Late, since loading a kernel takes time.

        super().__init__(settings, learner)
        actor = _layers_of(self.actor)
        critics = _layers_of(self.critics)

        def new_scratch() -> sac.Scratch:
            return sac.Scratch(
                actor=actor.layout.values(),
                actor_deltas=actor.layout.deltas(),
                critics=critics.activation_buffer(tiles=1).reshape(2, -1),
                critic_deltas=critics.layout.deltas(),
                log_probs=aligned(TILE),
                floats=aligned(LINE),
            )

        optimizers = [actor.optimizer, critics.optimizer, self.temperature_optimizer]
        self._runner = _Runner(
            learner, settings.minibatch_size, sac.METRICS, optimizers, new_scratch
        )

    def _make_updates(self, experience: StoredSteps) -> dict[str, float]:
        draws = experience.draws(gamma=self.settings.gamma)
        return self._runner(draws, self._kernel_for)

    def _kernel_for(self, rows: ReplayRows, steps: Transitions) -> _Kernel:
        from rllib_lite.kernels import sac

        log_value, mean, square = self.temperature_optimizer.vectors
        temperature = sac.Temperature(
            log_value=log_value.numpy(),
            gradient=np.zeros_like(log_value.numpy()),
            mean=mean.numpy(),
            square=square.numpy(),
        )
        noise = torch.randn(2, *rows.actions.shape)  # For the next actions, and the present ones.
        return partial(
            sac.updates,
            self._runner.arrays_of(self.actor),
            self._runner.arrays_of(self.critics, self.targets),
            rows,
            noise.numpy(),
            temperature,
            adam_settings(self.settings.learning_rate),
            self.settings.tau,
            self._target_entropy,
        )


class CompiledDQN(DQN):
    """DQN, with `kernels/dqn.py` in place of `DQN._step` and `DQN._copy_if_due`."""

    def __init__(self, settings: DQNSettings, learner: Learner[Policy]) -> None:
        from rllib_lite.kernels import dqn  # Late, since loading a kernel takes time.

        super().__init__(settings, learner)
        layers = _layers_of(self.values)

        def new_scratch() -> dqn.Scratch:
            return dqn.Scratch(layers.layout.values(), layers.layout.deltas(), aligned(LINE))

        optimizers = [layers.optimizer]
        self._runner = _Runner(
            learner, settings.minibatch_size, dqn.METRICS, optimizers, new_scratch
        )

    def _make_updates(self, experience: StoredSteps, rate: float) -> dict[str, float]:
        draws = experience.draws(gamma=self.settings.gamma, n_step=self.settings.n_step)
        return self._runner(draws, partial(self._kernel_for, rate=rate))

    def _kernel_for(self, rows: ReplayRows, steps: Transitions, rate: float) -> _Kernel:
        from rllib_lite.kernels import dqn

        if self.learner.policy.is_masked:
            next_masks = steps.next_obs[-1].numpy()
        else:
            next_masks = np.zeros((1, 0), bool)
        return partial(
            dqn.updates,
            self._runner.arrays_of(self.values, self.target),
            rows,
            next_masks,
            adam_settings(rate),
            self.settings.max_grad_norm or math.inf,
            self.settings.huber_delta or math.inf,
            self.settings.target_every,
        )


class _Runner:
    """Runs an update kernel on several threads, and keeps the buffers that it needs.

    Args:
        metric_names: The metrics that the kernel sums, in its order.
        optimizers: The optimisers whose steps the kernel takes.
        new_scratch: Makes the scratch buffers of one thread.
    """

    def __init__(
        self,
        learner: Learner[Policy],
        minibatch_size: int,
        metric_names: Sequence[str],
        optimizers: Sequence[FlatAdam],
        new_scratch: Callable[[], object],
    ) -> None:
        self._policy = learner.policy
        self._minibatch_size = minibatch_size
        self._metric_names = metric_names
        self._optimizers = optimizers
        self._slabs = min(math.ceil(minibatch_size / TILE), _MAX_SLABS)
        threads = min(learner.threads, self._slabs)
        self._scratches = [new_scratch() for _ in range(threads)]
        self._gradients: dict[Network, np.ndarray] = {}

    def arrays_of(self, network: Network, target: Network | None = None) -> NetworkArrays:
        """A network, with its optimiser's state and its target's weights, as a kernel takes it."""
        layers = _layers_of(network)
        if network not in self._gradients:
            gradients = aligned(self._slabs * layers.layout.size)
            self._gradients[network] = gradients.reshape(self._slabs, -1)
        return NetworkArrays(
            layers=layers.layout.layers,
            is_tanh=layers.is_tanh,
            weights=layers.weights,
            target_weights=_layers_of(target).weights if target else layers.weights[:0],
            means=layers.means,
            squares=layers.squares,
            gradients=self._gradients[network],
            steps_before=layers.optimizer.steps_taken,
        )

    def __call__(
        self, draws: Iterable[Transitions], kernel_for: Callable[[ReplayRows, Transitions], _Kernel]
    ) -> dict[str, float]:
        """Make the updates of `draws`, each of several minibatches. Returns the mean metrics."""
        sums = np.zeros(len(self._metric_names))
        updates = 0
        for steps in draws:
            count = len(steps.reward) // self._minibatch_size
            rows = ReplayRows(
                obs=self._features(steps.obs),
                next_obs=self._features(steps.next_obs),
                actions=np.ascontiguousarray(steps.units),
                reward=np.ascontiguousarray(steps.reward),
                discount=np.ascontiguousarray(steps.discount),
                sums=np.zeros((count, self._slabs, len(sums))),
                counters=np.zeros(COUNTERS, int),
            )
            kernel = kernel_for(rows, steps)
            # A helper that comes late finds nothing to do, so none is waited for.
            _helpers().start([partial(kernel, scratch) for scratch in self._scratches[1:]])
            kernel(self._scratches[0])
            for optimizer in self._optimizers:
                optimizer.steps_taken += count
            sums += rows.sums.sum((0, 1))
            updates += count
        if not updates:
            return {"updates": 0}
        means = dict(zip(self._metric_names, (sums / updates).tolist(), strict=True))
        return means | {"updates": updates}

    def _features(self, obs: list[Tensor]) -> np.ndarray:
        """The inputs of the first layer, [rows, features]."""
        policy = self._policy
        return np.ascontiguousarray(policy.model.encoder(policy.tree.unflatten(obs)))


def _layers_of(network: Network) -> CompiledLayers:
    assert network.compiled_layers is not None
    return network.compiled_layers


@cache
def _helpers() -> HelperThreads:
    return HelperThreads(_MAX_SLABS - 1)
