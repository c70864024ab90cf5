"""`Trainer`: runs any algorithm on a learner worker, one update for each iteration.

It builds the algorithm, seeds the random generators for it, keeps the observation statistics up to
date, saves and restores its state, and checks that state and its metrics after every update.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from rllib_lite.algorithms.backend import Backend
from rllib_lite.algorithms.base import Algorithm, Experience
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.state import AlgorithmState
from rllib_lite.arguments.placeholders import resolved
from rllib_lite.base.peers import Peers
from rllib_lite.base.seeds import derive_seed
from rllib_lite.base.sharding import is_sharded, local_part
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.errors import FAILURES, Error, InputError, NonFiniteError, RunError, own_traceback
from rllib_lite.fast_paths import Method
from rllib_lite.policies.policy import seeded
from rllib_lite.storage.checkpoints import section

SettingsT = TypeVar("SettingsT", bound=BaseModel)


@dataclass(frozen=True)
class _LatestBatch:
    """The `Experience` of an on-policy algorithm."""

    batch: Batch

    def latest(self) -> Batch:
        return self.batch


def _with_secrets(settings: SettingsT) -> SettingsT:
    """`settings` as the algorithm is to get them, with `${secret:NAME}` filled in."""
    values = {
        name: _with_secrets(value) if isinstance(value, BaseModel) else resolved(value)
        for name, value in settings
    }
    return settings.model_copy(update=values)


def _sum(tensor: Tensor) -> float:
    """The sum of all entries, through NumPy where that is possible, since its calls cost less."""
    if tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.requires_grad:
        return float(np.add.reduce(tensor.numpy(), axis=None))
    return float(tensor.sum())


class Training(Protocol):
    """What a learner needs of a `Trainer`, or of the several that train several agents."""

    policy: Any
    method: Method
    """Whether the updates take the plain path, or which fast one."""
    threads: int | None
    """How many threads torch is to use in an update, if not the learner's share."""
    algorithm_bytes: int
    """The size of the algorithm's own tensors when it is new, such as its optimiser's."""

    def update(
        self, batch: Batch | None, iteration: int, stored: Experience | None = None
    ) -> dict[str, float]:
        """Run one iteration's update, and return its metrics."""

    def state(self) -> dict[str, Tensor]:
        """Everything that the next update depends on. The policy's tensors are under `policy.`."""

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the policy, and what `tensors` has of the algorithm, from an earlier `state`."""


class Trainer:
    """The `Training` of one policy. It builds the configured algorithm, and runs its updates.

    Args:
        policy: The policy to train, which is on `device` already.
        backend: Computes the predictions and gradients of `policy`.
        peers: This learner's place among the data-parallel learners.
        make_algorithm: Builds the algorithm from its settings and a `Learner`, if that is not the
            class that the back end names.
    """

    def __init__(
        self,
        config: Config,
        policy: nn.Module,
        backend: Backend,
        device: torch.device,
        peers: Peers,
        make_algorithm: Callable[..., Algorithm] | None = None,
    ) -> None:
        self._config = config
        self._peers = peers
        self.policy = policy
        self.backend = backend
        self.method = backend.method
        self.threads = backend.threads
        self.learner: Learner[Any] = Learner(config, policy, backend, device, peers)
        # On a CPU the default device is left alone, since setting it slows every call to torch.
        on_device = contextlib.nullcontext() if device.type == "cpu" else device
        with self._running(derive_seed(config.seed, "algorithm")), on_device:
            settings = _with_secrets(config.algorithm)
            make_algorithm = make_algorithm or backend.algorithm_class
            self.algorithm: Algorithm = make_algorithm(settings, self.learner)
        self._state = AlgorithmState(self.algorithm, saved_elsewhere=(self.learner, policy))
        self.algorithm_bytes = sum(tensor.nbytes for tensor in self._state.save().values())
        self._checked_state: dict[str, Tensor] | None = None
        """The state that was checked after the last update, until `state` has returned it."""

    def update(
        self, batch: Batch | None, iteration: int, stored: Experience | None = None
    ) -> dict[str, float]:
        """Run one iteration's update, and return its metrics.

        Args:
            batch: What this iteration collected. An offline run has none.
            stored: The experience of an algorithm that learns from a replay buffer or from logs.
                Without it, the algorithm gets only `batch`.
        """
        self._checked_state = None
        if batch:
            batch = batch.to(self.learner.device)
        backend_metrics = self.learner.begin(iteration)
        experience = stored
        if not experience:
            assert batch
            experience = _LatestBatch(batch)
        seed = derive_seed(self._config.seed, "model in training", iteration, self._peers.rank)

        # Observation statistics move after an update, so that it sees the batch as the collectors
        # did. The first batch is the exception: the first weights barely heed their inputs, and an
        # update on raw ones would depend on their units.
        is_first = self.backend.lacks_statistics
        if batch and is_first:
            self.backend.observe(batch)
        with self._running(seed):
            metrics = self.algorithm.update(experience, iteration)
        if batch and not is_first:
            self.backend.observe(batch)
        self._check_state(iteration)
        return self._as_numbers(metrics) | backend_metrics

    def state(self) -> dict[str, Tensor]:
        """Everything that the next update depends on: the policy's and the algorithm's tensors."""
        checked_state = self._checked_state
        if checked_state:
            # It is used only once, since the algorithm's outlines in it are copies that go stale.
            self._checked_state = None
            return checked_state
        weights = self.learner.policy.state_dict()
        return {f"policy.{name}": tensor for name, tensor in weights.items()} | self._state.save()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the policy, and what `tensors` has of the algorithm, from an earlier `state`."""
        self.learner.policy.load_state_dict(section(tensors, "policy"))
        self.load_algorithm(tensors)

    def load_algorithm(self, tensors: Mapping[str, Tensor]) -> None:
        """Like `load`, but leave the policy as it is."""
        self._checked_state = None
        self._state.load(tensors, self.learner.device)

    @contextlib.contextmanager
    def _running(self, seed: int) -> Iterator[None]:
        """Seed the global generators for the algorithm's code, and restore them afterwards.

        An exception of that code becomes a `RunError` that names the algorithm.
        """
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            with seeded(seed):
                yield
        except Error:
            raise
        except FAILURES as error:
            name = self._config.algorithm.type
            raise RunError(f"the algorithm {name} raised:\n{own_traceback(error)}") from error
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def _check_state(self, iteration: int) -> None:
        """Refuse a state that is not finite, or that differs between the learners."""
        state = self.state()
        self._checked_state = state
        with np.errstate(all="ignore"):
            sums = {name: _sum(local_part(tensor)) for name, tensor in state.items()}
        for name, total in sums.items():
            # The sum is a quick test. It may overflow by itself, so a failure is checked in full.
            if not (math.isfinite(total) or local_part(state[name]).isfinite().all()):
                raise NonFiniteError(
                    f"iteration {iteration} left NaN or infinity in {name}. "
                    + self._config.algorithm.divergence_advice
                )
        if self._peers.size > 1:
            device = self.learner.device
            checksums = torch.zeros(self._peers.size, dtype=torch.float64, device=device)
            whole_sums = [total for name, total in sums.items() if not is_sharded(state[name])]
            checksums[self._peers.rank] = sum(whole_sums)
            self._peers.all_reduce(checksums)
            if not checksums.allclose(checksums[0], rtol=1e-7, atol=0):
                raise InputError(
                    f"the learners' states differ after iteration {iteration}; take every "
                    "gradient through learner.backward, or set learner.workers=1"
                )

    def _as_numbers(self, metrics: object) -> dict[str, float]:
        """What the algorithm's `update` returned, as a dict of finite Python numbers."""
        if not isinstance(metrics, Mapping):
            raise InputError(
                f"{self._config.algorithm.type}.update returned {metrics!r:.80}; return a dict "
                "of numbers for the metrics, which may be empty"
            )
        numbers = {}
        for name, value in metrics.items():
            is_scalar_array = hasattr(value, "shape") and math.prod(value.shape) == 1
            number = value.item() if is_scalar_array else value
            if not isinstance(number, int | float) or not math.isfinite(number):
                raise InputError(
                    f"the algorithm's metric {name} is {value!r:.80}; give one finite number"
                )
            numbers[str(name)] = number
        return numbers
