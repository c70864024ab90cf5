"""Rollouts in which the learned dynamics stand in for the environment."""

from typing import Any

import numpy as np
import torch

from rllib_lite.agents.episodes import Episode
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.control.playing.player import ControlPlayer
from rllib_lite.data.batch import Batch
from rllib_lite.envs.slots import StepResults
from rllib_lite.fast_paths import choose_path
from rllib_lite.policies.dynamics import DynamicsModel
from rllib_lite.policies.policy import Policy
from rllib_lite.problems.table import Problem


class ImaginedSlots:
    """A slot's seed is the position of the real observation that it starts from.

    Each step is predicted by a member drawn at random, so the policy cannot lean on the errors
    of any one (Janner et al., 2019).
    """

    def __init__(
        self,
        model: DynamicsModel,
        real: np.ndarray,
        count: int,
        horizon: int,
        rng: np.random.Generator,
    ) -> None:
        self._model, self._real, self._rng = model, real, rng
        self._left, self._horizon = np.zeros(count, int), horizon
        self.obs = [np.zeros((count, *model.space.shape), model.space.dtype)]

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        self.obs[0][slot], self._left[slot] = self._real[seed], self._horizon

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        model, (obs,) = self._model, self.obs
        chosen = self._rng.integers(model.members, size=len(obs)), np.arange(len(obs))
        predicted = model.predict(model.inputs(torch.from_numpy(obs), torch.from_numpy(actions)))
        delta, rewards, terminated = (values.numpy()[chosen] for values in predicted)
        obs[:] = (obs + delta.reshape(obs.shape)).clip(model.space.low, model.space.high)
        self._left -= 1
        return rewards * live, terminated & live, (self._left == 0) & live

    def info(self, slot: int) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass


def imagine(config: Config, policy: Policy, real: np.ndarray, iteration: int) -> Batch:
    """Short rollouts of `policy`, each from one of the `real` observations."""
    assert config.dynamics and policy.dynamics_model
    count, horizon = config.dynamics.rollouts, config.dynamics.horizon
    rng = np.random.default_rng(derive_seed(config.seed, "imagination", iteration))
    slots = ImaginedSlots(policy.dynamics_model, real, count, horizon, rng)
    method = choose_path("acting", config, policy.config, policy.spaces).loaded()
    player = ControlPlayer(policy, slots, method)
    for slot, start in enumerate(rng.integers(len(real), size=count).tolist()):
        number = (iteration - 1) * count + slot
        player.start(slot, Episode(number, number, start))
    noise_key = int(rng.integers(2**63))
    return player.play(lambda _: None, noise_key, policy_version=iteration - 1)
