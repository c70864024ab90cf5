"""DYNA's two stages, as the learner's process carries them out."""

from collections.abc import Sequence

from rllib_lite.base.seeds import derive_seed
from rllib_lite.data.batch import Batch
from rllib_lite.pipeline.sources.fitting import RealSteps, fit
from rllib_lite.pipeline.sources.imagination import imagine
from rllib_lite.policies.policy import Policy, seeded
from rllib_lite.storage.checkpoints import read_weights
from rllib_lite.storage.layout import fitted_names, imagined_name
from rllib_lite.storage.records import File, Imagined, Trained
from rllib_lite.workers.learner import LearnerRole


class DynaWorker:
    def __init__(self, learner: LearnerRole) -> None:
        self._learner, self._config, self._storage = learner, learner.config, learner.storage
        self._transitions: dict[File, RealSteps] = {}

    def fit(self, iteration: int, state: tuple[File, ...], real: Sequence[File]) -> Trained:
        config, policy = self._config, self._learner.change(state).learner.policy
        assert config.dynamics and policy.dynamics_model
        data, seed = self._read(real, policy), derive_seed(config.seed, "fit", iteration)
        metrics = fit(policy.dynamics_model, data, config.dynamics, seed)
        return self._learner.save(fitted_names(iteration), iteration, {**metrics})

    def imagine(self, iteration: int, weights: File, real: Sequence[File]) -> Imagined:
        policy = self._learner.agent.policies.stored_policy(read_weights(self._storage, weights))
        with seeded(derive_seed(self._config.seed, "model in imagination", iteration)):
            batch = imagine(self._config, policy, self._read(real, policy).obs.numpy(), iteration)
        reward = float(batch.steps["reward"].mean())
        return Imagined(
            batch=self._storage.write(imagined_name(iteration), batch.write),
            metrics={"imagined_steps": batch.num_steps, "imagined_reward": reward},
        )

    def _read(self, batches: Sequence[File], policy: Policy) -> RealSteps:
        """Reads only the batches that the last call did not have."""
        self._transitions = {
            file: self._transitions.get(file)
            or RealSteps.of(Batch.read(self._storage.fetch(file)), policy)
            for file in batches
        }
        return RealSteps.join([self._transitions[file] for file in batches])
