"""Running any algorithm: its device, its random numbers, its state, and the checks on it."""

import contextlib
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from rllib_lite.algorithms.backend import Backend
from rllib_lite.algorithms.base import Algorithm, Experience
from rllib_lite.algorithms.learner import Learner, Peers
from rllib_lite.algorithms.state import AlgorithmState
from rllib_lite.arguments.placeholders import resolved
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.errors import FAILURES, Error, InputError, NonFiniteError, RunError, own_traceback
from rllib_lite.policies.policy import seeded
from rllib_lite.storage.checkpoints import section

SettingsT = TypeVar("SettingsT", bound=BaseModel)


@dataclass(frozen=True)
class _LatestBatch:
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
    is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and not tensor.requires_grad
    return float(np.add.reduce(tensor.numpy(), None) if is_plain else tensor.sum())


class Trainer:
    """`policy` is on `device` already, and `backend` computes with it."""

    def __init__(
        self,
        config: Config,
        policy: nn.Module,
        backend: Backend,
        device: torch.device,
        peers: Peers,
    ) -> None:
        self._config, self._peers, self.backend = config, peers, backend
        self.learner: Learner[Any] = Learner(config, policy, backend, device, peers)
        kind = backend.algorithm_class
        # On a CPU the default device is left alone, since setting it slows every call to torch.
        on_device = contextlib.nullcontext() if device.type == "cpu" else device
        with self._running(derive_seed(config.seed, "algorithm")), on_device:
            self.algorithm: Algorithm = kind(_with_secrets(config.algorithm), self.learner)
        self._state = AlgorithmState(self.algorithm, (self.learner, policy))
        self._checked: dict[str, Tensor] | None = None
        """The state after the last update, until it has been asked for."""

    def update(
        self, batch: Batch | None, iteration: int, stored: Experience | None = None
    ) -> dict[str, float]:
        """`batch` is what was collected. Without `stored`, it is all that the algorithm gets."""
        self._checked = None
        batch, of_backend = batch and batch.to(self.learner.device), self.learner.begin(iteration)
        experience = stored or (batch and _LatestBatch(batch))
        assert experience
        seed = derive_seed(self._config.seed, "model in training", iteration, self._peers.rank)
        # Statistics move after an update, so that it sees the batch as the collectors did. The
        # first batch is the exception: the first weights barely heed their inputs, and an update
        # on raw ones would depend on their units.
        is_first = self.backend.lacks_statistics
        if batch and is_first:
            self.backend.observe(batch)
        with self._running(seed):
            metrics = self.algorithm.update(experience, iteration)
        if batch and not is_first:
            self.backend.observe(batch)
        self._check_state(iteration)
        return self._as_numbers(metrics) | of_backend

    def state(self) -> dict[str, Tensor]:
        """Everything that the next update depends on."""
        if checked := self._checked:  # Only once, since an algorithm's outline is a copy.
            self._checked = None
            return checked
        weights = self.learner.policy.state_dict()
        return {f"policy.{name}": tensor for name, tensor in weights.items()} | self._state.save()

    def load(self, tensors: dict[str, Tensor]) -> None:
        self._checked = None
        self.learner.policy.load_state_dict(section(tensors, "policy"))
        self._state.load(tensors, self.learner.device)

    @contextlib.contextmanager
    def _running(self, seed: int) -> Iterator[None]:
        """Seed the global generators for the algorithm's code, and spare the caller's streams."""
        python, numpy = random.getstate(), np.random.get_state()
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
            random.setstate(python)
            np.random.set_state(numpy)

    def _check_state(self, iteration: int) -> None:
        state = self.state()
        self._checked = state
        with np.errstate(all="ignore"):
            sums = {name: _sum(tensor) for name, tensor in state.items()}
        for name, total in sums.items():  # A sum is the quick look, but may overflow by itself.
            if not (math.isfinite(total) or state[name].isfinite().all()):
                raise NonFiniteError(
                    f"iteration {iteration} left NaN or infinity in {name}. "
                    + self._config.algorithm.divergence_advice
                )
        if self._peers.size > 1:
            totals = torch.zeros(self._peers.size, dtype=torch.float64, device=self.learner.device)
            totals[self._peers.rank] = sum(sums.values())
            self._peers.add_up(totals)
            if not totals.allclose(totals[0], rtol=1e-7, atol=0):
                raise InputError(
                    f"the learners' states differ after iteration {iteration}; take every "
                    "gradient through learner.backward, or set learner.workers=1"
                )

    def _as_numbers(self, metrics: object) -> dict[str, float]:
        if not isinstance(metrics, Mapping):
            raise InputError(
                f"{self._config.algorithm.type}.update returned {metrics!r:.80}; return a dict "
                "of numbers for the metrics, which may be empty"
            )
        numbers = {}
        for name, value in metrics.items():
            number = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
            if not isinstance(number, int | float) or not math.isfinite(number):
                raise InputError(
                    f"the algorithm's metric {name} is {value!r:.80}; give one finite number"
                )
            numbers[str(name)] = number
        return numbers
