"""An ensemble of small probabilistic networks, each of which predicts the outcome of a step.

DYNA's dynamics model is one, and so are the models in which a policy is estimated from a log.
An outcome has real numbers, each with a normal distribution, flags, and choices among options.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_FIRST_FLAG_LOGIT = -4
"""A flag marks a rare event, such as an episode's end, so a new model gives it about 2%."""
_LOG_STD_RANGE = (-5.0, 2.0)
"""The range of a standardised number's log standard deviation."""
_FIRST_RARE_LOGIT = -3
_RARE_PACE = 0.2
"""A choice's rare distribution starts with about 5%, and learns this much more slowly."""
_RIDGE = 0.1
"""The penalty on the linear part's squared weights, against the sum of its squared errors."""
_NO_OPTION = -1e9
"""The logit that pads a choice with fewer options than the largest has."""


class Targets(NamedTuple):
    """What an ensemble is to predict. NaN, or -1 for a choice, marks a value that is unknown."""

    numbers: Tensor
    """[..., numbers], in their own units."""
    at_bound: Tensor
    """[..., numbers]: -1 where a number was clipped to a lower bound, 1 to an upper one, else 0."""
    flags: Tensor
    """[..., flags], each 0 or 1."""
    choices: Tensor
    """[..., choices]: the index of the option that was taken."""

    @classmethod
    def of(cls, **given: Tensor) -> Targets:
        """The targets with the `given` fields, each [n, ...], and with nothing in the others."""
        any_field = next(iter(given.values()))
        nothing = any_field.new_zeros(len(any_field), 0, dtype=torch.float32)
        at_bound = torch.zeros_like(given.get("numbers", nothing))
        return cls(nothing, at_bound, nothing, nothing.long())._replace(**given)

    def at(self, rows: Tensor) -> Targets:
        """The targets at the indices `rows`, which may have any shape."""
        return Targets._make(field[rows] for field in self)


class Prediction(NamedTuple):
    """Each member's distribution of the outcome. Every field starts with [members, n]."""

    means: Tensor
    stds: Tensor
    """Zero if the ensemble is deterministic."""
    flag_logits: Tensor
    choice_log_probs: Tensor
    """[members, n, choices, options]."""


class Ensemble(nn.Module):
    """Dense networks of one shape. Each layer of all members runs as one batched matrix product.

    Args:
        input_size: The number of features of a step.
        members: The number of networks.
        hidden: The widths of each network's hidden layers.
        numbers: How many real numbers are predicted.
        flags: How many flags are predicted.
        options: For each choice that is predicted, the number of its options.
        is_stochastic: Whether the standard deviations of the numbers are learned too.
        has_linear_part: Whether the networks only correct a linear model. See `fit_linear_part`.
    """

    input_mean: Tensor
    input_std: Tensor
    target_mean: Tensor
    target_std: Tensor
    padding: Tensor
    linear_part: Tensor | None

    def __init__(
        self,
        input_size: int,
        members: int,
        hidden: Sequence[int],
        *,
        numbers: int = 0,
        flags: int = 0,
        options: Sequence[int] = (),
        is_stochastic: bool = True,
        has_linear_part: bool = False,
    ) -> None:
        super().__init__()
        self.members = members
        self.arguments = {
            "input_size": input_size,
            "members": members,
            "hidden": list(hidden),
            "numbers": numbers,
            "flags": flags,
            "options": list(options),
            "is_stochastic": is_stochastic,
            "has_linear_part": has_linear_part,
        }
        """What builds an ensemble of this shape again, as JSON."""
        is_option = torch.arange(max(options, default=1)) < torch.tensor(options)[:, None]
        self.register_buffer("padding", torch.where(is_option, 0, _NO_OPTION), persistent=False)
        self._output_sizes = [numbers, flags, len(options) * (2 * is_option.shape[1] + 1)]

        widths = [input_size, *hidden, sum(self._output_sizes)]
        self.weights = nn.ParameterList(
            torch.randn(members, fan_in, fan_out) / math.sqrt(fan_in)
            for fan_in, fan_out in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, width) for width in widths[1:])
        self.biases[-1].data[..., numbers : numbers + flags] = _FIRST_FLAG_LOGIT
        self.is_stochastic = is_stochastic
        if is_stochastic:
            self.log_std_weight = nn.Parameter(torch.zeros(members, widths[-2], numbers))
            self.log_std_bias = nn.Parameter(torch.zeros(members, 1, numbers))

        linear_part = torch.zeros(members, input_size + 1, numbers) if has_linear_part else None
        self.register_buffer("linear_part", linear_part)
        self.register_buffer("input_mean", torch.zeros(input_size))
        self.register_buffer("input_std", torch.ones(input_size))
        self.register_buffer("target_mean", torch.zeros(numbers))
        self.register_buffer("target_std", torch.ones(numbers))
        self.requires_grad_(False)  # So that a policy's optimiser leaves it alone.

    def standardise_inputs(self, inputs: Tensor) -> None:
        """From now on, scale the inputs by the mean and standard deviation of these."""
        mean, std = mean_and_std(inputs)
        self.input_mean.copy_(mean)
        self.input_std.copy_(std)

    def standardise_targets(self, numbers: Tensor) -> None:
        """From now on, predict the numbers in units of the standard deviation of these.

        A number that is constant in them is predicted as that constant, with no noise.
        """
        mean, std = mean_and_std(numbers, if_constant=0)
        self.target_mean.copy_(mean)
        self.target_std.copy_(std)

    def fit_linear_part(self, member: int, inputs: Tensor, targets: Targets) -> None:
        """Give `member` the ridge regression of these steps' numbers, with no correction so far.

        Much of a step is bookkeeping, which is linear. A network alone learns a small term of that
        only roughly, such as the cost of storage beside the revenue, and does not extend it beyond
        the log.
        """
        assert self.linear_part is not None
        standardised = (inputs - self.input_mean) / self.input_std
        design = functional.pad(standardised.double(), (0, 1), value=1)  # The last is the constant.
        numbers = self._standardised(targets.numbers).double()
        is_usable = ~numbers.isnan() & (targets.at_bound == 0)
        ridge = _RIDGE * torch.eye(design.shape[1])
        for number, rows in enumerate(is_usable.T):
            usable = design[rows]
            solution = torch.linalg.solve(
                usable.T @ usable + ridge, usable.T @ numbers[rows, number]
            )
            self.linear_part[member, :, number] = solution
        self.weights[-1].data[member, :, : numbers.shape[1]] = 0

    def forward(self, inputs: Tensor) -> Prediction:
        """Predict from `inputs`: [n, features], or [members, n, features] if each has its own."""
        means, log_stds, flag_logits, choice_log_probs = self._outputs(inputs)
        stds = log_stds.exp() * self.target_std if self.is_stochastic else torch.zeros_like(means)
        means = means * self.target_std + self.target_mean
        return Prediction(means, stds, flag_logits, choice_log_probs)

    def losses(self, inputs: Tensor, targets: Targets, *, for_gradient: bool = False) -> Tensor:
        """Each member's loss at each step, [members, n]: the negative log-likelihood, summed.

        A deterministic ensemble has the mean squared error of its standardised numbers instead.

        With `for_gradient`, each number's loss is weighted by its predicted standard deviation.
        The plain likelihood would neglect the means of the noisy steps (Seitzer et al., 2022).
        """
        means, log_stds, flag_logits, choice_log_probs = self._outputs(inputs)
        losses = []
        if means.numel():
            numbers = self._standardised(targets.numbers)
            errors = numbers.nan_to_num() - means
            if self.is_stochastic:
                number_losses = _normal_losses(errors, log_stds, targets.at_bound)
            else:
                number_losses = errors.square() / errors.shape[-1]
            if for_gradient:
                number_losses = number_losses * log_stds.detach().exp()
            losses.append(number_losses * ~numbers.isnan())
        if flag_logits.numel():
            flags = targets.flags.expand_as(flag_logits)
            flag_losses = functional.binary_cross_entropy_with_logits(
                flag_logits, flags.nan_to_num(), reduction="none"
            )
            losses.append(flag_losses * ~flags.isnan())
        if choice_log_probs.numel():
            choices = targets.choices.expand(choice_log_probs.shape[:-1])
            log_probs = choice_log_probs.gather(-1, choices.clamp(min=0)[..., None])[..., 0]
            losses.append(-log_probs * (choices >= 0))
        return torch.cat(losses, -1).sum(-1)

    def _standardised(self, numbers: Tensor) -> Tensor:
        units = torch.where(self.target_std > 0, self.target_std, 1)
        return (numbers - self.target_mean) / units

    def _outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The fields of a `Prediction`, but standardised, and with log standard deviations."""
        inputs = (inputs - self.input_mean) / self.input_std
        inputs = inputs.expand(self.members, -1, -1)
        features = inputs
        *hidden_layers, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        for weight, bias in hidden_layers:
            features = functional.silu(torch.baddbmm(bias, features, weight))
        outputs = torch.baddbmm(last_bias, features, last_weight)
        means, flag_logits, choice_outputs = outputs.split(self._output_sizes, -1)
        choice_log_probs = self._choice_log_probs(choice_outputs)
        if self.linear_part is not None:
            slopes = self.linear_part[:, :-1]
            means = means + torch.baddbmm(self.linear_part[:, -1:], inputs, slopes)

        if not self.is_stochastic:
            return means, torch.zeros_like(means), flag_logits, choice_log_probs
        lowest, highest = _LOG_STD_RANGE
        unbounded = torch.baddbmm(self.log_std_bias, features, self.log_std_weight)
        # Shifted so that a new model starts near a standard deviation of 1.
        log_stds = lowest + (highest - lowest) * torch.sigmoid(unbounded + 1)
        return means, log_stds, flag_logits, choice_log_probs

    def _choice_log_probs(self, outputs: Tensor) -> Tensor:
        """Each choice is a mixture of a usual and a rare distribution over its options.

        One softmax cannot both follow a sharp rule and give its exceptions an even probability.
        """
        choices, options = self.padding.shape
        if not choices:
            return outputs.unflatten(-1, (0, options))
        usual, rare, gate = outputs.unflatten(-1, (choices, -1)).split([options, options, 1], -1)
        gate = _RARE_PACE * gate + _FIRST_RARE_LOGIT
        usual = (usual + self.padding).log_softmax(-1) + functional.logsigmoid(-gate)
        rare = (_RARE_PACE * rare + self.padding).log_softmax(-1) + functional.logsigmoid(gate)
        return torch.logaddexp(usual, rare)


def _normal_losses(errors: Tensor, log_stds: Tensor, at_bound: Tensor) -> Tensor:
    """The negative log-likelihood of each error under a normal distribution, less a constant.

    A number at a bound only shows that the unclipped one was at least that far out (Tobin, 1958).
    """
    z_scores = errors / log_stds.exp()
    losses = z_scores.square() / 2 + log_stds
    is_clipped = (at_bound != 0).expand_as(losses)
    if is_clipped.any():
        beyond = -torch.special.log_ndtr(-(at_bound * z_scores)[is_clipped])
        losses = losses.masked_scatter(is_clipped, beyond)
    return losses


def mean_and_std(values: Tensor, if_constant: float = 1) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation, which is `if_constant` in place of zero. NaN is
    left out."""
    values = values.double()
    mean = values.nanmean(0).nan_to_num()
    std = (values - mean).square().nanmean(0).sqrt()
    is_varying = std > 1e-12 + 1e-9 * mean.abs()
    return mean, torch.where(is_varying, std, if_constant)
