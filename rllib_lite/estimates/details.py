"""What a report shows beside an estimate: the model's errors, and how the policy's actions differ.

Both are measured on held-out steps.
"""

import torch
from torch import Tensor

from rllib_lite.estimates.model.log_model import LogModel
from rllib_lite.estimates.playing import Act
from rllib_lite.estimates.steps import FlatSpace
from rllib_lite.storage.records.estimates import ActionDifference, ColumnError, Stretch

_STRETCHES = 8
"""A column of the observation is cut into at most this many ranges, with about as many steps."""
_MOST_ACTION_ENTRIES = 8


def column_errors(model: LogModel, observations: FlatSpace) -> list[ColumnError]:
    """The error of the members' mean prediction of the reward, and of each next column."""
    steps = model.held_out
    members = model.dynamics.ensemble.members
    fields = (steps.obs, steps.actions, steps.time, steps.next_obs, steps.is_final)
    obs, actions, time, next_obs, is_final = (each.expand(members, *each.shape) for each in fields)
    outcome = model.dynamics.step(obs, actions, time, noise=None)
    rewards = model.rewards.predict(obs, actions, next_obs, is_final)
    errors = [
        ColumnError(
            column="reward",
            error=_root_mean_square(rewards.mean(0) - steps.rewards),
            naive_error=_root_mean_square(steps.rewards - steps.rewards.mean()),
        )
    ]
    goes_on = ~steps.is_final
    if not goes_on.any():
        return errors
    actual = steps.next_obs[goes_on]
    misses = outcome.next_obs.mean(0)[goes_on] - actual
    changes = actual - steps.obs[goes_on]
    for index, name in enumerate(observations.names):
        from_mean = _root_mean_square(actual[:, index] - actual[:, index].mean())
        naive_error = min(_root_mean_square(changes[:, index]), from_mean)
        error = _root_mean_square(misses[:, index])
        errors.append(ColumnError(column=name, error=error, naive_error=naive_error))
    return errors


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def action_differences(
    model: LogModel, act: Act, observations: FlatSpace, actions: FlatSpace
) -> list[ActionDifference]:
    """For each entry of the action, where the policy `act` differs most from the log."""
    steps = model.held_out
    chosen = act(steps.obs, 0)
    ranges_by_column = [_ranges_of(column.contiguous()) for column in steps.obs.T]
    differences = []
    for index, name in enumerate(actions.names[:_MOST_ACTION_ENTRIES]):
        logged = steps.actions[:, index]
        gaps = chosen[:, index] - logged
        # The column to show is the one whose ranges explain the most of the gaps.
        explained = [_mean_by_range(gaps, ranges)[ranges].var() for ranges in ranges_by_column]
        column = int(torch.stack(explained).nan_to_num().argmax())
        stretches = []
        for number in ranges_by_column[column].unique():
            rows = ranges_by_column[column] == number
            low, high = steps.obs[rows, column].aminmax()
            stretch = Stretch(
                low=float(low),
                high=float(high),
                logged=float(logged[rows].mean()),
                policy=float(chosen[rows, index].mean()),
            )
            stretches.append(stretch)
        differs = gaps.abs() > model.behaviour.entries[index].reach
        difference = ActionDifference(
            action=name,
            share=float(differs.double().mean()),
            column=observations.names[column],
            stretches=stretches,
        )
        differences.append(difference)
    return differences


def _ranges_of(values: Tensor) -> Tensor:
    """For each of `values`, the number of its range."""
    shares = torch.linspace(0, 1, _STRETCHES + 1, dtype=values.dtype)[1:-1]
    return torch.bucketize(values, values.quantile(shares, interpolation="lower").unique())


def _mean_by_range(values: Tensor, ranges: Tensor) -> Tensor:
    return ranges.bincount(values) / ranges.bincount().clamp(min=1)
