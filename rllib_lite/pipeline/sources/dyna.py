"""The `Source` that learns a model of the environment (DYNA): rollouts -> fit -> imagine.

After the real rollouts, `fit` trains an ensemble that predicts the environment, and `imagine` plays
the policy inside it. Both stages run on a learner, in dyna_worker.py.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from rllib_lite.agents.base import WEIGHT_BYTES, Sizes, Traits
from rllib_lite.base.spaces import Spaces, is_nested
from rllib_lite.config import Config
from rllib_lite.config.sections.model import DynamicsConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.pipeline.cache import StageCache
from rllib_lite.pipeline.outcome import Outcome
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.sources.base import IterationPlan, Produced, Source
from rllib_lite.pipeline.stages import StageCaller
from rllib_lite.storage import Storage
from rllib_lite.storage.records import File, Imagined, Trained
from rllib_lite.workers.handles import Handle

if TYPE_CHECKING:
    from rllib_lite.pipeline.sources.dyna_worker import DynaWorker
    from rllib_lite.workers.learner import LearnerRole


class Dyna:
    """Adds the fit and imagine stages to `real`, the source of the real rollouts."""

    steps_name = "environment steps"
    filters_every_iteration = True

    def __init__(self, config: Config, dynamics: DynamicsConfig, real: Source) -> None:
        self._config = config
        self._real = real
        self._trains_on = dynamics.train_policy_on
        self._dynamics = dynamics
        self.reread = dynamics.history - 1
        self.planned_steps = {
            "imagined": dynamics.rollouts * dynamics.horizon,
            "real": real.planned_steps,
            "nothing": 0,
        }[self._trains_on]

    def environment(self, spaces: Spaces | None, columns: PolicyColumns) -> EnvFactory:
        """Return the factory of the real environment."""
        return self._real.environment(spaces, columns)

    def digests(self) -> dict[str, str]:
        """Return the real source's digests."""
        return self._real.digests()

    def store_logs(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        """Store whatever logs the real source has."""
        return self._real.store_logs(storage, spaces, columns)

    def plan(self) -> IterationPlan:
        """Describe the real rollouts of one iteration."""
        return self._real.plan()

    def check(self, traits: Traits) -> None:
        """Refuse spaces that the ensemble cannot model, and imagining with a recurrent policy."""
        space = traits.observation_space
        if not (isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"):
            raise InputError(
                f"dynamics predict the change of a Box of floats, but {self._config.env.id} "
                f"observes {space}; wrap it so that it does, or set dynamics=null"
            )
        if traits.action_space is not None and is_nested(traits.action_space):
            raise InputError("dynamics take no Dict or Tuple actions; set dynamics=null")
        if traits.is_recurrent and self._trains_on == "imagined":
            raise InputError(
                f"{self._config.model.id} is recurrent, but an imagined rollout starts in "
                "mid-episode, with no state; set dynamics.train_policy_on=real"
            )

    def sizes(self, traits: Traits) -> Sizes:
        """Add the ensemble's weights and the imagined rollouts to the real source's memory."""
        dynamics = self._dynamics
        space = traits.observation_space
        obs_size = math.prod(space.shape or ()) if space is not None else 1
        widths = [obs_size, *dynamics.hidden, obs_size]
        weights_per_member = sum(inputs * outputs for inputs, outputs in pairwise(widths))
        imagined_steps = (
            dynamics.rollouts * dynamics.horizon if self._trains_on == "imagined" else 0
        )
        bytes_per_step = 8 * obs_size + 32  # A low estimate, as all of these sizes are.
        ensemble = (
            f"dynamics.members is {dynamics.members:,} and "
            f"dynamics.hidden is {list(dynamics.hidden)}"
        )
        imagined = (
            f"dynamics.rollouts is {dynamics.rollouts:,} and "
            f"dynamics.horizon is {dynamics.horizon:,}"
        )
        return self._real.sizes(traits) | {
            ensemble: dynamics.members * weights_per_member * WEIGHT_BYTES,
            imagined: imagined_steps * bytes_per_step,
        }

    def produce(self, run: Run, call: StageCaller) -> Produced:
        """Collect real rollouts, fit the ensemble, and choose the batches for the policy."""
        data = self._real.produce(run, call)
        learners = run.workers.learners
        iteration = data.checkpoint.next_iteration
        real_batches = [batch for batches in run.store.earlier_batches for batch in batches]
        real_batches += data.batches

        fitted = call(fit, iteration, run.cache, learners, data.checkpoint.state, real_batches)
        checkpoint = data.checkpoint.with_state(fitted)
        data = replace(data, checkpoint=checkpoint, others={"fit": fitted})
        if self._trains_on == "real":
            return data
        if self._trains_on == "nothing":
            return replace(data, batches=[])
        imagined = call(imagine, iteration, run.cache, learners, fitted.weights, real_batches)
        return replace(data, batches=[imagined.batch], others={"fit": fitted, "imagine": imagined})

    def look_ahead(self, run: Run, outcome: Outcome) -> None:
        """Start the next collection of real rollouts."""
        self._real.look_ahead(run, outcome)


def fit(
    iteration: int,
    cache: StageCache,
    learners: Handle[LearnerRole],
    state: tuple[File, ...],
    real: Sequence[File],
) -> Trained:
    """Fit the dynamics in `state` to the `real` batches."""

    def make() -> Trained:
        return learners.first(lambda learner: _worker(learner).fit(iteration, state, real))

    return cache.once(Trained, cache.key("fit", (*state, *real)), iteration, make)


def imagine(
    iteration: int,
    cache: StageCache,
    learners: Handle[LearnerRole],
    weights: File,
    real: Sequence[File],
) -> Imagined:
    """Play the policy in `weights` inside its own dynamics, from `real` observations."""

    def make() -> Imagined:
        return learners.first(lambda learner: _worker(learner).imagine(iteration, weights, real))

    key = cache.key("imagine", (weights, *real))
    return cache.once(Imagined, key, iteration, make)


def _worker(learner: LearnerRole) -> DynaWorker:
    from rllib_lite.pipeline.sources.dyna_worker import DynaWorker  # Imports torch.

    return learner.helper(DynaWorker)
