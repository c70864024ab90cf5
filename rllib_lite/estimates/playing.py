"""Playing a policy inside the model of a log, from the starts of held-out episodes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_lite.base.seeds import derive_seed
from rllib_lite.estimates.judging import Played
from rllib_lite.estimates.model.log_model import LogModel

Act = Callable[[Tensor, int], Tensor]
"""From observations, [n, columns], and their time, to actions, [n, entries].

Each row is the same episode from call to call, and time 0 begins a new one.
"""
_STEPS_PER_MEMBER = 30_000
"""Each start is played as often as it takes for every member to play about this many steps."""
_MOST_EPISODES_PER_MEMBER = 2048
_STEPS_CHECKED = 4096
"""About how many of the played steps are compared with the log."""


class _Visit(NamedTuple):
    """Some of the steps that were played."""

    obs: Tensor
    actions: Tensor
    time: Tensor


@torch.no_grad()
def play(model: LogModel, act: Act, seed: int) -> Played:
    """Play every start in every member of the dynamics. An episode stays with one member.

    All policies that are played with one `seed` meet the same noise, so that they differ by less.
    """
    dynamics = model.dynamics
    starts = model.held_out.starts
    wanted = min(_STEPS_PER_MEMBER / model.mean_length, _MOST_EPISODES_PER_MEMBER)
    repeats = math.ceil(wanted / len(starts))
    obs = starts.repeat(dynamics.ensemble.members, repeats, 1)
    shape = obs.shape[:2]
    checked_per_step = math.ceil(_STEPS_CHECKED / model.mean_length)
    rng = torch.Generator().manual_seed(derive_seed(seed, "estimate"))

    returns = torch.zeros(shape, dtype=torch.float64)
    is_live = torch.ones(shape, dtype=torch.bool)
    has_new_action = torch.zeros(shape, dtype=torch.bool)
    visits = []
    for step_number in range(dynamics.horizon):
        time = torch.full(shape, step_number)
        actions = act(obs.flatten(0, 1), step_number).unflatten(0, shape)
        has_new_action |= is_live & model.behaviour.is_never_taken(actions)
        checked = torch.randperm(is_live.numel(), generator=rng)[:checked_per_step]
        checked = checked[is_live.flatten()[checked]]
        visits.append(_Visit(*(field.flatten(0, 1)[checked] for field in (obs, actions, time))))

        noise = dynamics.noise[torch.randint(len(dynamics.noise), shape, generator=rng)]
        outcome = dynamics.step(obs, actions, time, noise)
        ends = torch.rand(shape, generator=rng) < outcome.end_probabilities
        is_final = ends | (step_number + 1 == dynamics.horizon)
        rewards = model.rewards.predict(obs, actions, outcome.next_obs, is_final)
        returns += torch.where(is_live, rewards, 0)
        is_live &= ~ends
        if not is_live.any():
            break
        obs = torch.where(is_live[..., None], outcome.next_obs, obs)

    visited = _Visit(*map(torch.cat, zip(*visits, strict=True)))
    is_far = model.is_far(visited.obs, visited.actions)
    is_untried = model.is_untried(visited.obs, visited.actions, visited.time)
    return Played(
        returns=returns.unflatten(1, (repeats, -1)).mean(1).numpy(),
        outside_log=float(np.mean((is_far | is_untried).numpy())),
        untried=float(np.mean(is_untried.numpy())),
        outlasting=0 if model.has_time_limit else float(np.mean(is_live.numpy())),
        with_new_actions=float(np.mean(has_new_action.numpy())),
    )


def logged_behaviour(model: LogModel, seed: int) -> Act:
    """Act as the log does."""
    rng = torch.Generator().manual_seed(derive_seed(seed, "logged behaviour"))
    return lambda obs, time: model.behaviour.sample(obs, torch.full([len(obs)], time), rng)
