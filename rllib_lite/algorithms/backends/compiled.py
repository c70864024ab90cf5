"""The fastest back end on a CPU: the built-in dense network and PPO's loss, in `kernels`.

Any other loss or optimiser goes through autograd, on the same weights.
"""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from rllib_lite.algorithms.backend import Descent, Halted
from rllib_lite.algorithms.backends.autograd import AutogradBackend, Observations
from rllib_lite.algorithms.optimizer import BETAS, EPSILON, FlatAdam
from rllib_lite.algorithms.ppo import ClippedLoss
from rllib_lite.algorithms.samples import Loss, Samples, Steps
from rllib_lite.cluster.embedded import usable_cores
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import picked
from rllib_lite.fast_paths import Method
from rllib_lite.kernels import descent as kernel
from rllib_lite.kernels import ppo
from rllib_lite.kernels.layout import LINE, TILE, aligned
from rllib_lite.kernels.scheduling import COUNTERS
from rllib_lite.policies.distributions import Gaussian
from rllib_lite.policies.packed import PackedNetwork
from rllib_lite.policies.policy import Policy

_TERMS = {
    "loss": kernel.LOSS,
    "policy_loss": ppo.POLICY_LOSS,
    "value_loss": ppo.VALUE_LOSS,
    "entropy": ppo.ENTROPY,
    "approx_kl": ppo.KL,
    "clip_fraction": ppo.CLIPPED,
    "grad_norm": kernel.NORM,
}
# Work is steps times weights. The first two decide the order of sums, and so the bits of a result.
_SLAB_WORK, _MOST_SLABS = 2**23, 8
_SHARED_WORK = 2**21
"""An update of less is done before another thread would be of help."""
_CALL_WORK = 2**32
"""A fraction of a second, after which signals get their turn."""
_CALL_FEATURES = 2**22


class CompiledBackend(AutogradBackend):
    method = Method.KERNELS

    def __init__(self, policy: Policy, config: Config, device: torch.device) -> None:
        super().__init__(policy, config, device)
        self.threads = 1  # For torch. The kernels' threads are the learner's share.
        self._packed = packed = PackedNetwork(policy, with_critic=True)
        layout, self._threads = packed.layout, min(torch.get_num_threads(), usable_cores())
        self._helpers = ThreadPoolExecutor(max(self._threads - 1, 1), "kernel")
        self._rooms = [
            (
                layout.values(),
                layout.errors(),
                aligned(max(LINE, policy.distribution.size)),
                np.zeros(kernel.STEPPED + 1),
            )
            for _ in range(self._threads)
        ]
        self._moments = aligned(layout.size), aligned(layout.size)
        self._gradients = aligned(_MOST_SLABS * layout.size).reshape(_MOST_SLABS, -1)
        # An optimiser's vector has the parameters in the module's order.
        ends = itertools.accumulate(own.numel() for own in packed.parameters)
        parts = np.split(packed.places, list(ends)[:-1])
        places = dict(zip(map(id, packed.parameters), parts, strict=True))
        self._places = np.concatenate(
            [places[id(own)] for own in policy.parameters() if id(own) in places]
        )

    def descend(
        self,
        loss: Loss,
        samples: Samples[Observations],
        optimizer: FlatAdam,
        rules: Descent,
        seed: int,
    ) -> list[dict[str, float]] | None:
        if type(loss) is not ClippedLoss or len(optimizer.weights) != len(self._places):
            return None
        packed, columns = self._packed, self._columns(samples)
        vectors = list(zip((packed.weights, *self._moments), optimizer.vectors, strict=True))
        for ours, theirs in vectors:
            ours[self._places] = theirs.numpy()
        history: list[dict[str, float]] = []
        try:
            for minibatches in self._calls(np.flatnonzero(columns[:, ppo.WEIGHT]), rules, seed):
                adam = kernel.Rules(
                    float(rules.rate),
                    *BETAS,
                    EPSILON,
                    steps_before=float(optimizer.steps_taken + len(history)),
                    max_norm=float(rules.max_grad_norm or math.inf),
                    max_kl=float(rules.max_kl or math.inf),
                    first_judged=0.0 if history else 1.0,
                )
                lines = self._run(loss, samples, columns, minibatches, adam).tolist()
                for line, steps in zip(lines, minibatches, strict=True):
                    if not math.isfinite(line[kernel.LOSS] + line[kernel.NORM]):
                        raise Halted(torch.from_numpy(steps))
                    if not line[kernel.STEPPED]:
                        return history
                    history.append({name: line[at] for name, at in _TERMS.items()})
            return history
        finally:
            optimizer.steps_taken += len(history)
            for ours, theirs in vectors:
                ours.take(self._places, out=theirs.numpy(), mode="wrap")

    def _calls(self, steps: np.ndarray, rules: Descent, seed: int) -> Iterator[list[np.ndarray]]:
        """The minibatches of all epochs, as many at a time as suit one call."""
        if not len(steps):
            return
        rng, count = np.random.default_rng(seed), math.ceil(len(steps) / (rules.size or len(steps)))
        epochs = (
            np.array_split(rng.permutation(steps), count) if count > 1 else [steps]
            for _ in range(rules.epochs)
        )
        rows = _CALL_WORK // self._packed.layout.size
        if not self._packed.is_flat:
            rows = min(rows, _CALL_FEATURES // self._policy.model.encoder.size)
        minibatches = itertools.chain.from_iterable(epochs)
        while some := list(itertools.islice(minibatches, max(rows * count // len(steps), 1))):
            yield some

    def _run(
        self,
        loss: ClippedLoss,
        samples: Samples[Observations],
        columns: np.ndarray,
        minibatches: list[np.ndarray],
        rules: kernel.Rules,
    ) -> np.ndarray:
        packed, leaves, layout = self._packed, samples.inputs.leaves, self._packed.layout
        steps = rows = np.concatenate(minibatches)
        masks, ends = packed.masks(leaves), np.cumsum([0, *map(len, minibatches)])
        if not packed.is_flat:  # Features may be far larger than what they are made from.
            leaves, rows = (
                [picked(leaf, torch.from_numpy(steps)) for leaf in leaves],
                np.arange(len(steps)),
            )
        work = kernel.Updates(
            packed.features(leaves),
            masks,
            columns,
            steps,
            rows,
            ends,
            1 / np.add.reduceat(columns[:, ppo.WEIGHT].astype(float)[steps], ends[:-1]),
            np.zeros((len(minibatches), kernel.STEPPED + 1)),
            np.zeros(COUNTERS, int),
        )
        size, networks = min(map(len, minibatches)), len(layout.layers)
        slabs = min(
            size * layout.size // networks // _SLAB_WORK + 1, math.ceil(size / TILE), _MOST_SLABS
        )
        net = kernel.Networks(
            layout.layers,
            packed.is_tanh,
            packed.starts,
            packed.weights,
            *self._moments,
            self._gradients[:slabs],
            np.zeros((slabs * networks, 16)),  # A cache line apart.
            np.zeros(math.ceil(layout.size / kernel.CHUNK)),
        )
        given = net, work, ppo.Coefficients(*map(float, vars(loss).values())), rules
        threads = min(self._threads, slabs * networks) if size * layout.size >= _SHARED_WORK else 1
        for room in self._rooms[1:threads]:  # One that comes late finds nothing left to do.
            self._helpers.submit(kernel.descend, *given, *room)
        kernel.descend(*given, *self._rooms[0])
        return work.history

    def _columns(self, samples: Samples[Observations]) -> np.ndarray:
        given, distribution = samples.columns, self._policy.distribution
        if isinstance(distribution, Gaussian):
            actions = distribution.in_units(given["action"]).numpy()
        else:
            actions = given["action"].numpy() - distribution.space.start.astype(int)
        actions = actions.reshape(len(actions), -1)
        columns = np.zeros((len(actions), ppo.ACTION + actions.shape[1]), np.float32)
        columns[:, ppo.ACTION :] = actions
        for at, name in enumerate(("log_prob", "advantage", "target", "weight")):
            if name in given:
                columns[:, at] = given[name].numpy()
        return columns

    def prepare(self, batch: Batch, piece_size: int) -> Steps:
        self._packed.refresh()
        return super().prepare(batch, piece_size)

    def _critic(self, obs: list[Tensor]) -> Tensor:
        packed, found = self._packed, np.empty(len(obs[0]), np.float32)
        network = packed.layout.layers[1], packed.weights, self._rooms[0][0], packed.is_tanh
        kernel.first_outputs(*network, packed.features(obs), found)
        return torch.from_numpy(found)
