"""The dynamics model: an ensemble that predicts the next observation, reward and termination.

A run with a `dynamics` section learns one, and imagines rollouts with it (DYNA). The model is
saved as part of the policy, where users find it as `policy.dynamics_model`.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rllib_lite.config.sections.model import DynamicsConfig
from rllib_lite.errors import InputError
from rllib_lite.policies.encoders import Encoder
from rllib_lite.policies.ensemble import Ensemble


class DynamicsModel(Ensemble):
    """An `Ensemble` whose numbers are the delta and the reward, and whose flag is termination.

    Users call `predict_delta` and `predict_next`. A delta is the next observation less the present
    one.
    """

    def __init__(
        self, observation_space: Any, action_space: Space[Any], config: DynamicsConfig
    ) -> None:
        actions = Encoder(action_space, channels=())
        obs_size = math.prod(observation_space.shape)
        super().__init__(
            obs_size + actions.size,
            config.members,
            config.hidden,
            numbers=obs_size + 1,
            flags=1,
            is_stochastic=config.stochastic,
        )
        self.space = observation_space
        self._action_space = action_space
        self._actions = actions

    def predict_delta(self, obs: Any, action: Any) -> np.ndarray:
        """The members' mean of the next observation less `obs`, for one step or a batch."""
        obs = np.array(obs, np.float32)
        action = np.array(action)
        action_space = self._action_space
        action_shape = action_space.shape or ()
        batch_rank = max(obs.ndim - len(self.space.shape), 0)
        batch_shape = obs.shape[:batch_rank]
        if (
            obs.shape != batch_shape + self.space.shape
            or action.shape != batch_shape + action_shape
        ):
            raise InputError(
                f"obs and action have the shapes {obs.shape} and {action.shape}; give "
                f"{self.space.shape} and {action_space.shape}, or batches of them"
            )

        if isinstance(action_space, spaces.Box):
            action = action.clip(action_space.low, action_space.high)
        action = np.array(action, action_space.dtype).reshape(-1, *action_shape)
        flat_obs = torch.from_numpy(obs).reshape(len(action), -1)
        inputs = self.inputs(flat_obs, torch.from_numpy(action))
        deltas = self(inputs).means[..., :-1]
        return deltas.mean(0).cpu().numpy().reshape(obs.shape)

    def predict_next(self, obs: Any, action: Any) -> np.ndarray:
        """The members' mean of the next observation, for one step or a batch."""
        return np.asarray(obs, np.float32) + self.predict_delta(obs, action)

    def inputs(self, obs: Tensor, actions: Tensor) -> Tensor:
        """The inputs, [n, features], from raw observations and the actions that the env took."""
        action_features = self._actions(actions.to(self.input_mean.device))
        obs_features = obs.reshape(len(obs), -1).to(action_features)
        return torch.cat([obs_features, action_features], 1)

    def sample(self, inputs: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Draw a delta, a reward and a termination for each of `inputs`, from a random member.

        The reward is the member's mean, since noise in it would only blur the advantages.
        """
        count = len(inputs)
        members = rng.integers(self.members, size=count)
        means, stds, flag_logits, _ = (field[members, np.arange(count)] for field in self(inputs))
        noise = torch.from_numpy(rng.standard_normal(means.shape, np.float32))
        deltas = (means + stds * noise)[:, :-1]
        # A logistic number is below a logit with just the probability that the logit stands for.
        threshold = torch.from_numpy(rng.logistic(size=count)) if self.is_stochastic else 0
        return deltas, means[:, -1], flag_logits[:, 0] > threshold
