"""The work of DYNA's fit and imagine stages, which runs in the learner's process.

dyna.py calls it. This file reads and writes the files, and fitting.py and imagination.py compute.
"""

from collections.abc import Sequence

from rllib_lite.base.seeds import derive_seed
from rllib_lite.pipeline.sources.fitting import RealSteps, fit
from rllib_lite.pipeline.sources.imagination import imagine
from rllib_lite.policies.policy import Policy, seeded
from rllib_lite.storage.checkpoints import read_weights
from rllib_lite.storage.layout import fitted_names, imagined_name
from rllib_lite.storage.records import File, Imagined, Trained
from rllib_lite.workers.batches import load_batch
from rllib_lite.workers.learner import LearnerRole


class DynaWorker:
    """Lives as long as its learner, and keeps the real transitions in memory between calls."""

    def __init__(self, learner: LearnerRole) -> None:
        self._learner = learner
        self._config = learner.config
        self._storage = learner.storage
        self._transitions: dict[File, RealSteps] = {}

    def fit(self, iteration: int, state: tuple[File, ...], real: Sequence[File]) -> Trained:
        """Fit the ensemble in the learner's `state` to the `real` batches, and save the state."""
        config = self._config
        policy = self._learner.change(state).policy
        assert config.dynamics and policy.dynamics_model
        transitions = self._read(real, policy)
        seed = derive_seed(config.seed, "fit", iteration)
        metrics = fit(policy.dynamics_model, transitions, config.dynamics, seed)
        return self._learner.save(fitted_names(iteration), iteration, {**metrics})

    def imagine(self, iteration: int, weights: File, real: Sequence[File]) -> Imagined:
        """Store a batch of imagined rollouts, which start from observations in `real`."""
        policy = self._learner.agent.policies.stored_policy(read_weights(self._storage, weights))
        with seeded(derive_seed(self._config.seed, "model in imagination", iteration)):
            real_obs = self._read(real, policy).obs.numpy()
            batch = imagine(self._config, policy, real_obs, iteration)
        reward = float(batch.steps["reward"].mean())
        return Imagined(
            batch=self._storage.write(imagined_name(iteration), batch.write),
            metrics={"imagined_steps": batch.num_steps, "imagined_reward": reward},
        )

    def _read(self, batches: Sequence[File], policy: Policy) -> RealSteps:
        """The transitions of `batches`. Only those that the last call did not have are read."""
        transitions = {}
        for file in batches:
            if file in self._transitions:
                transitions[file] = self._transitions[file]
            else:
                transitions[file] = RealSteps.of(load_batch(self._storage, [file]), policy)
        self._transitions = transitions
        return RealSteps.join([transitions[file] for file in batches])
