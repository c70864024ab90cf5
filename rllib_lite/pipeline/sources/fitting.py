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
from torch.nn import functional

from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.config.sections.model import DynamicsConfig
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End
from rllib_lite.errors import NonFiniteError
from rllib_lite.policies.dynamics import DynamicsModel
from rllib_lite.policies.policy import Policy

_PIECE = 8192
"""The most transitions in one forward pass when a loss is only measured. It bounds the memory."""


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
    trainee = copy.deepcopy(model).requires_grad_()
    device = model.input_mean.device
    data = RealSteps._make(field.to(device) for field in data)

    held_out = is_validation(data.episode, config.validation_share)
    if held_out.all():  # Something must be left to train on.
        held_out = torch.zeros_like(held_out)
    training_steps = (~held_out).nonzero()[:, 0]
    validation_steps = held_out.nonzero()[:, 0]
    _set_scaling(trainee.input_mean, trainee.input_std, data.inputs[training_steps])
    _set_scaling(trainee.target_mean, trainee.target_std, data.targets[training_steps])
    # Until an episode is held out, the training loss has to decide when to stop.
    stopping_steps = validation_steps if len(validation_steps) else training_steps

    optimizer = FlatAdam(trainee)
    rng = torch.Generator().manual_seed(seed)
    minibatch_count = math.ceil(len(training_steps) / config.minibatch_size)
    best_loss = _mean_loss(trainee, data, stopping_steps)
    best_weights = optimizer.weights.clone()
    learning_rate = config.learning_rate
    epochs = 0
    epochs_without_gain = 0
    while epochs < config.max_epochs and epochs_without_gain < config.patience:
        orders = [torch.randperm(len(training_steps), generator=rng) for _ in range(model.members)]
        shuffled_steps = training_steps[torch.stack(orders).to(device)]  # [members, steps]
        for steps in shuffled_steps.tensor_split(minibatch_count, 1):
            optimizer.gradient.zero_()
            _losses(trainee, data, steps).mean(1).sum().backward()
            optimizer.step(learning_rate)
        epochs += 1
        loss = _mean_loss(trainee, data, stopping_steps)
        if loss < best_loss:
            best_loss = loss
            best_weights = optimizer.weights.clone()
            epochs_without_gain = 0
        else:
            learning_rate /= 2
            epochs_without_gain += 1

    optimizer.weights.copy_(best_weights)
    training_loss = _mean_loss(trainee, data, training_steps)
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


def _set_scaling(mean: Tensor, std: Tensor, values: Tensor) -> None:
    """Fill `mean` and `std` with those of `values`. A constant column gets a `std` of 1."""
    values_std, values_mean = torch.std_mean(values.double(), 0, correction=0)
    mean.copy_(values_mean)
    std.copy_(torch.where(values_std > 1e-8, values_std, 1))


def _losses(model: DynamicsModel, data: RealSteps, steps: Tensor) -> Tensor:
    """The loss of each member at each of its `steps`, which are indices of shape [members, n].

    It is the mean squared error of the standardised targets, plus termination's cross-entropy.
    """
    outputs = model(data.inputs[steps])
    targets = (data.targets[steps] - model.target_mean) / model.target_std
    squared_error = (outputs[..., :-1] - targets).square().mean(2)
    termination_loss = functional.binary_cross_entropy_with_logits(
        outputs[..., -1], data.terminated[steps], reduction="none"
    )
    return squared_error + termination_loss


@torch.no_grad()
def _mean_loss(model: DynamicsModel, data: RealSteps, steps: Tensor) -> float:
    """The mean loss over all members, on the transitions at the indices `steps`."""
    pieces = steps.expand(model.members, -1).split(_PIECE, 1)
    return float(torch.cat([_losses(model, data, piece) for piece in pieces], 1).mean())
