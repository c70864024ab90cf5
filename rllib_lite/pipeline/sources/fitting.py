"""Fitting the ensemble to real transitions."""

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


class RealSteps(NamedTuple):
    """Each field is [steps, ...]."""

    obs: Tensor
    inputs: Tensor
    targets: Tensor
    """The change of the observation, and then the reward."""
    terminated: Tensor
    episode: Tensor

    @classmethod
    def of(cls, batch: Batch, policy: Policy) -> RealSteps:
        assert policy.dynamics_model
        obs, lasts = batch.steps["obs"].clone(), batch.offsets[1:] - 1
        following = obs.roll(-1, 0)
        following[lasts] = batch.rows["final_obs"]
        terminated = torch.zeros(len(obs))
        terminated[lasts] = (batch.rows["end"] == End.TERMINATED).float()
        actions = torch.from_numpy(policy.distribution.for_env(batch.steps["action"].numpy()))
        delta = (following.double() - obs).reshape(len(obs), -1).float()
        return cls(
            obs,
            policy.dynamics_model.inputs(obs, actions).cpu(),
            torch.cat([delta, batch.steps["reward"][:, None]], 1),
            terminated,
            batch.per_step(batch.rows["episode_id"]),
        )

    @classmethod
    def join(cls, parts: Sequence[RealSteps]) -> RealSteps:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def is_validation(episode: Tensor, share: float) -> Tensor:
    """Evenly spaced episodes. Each keeps its side, since a fit goes on from the last one."""
    return ((episode + 1).double() * share).floor() > (episode.double() * share).floor()


def fit(
    model: DynamicsModel, data: RealSteps, config: DynamicsConfig, seed: int
) -> dict[str, float | None]:
    """Leave `model` with the weights of the lowest validation loss."""
    trainee, device = copy.deepcopy(model).requires_grad_(), model.input_mean.device
    data = RealSteps(*(field.to(device) for field in data))
    held_out = is_validation(data.episode, config.validation_share)
    held_out &= ~held_out.all()
    training, validation = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
    for values, mean, std in (
        (data.inputs, trainee.input_mean, trainee.input_std),
        (data.targets, trainee.target_mean, trainee.target_std),
    ):
        spread, centre = torch.std_mean(values[training].double(), 0, correction=0)
        mean.copy_(centre)
        std.copy_(torch.where(spread > 1e-8, spread, 1))

    # Until an episode is held out, the training steps have to judge.
    judges = validation if len(validation) else training
    optimizer, rng = FlatAdam(trainee), torch.Generator().manual_seed(seed)
    lowest, best = _mean_loss(trainee, data, judges), optimizer.weights.clone()
    rate, epochs, misses = config.learning_rate, 0, 0
    while epochs < config.max_epochs and misses < config.patience:
        orders = [torch.randperm(len(training), generator=rng) for _ in range(model.members)]
        count = math.ceil(len(training) / config.minibatch_size)
        for steps in training[torch.stack(orders).to(device)].tensor_split(count, 1):
            optimizer.gradient.zero_()
            _losses(trainee, data, steps).mean(1).sum().backward()
            optimizer.step(rate)
        epochs += 1
        if (loss := _mean_loss(trainee, data, judges)) < lowest:
            lowest, best, misses = loss, optimizer.weights.clone(), 0
        else:
            rate, misses = rate / 2, misses + 1
    optimizer.weights.copy_(best)
    training_loss = _mean_loss(trainee, data, training)
    if not math.isfinite(lowest + training_loss):
        raise NonFiniteError(
            "the dynamics' loss is NaN or infinite. No checkpoint holds it. Lower "
            "dynamics.learning_rate, or scale the observations and rewards down"
        )
    model.load_state_dict(trainee.state_dict())
    return {
        "dynamics_train_loss": training_loss,
        "dynamics_validation_loss": lowest if len(validation) else None,
        "dynamics_epochs": epochs,
    }


def _losses(model: DynamicsModel, data: RealSteps, steps: Tensor) -> Tensor:
    """The standardised targets' mean squared error plus termination's cross-entropy."""
    outputs = model(data.inputs[steps])
    errors = outputs[..., :-1] - (data.targets[steps] - model.target_mean) / model.target_std
    return errors.square().mean(2) + functional.binary_cross_entropy_with_logits(
        outputs[..., -1], data.terminated[steps], reduction="none"
    )


@torch.no_grad()
def _mean_loss(model: DynamicsModel, data: RealSteps, steps: Tensor) -> float:
    pieces = steps.expand(model.members, -1).split(_PIECE, 1)
    return float(torch.cat([_losses(model, data, piece) for piece in pieces], 1).mean())
