"""Deciding what the returns that policies earn in the model of a log show about the real ones.

Calling a policy better when it is not is the worst mistake here. So every doubt makes the result
unclear, and a lead must outlast the model's own error on the held-out episodes.
"""

import math
from typing import NamedTuple

import numpy as np

from rllib_lite.base.intervals import t_bound
from rllib_lite.storage.records import Compared, ComparisonResult
from rllib_lite.storage.records.estimates import Estimate, Fitted

Interval = tuple[float, float]
MOST_OUTSIDE_LOG = 0.1
"""An estimate is not trusted if a larger share of its steps, or of its episodes, leaves the log."""
_MODEL_TOLERANCE = 0.05
"""Beyond noise, the logged behaviour may miss the logged return by this share of it, or of its
standard deviation over the episodes if that is larger."""
_ROUNDING = 1e-4
"""Returns that are closer than this share are the same."""


class Played(NamedTuple):
    """How a policy did in the model of a log."""

    returns: np.ndarray
    """The mean return in each member from each start, [members, starts]."""
    outside_log: float
    """The share of its steps that are far from all logged ones, or have an untried action."""
    untried: float
    """The share of its steps with an action that the log hardly takes on such an observation."""
    outlasting: float
    """The share of its episodes that went on for longer than any in a log without a time limit."""
    with_new_actions: float = 0
    """The share of its episodes with an action that is nowhere in the log."""


def against_log(
    fitted: Fitted, played: Played, behaviour: np.ndarray, logged: np.ndarray
) -> Estimate:
    """The estimate of the policy that has `played`, compared with the logging policy.

    `behaviour` are the returns of the logged behaviour in the model, [members, starts], and
    `logged` the real ones from the same starts.
    """
    doubt = (
        fitted.doubt
        or doubt_about_model(behaviour, logged)
        or doubt_about_policy(played, "the policy")
    )
    lead = lead_over_log(played.returns, behaviour, logged)
    return Estimate(
        fitted=fitted,
        mean_return=played.returns.mean(),
        return_interval=interval(played.returns),
        outside_log=played.outside_log,
        difference_interval=lead,
        episodes=len(logged),
        result="unclear" if doubt else result_of(lead, logged),
        doubt=doubt,
    )


def with_baseline(estimate: Estimate, played: Played, baseline: Played) -> Estimate:
    """Add to the `estimate` of the policy that has `played` how it compares with the `baseline`."""
    doubt = doubt_about_policy(baseline, "the baseline")
    lead = interval(played.returns - baseline.returns)
    compared = Compared(
        score=float(baseline.returns.mean()),
        difference_interval=list(lead),
        result="unclear" if estimate.doubt or doubt else result_of(lead, baseline.returns),
    )
    return estimate.model_copy(update={"baseline": compared, "baseline_doubt": doubt})


def interval(returns: np.ndarray, confidence: float = 0.95) -> Interval:
    """An interval for the true mean of `returns`, [members, starts].

    The members were fitted to bootstrap samples of one log. So their variance is that of the
    estimate itself, and does not shrink with their number. The starts are a plain sample.
    """
    members, starts = returns.shape
    of_models = returns.mean(1).var(ddof=1)
    of_starts = returns.mean(0).var(ddof=1) / starts
    variance = of_models + of_starts
    mean = float(returns.mean())
    if not variance:
        return mean, mean
    # The degrees of freedom of a sum of two variances (Satterthwaite, 1946).
    freedom = 1 / (
        (of_models / variance) ** 2 / (members - 1) + (of_starts / variance) ** 2 / (starts - 1)
    )
    margin = t_bound(confidence, int(freedom)) * math.sqrt(variance)
    return mean - margin, mean + margin


def lead_over_log(
    policy: np.ndarray, behaviour: np.ndarray, logged: np.ndarray, confidence: float = 0.95
) -> Interval:
    """An interval for how much more a policy earns than the logging policy.

    Both play in the model, so that its errors cancel. But the logged behaviour is an imitation. If
    that earns less than the log did, the policy's lead may be as much smaller, and the reverse.
    Few logged episodes can hide such a gap, so its standard error is allowed for too.

    Args:
        policy: The policy's returns in the model, [members, starts].
        behaviour: Those of the logged behaviour.
        logged: The real returns from the same starts.
        confidence: The level of the two-sided interval.
    """
    low, high = interval(policy - behaviour, confidence)
    model_error = float(behaviour.mean() - logged.mean())
    noise = float((behaviour.mean(0) - logged).std(ddof=1)) / math.sqrt(len(logged))
    return low + min(model_error - noise, 0), high + max(model_error + noise, 0)


def result_of(lead: Interval, returns: np.ndarray) -> ComparisonResult:
    """What the interval of a lead shows. `returns` give the size below which it is rounding."""
    low, high = lead
    rounding = _ROUNDING * np.abs(returns).mean()
    if low > rounding:
        return "better"
    return "worse" if high < -rounding else "unclear"


def doubt_about_model(behaviour: np.ndarray, logged: np.ndarray) -> str | None:
    """Why the model is not to be trusted, if the logged `behaviour` misses the `logged` returns."""
    low, high = interval(behaviour - logged)
    tolerance = _MODEL_TOLERANCE * max(abs(logged.mean()), logged.std())
    if low <= tolerance and high >= -tolerance:
        return None
    return (
        f"The model fails its check: acting as the log does earns {behaviour.mean():.5g} in it, "
        f"where the held-out episodes earned {logged.mean():.5g}. Add any columns that the logged "
        "decisions or their outcomes depended on, or log more episodes."
    )


def doubt_about_policy(played: Played, who: str) -> str | None:
    """Why a policy's returns in the model are not to be trusted. `who` is as "the policy"."""
    who = who.capitalize()
    if played.with_new_actions > MOST_OUTSIDE_LOG:
        return (
            f"{who} takes an action that is nowhere in the log in {played.with_new_actions:.0%} of "
            "its episodes. Log some episodes that take it now and then."
        )
    if played.outside_log > MOST_OUTSIDE_LOG:
        if played.untried > played.outside_log / 2:
            where = "mostly by actions that the log hardly tries in such a state"
            advice = "Log some episodes that take its actions now and then, or random ones"
        else:
            where = "mostly by reaching states unlike any logged one"
            advice = "Log some episodes that go there, such as a small trial of it"
        return f"{who} leaves the log in {played.outside_log:.0%} of its steps, {where}. {advice}."
    if played.outlasting > MOST_OUTSIDE_LOG:
        return (
            f"{who} outlasts the longest logged episode in {played.outlasting:.0%} of its own, so "
            "the log cannot show how those end. Log longer episodes, or give all one time limit."
        )
    return None
