"""Fits DYNA's dynamics ensemble to real transitions, with early stopping.

Each member learns to predict the change of the observation, the reward and termination. Members see
the same transitions, each in its own random order.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_lite.algorithms.fitting import EnsembleFitter
from rllib_lite.config.sections.model import DynamicsConfig
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End
from rllib_lite.errors import NonFiniteError
from rllib_lite.policies.dynamics import DynamicsModel
from rllib_lite.policies.ensemble import Targets
from rllib_lite.policies.policy import Policy


class RealSteps(NamedTuple):
    """Real transitions, as the ensemble learns from them. Each field is [steps, ...]."""

    obs: Tensor
    inputs: Tensor
    """The ensemble's input, which is made from the observation and the action."""
    targets: Tensor
    """The change of the observation, and then the reward."""
    terminated: Tensor
    episode: Tensor
    """The id of each step's episode."""

    @classmethod
    def of(cls, batch: Batch, policy: Policy) -> RealSteps:
        """Extract the transitions of `batch`, in the form that `policy`'s ensemble takes."""
        assert policy.dynamics_model
        obs = batch.steps["obs"].clone()
        last_steps = batch.offsets[1:] - 1  # The last step of each trajectory segment.
        next_obs = obs.roll(-1, 0)
        next_obs[last_steps] = batch.rows["final_obs"]
        terminated = torch.zeros(len(obs))
        terminated[last_steps] = (batch.rows["end"] == End.TERMINATED).float()
        actions = torch.from_numpy(policy.distribution.for_env(batch.steps["action"].numpy()))
        delta = (next_obs.double() - obs).reshape(len(obs), -1).float()
        return cls(
            obs,
            policy.dynamics_model.inputs(obs, actions).cpu(),
            torch.cat([delta, batch.steps["reward"][:, None]], 1),
            terminated,
            batch.per_step(batch.rows["episode_id"]),
        )

    @classmethod
    def join(cls, parts: Sequence[RealSteps]) -> RealSteps:
        """Concatenate `parts`, field by field."""
        fields = [torch.cat(tensors) for tensors in zip(*parts, strict=True)]
        return cls(*fields)


def is_validation(episode: Tensor, share: float) -> Tensor:
    """For each episode id, whether it is among the evenly spaced `share` that is held out.

    The answer depends on the id alone. A fit goes on from the last one's weights, so an episode
    that was ever trained on must not be used for validation.
    """
    return ((episode + 1).double() * share).floor() > (episode.double() * share).floor()


def fit(
    model: DynamicsModel, data: RealSteps, config: DynamicsConfig, seed: int
) -> dict[str, float | None]:
    """Train `model` on `data`, and leave it with the weights of the lowest validation loss.

    `seed` decides the order of the minibatches. Returns the fit's metrics.
    """
    # Train a copy, so that `model` stays as it was if the loss diverges.
    trainee = copy.deepcopy(model)
    device = model.input_mean.device
    data = RealSteps._make(field.to(device) for field in data)

    held_out = is_validation(data.episode, config.validation_share)
    if held_out.all():  # Something must be left to train on.
        held_out = torch.zeros_like(held_out)
    training_steps = (~held_out).nonzero()[:, 0]
    validation_steps = held_out.nonzero()[:, 0]
    trainee.standardise_inputs(data.inputs[training_steps])
    trainee.standardise_targets(data.targets[training_steps])
    # Until an episode is held out, the training loss has to decide when to stop.
    stopping_steps = validation_steps if len(validation_steps) else training_steps

    targets = Targets.of(numbers=data.targets, flags=data.terminated[:, None])
    fitter = EnsembleFitter(trainee, data.inputs, targets)

    def mean_loss(steps: Tensor) -> float:
        return float(fitter.mean_losses(steps.expand(model.members, -1)).mean())

    rng = torch.Generator().manual_seed(seed)
    minibatch_count = math.ceil(len(training_steps) / config.minibatch_size)
    best_loss = mean_loss(stopping_steps)
    learning_rate = config.learning_rate
    epochs = 0
    epochs_without_gain = 0
    while epochs < config.max_epochs and epochs_without_gain < config.patience:
        orders = [torch.randperm(len(training_steps), generator=rng) for _ in range(model.members)]
        shuffled_steps = training_steps[torch.stack(orders).to(device)]  # [members, steps]
        for steps in shuffled_steps.tensor_split(minibatch_count, 1):
            fitter.update(steps, learning_rate)
        epochs += 1
        loss = mean_loss(stopping_steps)
        if loss < best_loss:
            best_loss = loss
            fitter.keep()
            epochs_without_gain = 0
        else:
            learning_rate /= 2
            epochs_without_gain += 1

    fitter.finish()
    training_loss = mean_loss(training_steps)
    if not math.isfinite(best_loss + training_loss):
        raise NonFiniteError(
            "the dynamics' loss is NaN or infinite. No checkpoint holds it. Lower "
            "dynamics.learning_rate, or scale the observations and rewards down"
        )
    model.load_state_dict(trainee.state_dict())
    return {
        "dynamics_train_loss": training_loss,
        "dynamics_validation_loss": best_loss if len(validation_steps) else None,
        "dynamics_epochs": epochs,
    }
