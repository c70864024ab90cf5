"""The `Source` that learns a model of the environment: rollouts -> fit -> imagine."""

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
    steps_name = "environment steps"
    filters_every_iteration = True

    def __init__(self, config: Config, dynamics: DynamicsConfig, real: Source) -> None:
        self._config, self._real, self._trains_on = config, real, dynamics.train_policy_on
        self._dynamics = dynamics
        self.reread = dynamics.history - 1
        self.planned_steps = {
            "imagined": dynamics.rollouts * dynamics.horizon,
            "real": real.planned_steps,
            "nothing": 0,
        }[self._trains_on]

    def environment(self, known: Spaces | None, columns: PolicyColumns) -> EnvFactory:
        return self._real.environment(known, columns)

    def digests(self) -> dict[str, str]:
        return self._real.digests()

    def store_logs(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        return self._real.store_logs(storage, spaces, columns)

    def plan(self) -> IterationPlan:
        return self._real.plan()

    def check(self, traits: Traits) -> None:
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
        own, space = self._dynamics, traits.observation_space
        width = math.prod(space.shape or ()) if space is not None else 1
        weights = sum(before * after for before, after in pairwise([width, *own.hidden, width]))
        steps = own.rollouts * own.horizon * (self._trains_on == "imagined")
        ensemble = f"dynamics.members is {own.members:,} and dynamics.hidden is {list(own.hidden)}"
        imagined = f"dynamics.rollouts is {own.rollouts:,} and dynamics.horizon is {own.horizon:,}"
        sizes = {ensemble: own.members * weights * WEIGHT_BYTES, imagined: steps * (8 * width + 32)}
        return self._real.sizes(traits) | sizes

    def produce(self, run: Run, call: StageCaller) -> Produced:
        data, learners = self._real.produce(run, call), run.workers.learners
        iteration = data.checkpoint.next_iteration
        real = [file for own in (*run.store.earlier_batches, data.batches) for file in own]
        fitted = call(fit, iteration, run.cache, learners, data.checkpoint.state, real)
        checkpoint = data.checkpoint.with_state(fitted)
        data = replace(data, checkpoint=checkpoint, others={"fit": fitted})
        if self._trains_on == "imagined":
            imagined = call(imagine, iteration, run.cache, learners, fitted.weights, real)
            others = {**data.others, "imagine": imagined}
            return replace(data, batches=[imagined.batch], others=others)
        return data if self._trains_on == "real" else replace(data, batches=[])

    def look_ahead(self, run: Run, outcome: Outcome) -> None:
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
