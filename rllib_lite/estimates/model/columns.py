"""Finding out from a log how each column of the observation changes in a step.

A column is one of three kinds, which are tried in this order:

1. It follows exactly from the step by a linear formula. That holds for constants, counters, clocks,
   one-hot weekdays, and values that move up a queue. No network has to learn those.
2. It is a choice among few outcomes: few values, few changes, or one of a one-hot group.
3. It is a real number, which is rounded if the log has only whole ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rllib_lite.estimates.model.features import MOST_ONE_HOT, Features
from rllib_lite.estimates.steps import spread_evenly

_FEW_OUTCOMES = 32
_STEPS_AT_A_BOUND = 5
"""A column's extreme is taken for a bound if this many steps end on it."""
_STEPS_FOR_FORMULAS = 10_000
"""A formula is fitted to this many steps, and then checked on all."""
_STEPS_PER_COEFFICIENT = 3
_FORMULA_TOLERANCE = 1e-4
"""A formula may miss by this share of a column's standard deviation, beyond rounding."""
_FLOAT32_ROUNDING = 1e-6


@dataclass(frozen=True)
class Choice:
    """Columns that together take one of few outcomes."""

    columns: Tensor
    outcomes: Tensor
    """[options, columns]."""
    is_change: bool
    """Whether an outcome is added to the columns' values. Otherwise it replaces them."""

    def option_taken(self, obs: Tensor, next_obs: Tensor) -> Tensor:
        """For each step, the index of the outcome that is nearest to what happened."""
        taken = next_obs[:, self.columns]
        if self.is_change:
            taken = taken - obs[:, self.columns]
        return torch.cat(
            [torch.cdist(part, self.outcomes, p=1).argmin(1) for part in taken.split(8192)]
        )

    def results(self, obs: Tensor) -> Tensor:
        """The columns' next values under each option, [..., options, columns]."""
        present = obs[..., None, self.columns]
        return self.outcomes + (present if self.is_change else torch.zeros_like(present))


@dataclass(frozen=True)
class Limits:
    """The values that each column can take."""

    low: Tensor
    high: Tensor
    """The log's extremes where those are bounds, and otherwise as far again beyond them. A column
    that is never negative in the log stays so."""
    is_whole: Tensor

    @classmethod
    def of(cls, obs: Tensor, next_obs: Tensor) -> Self:
        """Find the limits of logged steps."""
        lowest, highest = next_obs.aminmax(dim=0)
        all_lowest, all_highest = torch.cat([obs, next_obs]).aminmax(dim=0)
        span = all_highest - all_lowest
        has_low = (next_obs == lowest).sum(0) >= _STEPS_AT_A_BOUND
        has_high = (next_obs == highest).sum(0) >= _STEPS_AT_A_BOUND
        far_below = all_lowest - span
        far_below = torch.where(all_lowest >= 0, far_below.clamp(min=0), far_below)
        return cls(
            low=torch.where(has_low, lowest, far_below),
            high=torch.where(has_high, highest, all_highest + span),
            is_whole=(obs == obs.round()).all(0) & (next_obs == next_obs.round()).all(0),
        )

    def apply(self, obs: Tensor) -> Tensor:
        """`obs`, rounded and clipped."""
        rounded = torch.where(self.is_whole, obs.round(), obs)
        return rounded.nan_to_num().clamp(self.low, self.high)

    def at_bound(self, obs: Tensor) -> Tensor:
        """-1 for each value at its lower bound, 1 at its upper bound, and otherwise 0."""
        return (obs >= self.high).float() - (obs <= self.low).float()


@dataclass(frozen=True)
class Columns:
    """The kind of every column of the observation."""

    limits: Limits
    exact: Tensor
    """The indices of the columns that follow a formula."""
    coefficients: Tensor
    """[features + 1, exact columns]. The last row is the constant term."""
    choices: tuple[Choice, ...]
    numbers: Tensor
    """The indices of the columns that are real numbers."""
    is_change: Tensor
    """For each of `numbers`, whether its change is predicted, and not its next value."""

    @classmethod
    def of(
        cls, features: Features, inputs: Tensor, next_obs: Tensor, is_label: Sequence[bool]
    ) -> Self:
        """Find the kinds from logged steps.

        Args:
            features: The features of `inputs`.
            inputs: Each step's observation, followed by its action.
            next_obs: The observation after each step.
            is_label: For each column of the observation, whether its values name options.
        """
        obs = inputs[:, : next_obs.shape[1]]
        limits = Limits.of(obs, next_obs)
        formulas = _find_formulas(features, inputs, next_obs, limits)
        left = [column for column in range(obs.shape[1]) if column not in formulas]
        choices = []
        numbers = []
        while left:
            choice = _one_hot_group(next_obs, left) or _few_outcomes(
                obs, next_obs, left[0], is_label
            )
            if choice:
                choices.append(choice)
                del left[: len(choice.columns)]
            else:
                numbers.append(left.pop(0))

        coefficients = inputs.new_zeros(features.size + 1, len(formulas))
        for index, formula in enumerate(formulas.values()):
            coefficients[:, index] = formula
        changes = next_obs - obs
        is_change = changes.var(0, correction=0) < next_obs.var(0, correction=0)
        return cls(
            limits=limits,
            exact=torch.tensor(list(formulas), dtype=torch.long),
            coefficients=coefficients,
            choices=tuple(choices),
            numbers=torch.tensor(numbers, dtype=torch.long),
            is_change=is_change[numbers],
        )

    def number_base(self, obs: Tensor) -> Tensor:
        """What each predicted number is added to: its column's present value, or zero."""
        return torch.where(self.is_change, obs[..., self.numbers], 0)

    def by_formula(self, features: Tensor) -> Tensor:
        """The next values of the exact columns."""
        return features @ self.coefficients[:-1] + self.coefficients[-1]


def _find_formulas(
    features: Features, inputs: Tensor, next_obs: Tensor, limits: Limits
) -> dict[int, Tensor]:
    """The coefficients of each column that is a linear function of the features, once clipped."""
    sample = spread_evenly(len(inputs), _STEPS_FOR_FORMULAS)
    design = features(inputs[sample])
    targets = next_obs[sample]
    plain_design = design[:, : inputs.shape[1]]
    tolerance = _FORMULA_TOLERANCE * next_obs.std(0, correction=0)
    tolerance += _FLOAT32_ROUNDING * next_obs.abs().amax(0)

    # A formula without one-hot features also holds between the logged values, so it comes first.
    unclipped = limits.at_bound(targets) == 0
    clipped_fits = [
        _least_squares(plain_design[rows], targets[rows, column, None], features.size)
        for column, rows in enumerate(unclipped.T)
    ]
    attempts = [
        _least_squares(plain_design, targets, features.size),
        torch.cat(clipped_fits, 1),
        _least_squares(design, targets, features.size),
    ]
    formulas: dict[int, Tensor] = {}
    for coefficients in attempts:
        holds = coefficients.isfinite().all(0)
        for part, actual in zip(inputs.split(16_384), next_obs.split(16_384), strict=True):
            predicted = features(part) @ coefficients[:-1] + coefficients[-1]
            errors = predicted.clamp(limits.low, limits.high) - actual
            holds &= (errors.abs() <= tolerance).all(0)
        for column in holds.nonzero()[:, 0].tolist():
            formulas.setdefault(column, coefficients[:, column])
    return formulas


def _least_squares(design: Tensor, targets: Tensor, size: int) -> Tensor:
    """The coefficients of all `size` features and a constant, of which `design` has the first.

    They are NaN if the steps are so few that any column would seem to follow a formula.
    """
    steps, used = design.shape
    coefficients = design.new_zeros(size + 1, targets.shape[1])
    if steps < _STEPS_PER_COEFFICIENT * (used + 1):
        return coefficients.fill_(torch.nan)
    with_constant = torch.cat([design, design.new_ones(steps, 1)], 1)
    solution = torch.linalg.pinv(with_constant.T @ with_constant, rtol=1e-12, hermitian=True)
    solution = solution @ (with_constant.T @ targets)
    coefficients[:used] = solution[:-1]
    coefficients[-1] = solution[-1]
    return coefficients


def _one_hot_group(next_obs: Tensor, candidates: Sequence[int]) -> Choice | None:
    """The first of `candidates` as one choice, if exactly one of them is 1 in every step."""
    ones = next_obs.new_zeros(len(next_obs))
    for count, column in enumerate(candidates, 1):
        values = next_obs[:, column]
        ones += values
        if not ((values == 0) | (values == 1)).all() or (ones > 1).any():
            return None
        if (ones == 1).all():
            outcomes = torch.eye(count, dtype=next_obs.dtype)
            return Choice(torch.tensor(candidates[:count]), outcomes, is_change=False)
    return None


def _few_outcomes(
    obs: Tensor, next_obs: Tensor, column: int, is_label: Sequence[bool]
) -> Choice | None:
    """`column` as a choice among its values or among its changes, if either are few."""
    values = next_obs[:, column].unique()
    changes = (next_obs[:, column] - obs[:, column]).unique()
    is_change = len(changes) < len(values)
    outcomes = changes if is_change else values
    if len(outcomes) > (MOST_ONE_HOT if is_label[column] else _FEW_OUTCOMES):
        return None
    return Choice(torch.tensor([column]), outcomes[:, None], is_change)
