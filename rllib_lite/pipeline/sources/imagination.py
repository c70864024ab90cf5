"""DYNA's imagined rollouts, in which the learned dynamics stand in for the environment.

`ImaginedSlots` has the interface of real environment slots, so the usual player plays them.
"""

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
    """Environment slots that a dynamics ensemble steps.

    Each step is predicted by a member drawn at random, so the policy cannot lean on the errors of
    any one (Janner et al., 2019).

    Args:
        model: The ensemble.
        real: The real observations that rollouts start from.
        count: The number of slots.
        horizon: The number of steps after which a rollout is truncated.
        rng: Draws the members and their noise.
    """

    def __init__(
        self,
        model: DynamicsModel,
        real: np.ndarray,
        count: int,
        horizon: int,
        rng: np.random.Generator,
    ) -> None:
        self._model = model
        self._real = real
        self._rng = rng
        self._horizon = horizon
        self._steps_left = np.zeros(count, int)
        self.obs = [np.zeros((count, *model.space.shape), model.space.dtype)]

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        """Start `slot` from a real observation. `seed` is that observation's index."""
        self.obs[0][slot] = self._real[seed]
        self._steps_left[slot] = self._horizon

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        """Predict a step of every slot. Only `live` slots get a reward or can end."""
        model = self._model
        obs = self.obs[0]
        inputs = model.inputs(torch.from_numpy(obs), torch.from_numpy(actions))
        delta, rewards, terminated = (part.numpy() for part in model.sample(inputs, self._rng))

        obs[:] = (obs + delta.reshape(obs.shape)).clip(model.space.low, model.space.high)
        self._steps_left -= 1
        truncated = self._steps_left == 0
        return rewards * live, terminated & live, truncated & live

    def info(self, slot: int) -> dict[str, Any]:
        """Return an empty `info`, since the ensemble predicts none."""
        return {}

    def close(self) -> None:
        """Do nothing, since there is no environment to close."""


def imagine(config: Config, policy: Policy, real: np.ndarray, iteration: int) -> Batch:
    """Play short rollouts of `policy` in its dynamics, each from a `real` observation."""
    assert config.dynamics and policy.dynamics_model
    count = config.dynamics.rollouts
    horizon = config.dynamics.horizon
    rng = np.random.default_rng(derive_seed(config.seed, "imagination", iteration))
    slots = ImaginedSlots(policy.dynamics_model, real, count, horizon, rng)
    method = choose_path("acting", config, policy.config, policy.spaces).loaded()
    player = ControlPlayer(policy, slots, method)
    start_indices = rng.integers(len(real), size=count).tolist()
    for slot, start in enumerate(start_indices):
        number = (iteration - 1) * count + slot  # Unique over the run.
        player.start(slot, Episode(number, number, start))
    noise_key = int(rng.integers(2**63))
    return player.play(lambda _: None, noise_key, policy_version=iteration - 1)
