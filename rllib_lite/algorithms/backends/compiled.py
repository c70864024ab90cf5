"""PPO's fast path on a CPU: whole epochs of the built-in dense network, in `kernels/descent.py`.

The back end copies the weights and Adam's moments into the kernels' layout, runs the updates on a
thread pool, and copies them back. Any other loss or optimiser goes through autograd, on the same
weights.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rllib_lite.algorithms.backend import Descent, NonFiniteMinibatch
from rllib_lite.algorithms.backends.autograd import AutogradBackend, Observations
from rllib_lite.algorithms.backends.helper_threads import HelperThreads
from rllib_lite.algorithms.optimizer import BETAS, EPSILON, FlatAdam
from rllib_lite.algorithms.ppo import ClippedLoss
from rllib_lite.algorithms.samples import Loss, Samples, Steps
from rllib_lite.cluster.embedded import usable_cores
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import take_rows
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
    "grad_norm": kernel.GRAD_NORM,
}
"""Where each term lies in the kernel's record of an update."""
_COLUMNS = {
    "log_prob": ppo.LOG_PROB,
    "advantage": ppo.ADVANTAGE,
    "target": ppo.TARGET,
    "weight": ppo.WEIGHT,
}
"""Where each column of the samples lies in the kernel's row for a step."""

# Work is measured in steps times weights. A minibatch is cut into slabs, which threads compute
# side by side. These two constants decide the order of sums, and so the last bits of the weights.
_WORK_PER_SLAB = 2**23
_MAX_SLABS = 8

_MIN_WORK_FOR_THREADS = 2**21
"""A smaller update is done before another thread would be of help."""
_MIN_CRITIC_WORK_FOR_THREADS = 2**25
"""With less work, one thread computes the critic's values sooner than several that it awaits."""
_MAX_WORK_PER_CALL = 2**32
"""This takes a fraction of a second, after which Python can handle signals again."""
_MAX_FEATURES_PER_CALL = 2**22
"""Bounds the memory of the encoded observations, where those have to be made for a call."""


class CompiledBackend(AutogradBackend):
    """Computes PPO's updates and the critic's values with the kernels."""

    method = Method.KERNELS

    def __init__(self, policy: Policy, config: Config, device: torch.device) -> None:
        super().__init__(policy, config, device)
        self.threads = 1  # For torch. The learner's share of the cores goes to the kernels.
        self._kernel_threads = min(torch.get_num_threads(), usable_cores())
        self._helpers = HelperThreads(self._kernel_threads - 1)

        self._packed = PackedNetwork(policy, with_critic=True)
        self._places = _optimizer_places(policy, self._packed)
        layout = self._packed.layout
        self._means = aligned(layout.size)
        self._squares = aligned(layout.size)
        self._gradients = aligned(_MAX_SLABS * layout.size).reshape(_MAX_SLABS, -1)
        self._scratches = [
            kernel.Scratch(
                activations=layout.values(),
                deltas=layout.deltas(),
                floats=aligned(max(LINE, policy.distribution.size)),
                record=np.zeros(kernel.RECORD_SIZE),
            )
            for _ in range(self._kernel_threads)
        ]

    def prepare(self, batch: Batch, piece_size: int) -> Steps:
        """Prepare `batch` as the plain path does, with the kernel as the critic."""
        self._packed.refresh()
        return super().prepare(batch, piece_size)

    def descend(
        self,
        loss: Loss,
        samples: Samples[Observations],
        optimizer: FlatAdam,
        rules: Descent,
        seed: int,
    ) -> list[dict[str, float]] | None:
        """Run all epochs in the kernel, or return None if it lacks this loss or optimiser."""
        if type(loss) is not ClippedLoss or len(optimizer.weights) != len(self._places):
            return None
        columns = self._columns(samples)
        packed_vectors = (self._packed.weights, self._means, self._squares)
        vector_pairs = list(zip(packed_vectors, optimizer.vectors, strict=True))
        for packed_vector, flat_vector in vector_pairs:
            packed_vector[self._places] = flat_vector.numpy()

        history: list[dict[str, float]] = []
        try:
            weighted_steps = np.flatnonzero(columns[:, ppo.WEIGHT])
            for minibatches in self._minibatches_by_call(weighted_steps, rules, seed):
                kernel_rules = kernel.Rules(
                    learning_rate=float(rules.rate),
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    epsilon=EPSILON,
                    steps_before=float(optimizer.steps_taken + len(history)),
                    max_norm=float(rules.max_grad_norm or math.inf),
                    max_kl=float(rules.max_kl or math.inf),
                    first_kl_check=0.0 if history else 1.0,  # The very first update is always made.
                )
                data = self._kernel_data(samples, columns, minibatches)
                self._run_kernel(loss, data, kernel_rules)
                records = data.records.tolist()
                del data  # Its features are freed before the next call's are made.
                for record, steps in zip(records, minibatches, strict=True):
                    if not math.isfinite(record[kernel.LOSS] + record[kernel.GRAD_NORM]):
                        raise NonFiniteMinibatch(torch.from_numpy(steps))
                    if not record[kernel.STEPPED]:  # It exceeded max_kl.
                        return history
                    history.append({name: record[index] for name, index in _TERMS.items()})
            return history
        finally:
            optimizer.steps_taken += len(history)
            for packed_vector, flat_vector in vector_pairs:
                # In its default mode, `take` would write through a temporary buffer.
                packed_vector.take(self._places, out=flat_vector.numpy(), mode="wrap")

    def _columns(self, samples: Samples[Observations]) -> np.ndarray:
        """The columns of `samples` as one matrix with a row for each step, for `kernels/ppo.py`."""
        distribution = self._policy.distribution
        if isinstance(distribution, Gaussian):
            actions = distribution.in_units(samples.columns["action"]).numpy()
        else:
            actions = samples.columns["action"].numpy() - distribution.space.start.astype(int)
        actions = actions.reshape(len(actions), -1)
        columns = np.zeros((len(actions), ppo.ACTION + actions.shape[1]), np.float32)
        columns[:, ppo.ACTION :] = actions
        for name, index in _COLUMNS.items():
            if name in samples.columns:
                columns[:, index] = samples.columns[name].numpy()
        return columns

    def _minibatches_by_call(
        self, steps: np.ndarray, rules: Descent, seed: int
    ) -> Iterator[list[np.ndarray]]:
        """The minibatches of all epochs, in lists of as many as suit one call of the kernel."""
        if not len(steps):
            return
        minibatches_per_epoch = math.ceil(len(steps) / (rules.size or len(steps)))
        steps_per_call = _MAX_WORK_PER_CALL // self._packed.layout.size
        if not self._packed.is_flat:
            features_per_step = self._policy.model.encoder.size
            steps_per_call = min(steps_per_call, _MAX_FEATURES_PER_CALL // features_per_step)
        minibatches_per_call = max(steps_per_call * minibatches_per_epoch // len(steps), 1)

        rng = np.random.default_rng(seed)
        pending = []
        for _ in range(rules.epochs):
            order = rng.permutation(steps) if minibatches_per_epoch > 1 else steps
            for minibatch in np.array_split(order, minibatches_per_epoch):
                pending.append(minibatch)
                if len(pending) == minibatches_per_call:
                    yield pending
                    pending = []
        if pending:
            yield pending

    def _kernel_data(
        self, samples: Samples[Observations], columns: np.ndarray, minibatches: list[np.ndarray]
    ) -> kernel.Minibatches:
        """The data for one call of the kernel."""
        steps = np.concatenate(minibatches)
        bounds = np.cumsum([0] + [len(minibatch) for minibatch in minibatches])
        leaves = samples.inputs.leaves
        masks = self._packed.masks(leaves)
        if self._packed.is_flat:
            feature_rows = steps
        else:  # Features may be far larger than observations, so only this call's are made.
            leaves = [take_rows(leaf, torch.from_numpy(steps)) for leaf in leaves]
            feature_rows = np.arange(len(steps))
        total_weights = np.add.reduceat(columns[:, ppo.WEIGHT].astype(float)[steps], bounds[:-1])
        return kernel.Minibatches(
            features=self._packed.features(leaves),
            masks=masks,
            columns=columns,
            steps=steps,
            feature_rows=feature_rows,
            bounds=bounds,
            weight_scales=1 / total_weights,
            records=np.zeros((len(minibatches), kernel.RECORD_SIZE)),
            counters=np.zeros(COUNTERS, int),
        )

    def _run_kernel(self, loss: ClippedLoss, data: kernel.Minibatches, rules: kernel.Rules) -> None:
        """Make the updates of `data`, on as many threads as are of help."""
        layout = self._packed.layout
        network_count = len(layout.layers)
        minibatch_size = int(np.diff(data.bounds).min())
        work = minibatch_size * layout.size
        tiles = math.ceil(minibatch_size / TILE)
        slabs = min(work // network_count // _WORK_PER_SLAB + 1, tiles, _MAX_SLABS)
        gradient_jobs = slabs * network_count
        networks = kernel.Networks(
            layers=layout.layers,
            is_tanh=self._packed.is_tanh,
            starts=self._packed.starts,
            weights=self._packed.weights,
            means=self._means,
            squares=self._squares,
            gradients=self._gradients[:slabs],
            sums=np.zeros((gradient_jobs, 16)),  # So wide that no two jobs share a cache line.
            squared_norms=np.zeros(math.ceil(layout.size / kernel.CHUNK)),
        )
        coefficients = ppo.Coefficients(
            clip_low=float(loss.clip_low),
            clip_high=float(loss.clip_high),
            value_coef=float(loss.value_coef),
            entropy_coef=float(loss.entropy_coef),
        )
        threads = min(self._kernel_threads, gradient_jobs) if work >= _MIN_WORK_FOR_THREADS else 1
        descend = partial(kernel.descend, networks, data, coefficients, rules)
        # A helper that comes late finds nothing to do, so none is waited for.
        self._helpers.start([partial(descend, scratch) for scratch in self._scratches[1:threads]])
        descend(self._scratches[0])

    def _critic(self, obs: list[Tensor]) -> Tensor:
        packed = self._packed
        critic_layers = packed.layout.layers[1]
        features = packed.features(obs)
        values = np.empty(len(features), np.float32)
        work = len(features) * packed.layout.size
        threads = self._kernel_threads if work >= _MIN_CRITIC_WORK_FOR_THREADS else 1

        def compute_share(thread: int) -> None:
            rows = slice(len(values) * thread // threads, len(values) * (thread + 1) // threads)
            activations = self._scratches[thread].activations
            kernel.critic_values(
                critic_layers,
                packed.weights,
                activations,
                packed.is_tanh,
                features[rows],
                values[rows],
            )

        other_shares = [partial(compute_share, thread) for thread in range(1, threads)]
        under_way = self._helpers.start(other_shares)
        compute_share(0)
        for share in under_way:
            share.result()
        return torch.from_numpy(values)


def _optimizer_places(policy: Policy, packed: PackedNetwork) -> np.ndarray:
    """For each entry of a `FlatAdam`'s vector, its position among the packed weights.

    The optimiser has the parameters in the module's order, which need not be the packed one.
    """
    ends = list(itertools.accumulate(parameter.numel() for parameter in packed.parameters))
    parts = np.split(packed.places, ends[:-1])
    places_by_id = {
        id(parameter): part for parameter, part in zip(packed.parameters, parts, strict=True)
    }
    module_order = [id(parameter) for parameter in policy.parameters()]
    return np.concatenate([places_by_id[key] for key in module_order if key in places_by_id])
