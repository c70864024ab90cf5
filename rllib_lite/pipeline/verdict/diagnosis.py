"""Finds the likely cause in the metrics of a run that did not learn, and a setting to try.

docs/not-learning.md gives each rule's threshold, and what else to try.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rllib_lite.config import Config
from rllib_lite.pipeline.verdict.pairing import FEWEST_EPISODES
from rllib_lite.storage.records import Cause, Metrics, Verdict

_MOST_CAUSES = 3
_SAME_SHARE = 1e-6
"""Returns whose standard deviation is below this share of their size are all the same."""
_LARGE_KL = 0.1
"""A mean approx_kl from this size on means too large updates. About 0.01 is usual."""
_COLLAPSED_SHARE = 0.05
"""With discrete actions, the entropy has collapsed below this share of the first iteration's, or of
a fair coin's if that is more."""
_COLLAPSED_NATS = 2.5
"""With continuous actions, the entropy has collapsed once it has lost this much since the first
iteration. That leaves about a twelfth of the standard deviation."""
_LEAST_EXPLAINED = 0.25
"""A critic is useless below this explained variance. The limit is above zero because a critic
explains some of its targets just by the number of steps that are left."""
_MOSTLY_AT_BOUNDS = 0.8
"""The share of actions at their bounds from which the policy counts as saturated."""
_MOSTLY_CUT = 0.5
"""The share of episodes with a cut-off answer from which the limit on tokens is a likely cause."""
_OFTEN_FAILING = 0.1
"""The share of failed episodes from which the failures are a likely cause."""
_RISING_STANDARD_ERRORS = 3
"""The slope of a rising return must be more than this many standard errors above zero."""
_RISING_SHARE = 0.1
"""A rising return must gain this share of its whole range in the last half of the run."""


def diagnose(
    config: Config,
    metrics: Sequence[Metrics],
    verdict: Verdict,
    fall: Cause | None = None,
    has_time_limit: bool = False,
) -> list[Cause]:
    """Return the likely causes, the likeliest first.

    A run that has learned gets none, unless it trails a reference and was still improving.

    Args:
        config: The run's settings.
        metrics: The metrics of each iteration.
        verdict: How the final policy compares with the references.
        fall: Given if the last checkpoint is clearly below an earlier one.
        has_time_limit: Whether the environment truncates episodes.
    """
    symptoms = _Symptoms(config, metrics, has_time_limit)
    against_untrained = verdict.against_untrained
    if not against_untrained:
        return []
    if against_untrained["difference_interval"] is None:
        return [_too_few_episodes(config)]
    if against_untrained["result"] == "better" and not fall:
        comparisons = verdict.compared_with.values()
        is_behind = any(comparison["result"] == "worse" for comparison in comparisons)
        rising = symptoms.still_rising() if is_behind else None
        return [rising] if rising else []

    no_signal = symptoms.no_reward() or symptoms.same_returns()
    spoiled = [cause for cause in (symptoms.cut_answers(), symptoms.failed_episodes()) if cause]
    if no_signal:
        return [*spoiled, no_signal]
    candidates = (
        *spoiled,
        symptoms.large_updates(),
        symptoms.actions_at_bounds(),
        None if fall else symptoms.still_rising(),
        symptoms.collapsed_entropy(),
        symptoms.useless_critic(),
    )
    causes = [cause for cause in candidates if cause][:_MOST_CAUSES]
    if fall:
        return [fall, *causes]
    return causes or [symptoms.nothing_stands_out()]


def fell_from_best(last: float, best: float, iteration: int) -> Cause:
    """The cause for a `last` score that is clearly below the `best`, which `iteration` had."""
    text = (
        f"The last checkpoint scores {last:.5g}, clearly below the {best:.5g} of iteration "
        f"{iteration}. To use that one, give `best` as the checkpoint to evaluate or export."
    )
    return Cause(cause="fell_from_best", text=text, setting=None)


def _too_few_episodes(config: Config) -> Cause:
    text = f"Fewer than {FEWEST_EPISODES} episodes cannot tell a lead from luck."
    if config.env.problems or config.evaluation.problems:
        text += " Evaluate on more problems."
        return Cause(cause="too_few_episodes", text=text, setting=None)
    return Cause(cause="too_few_episodes", text=text, setting="evaluation.final_episodes=100")


@dataclass(frozen=True)
class _Symptoms:
    """The rules of the diagnosis. Each public method returns its cause if the metrics show it."""

    config: Config
    metrics: Sequence[Metrics]
    has_time_limit: bool

    def no_reward(self) -> Cause | None:
        """No training step of any iteration had a reward."""
        shares = self._series("rewarded_share")
        if len(shares) < len(self.metrics) or not len(shares) or shares.any():
            return None
        text = (
            "No reward was ever seen in training, so there was nothing to learn from. Reward "
            "progress towards the goal, or give exploration more room."
        )
        return Cause(cause="no_reward", text=text, setting=self._more_exploration())

    def same_returns(self) -> Cause | None:
        """All training episodes had the same return."""
        if self.config.is_competitive:  # The two sides of self-play may always add up to zero.
            return None
        means = self._series("episode_return")
        stds = self._series("episode_return_std")
        if not len(stds) or self._series("episodes").sum() < FEWEST_EPISODES:
            return None
        if max(stds.max(), np.ptp(means)) > _SAME_SHARE * np.abs(means).max():
            return None
        text = (
            f"Every training episode earned the same, {means[0]:.5g}, so no action looked better "
            "than another. Check that the reward depends on the actions, or give exploration more "
            "room."
        )
        return Cause(cause="same_returns", text=text, setting=self._more_exploration())

    def cut_answers(self) -> Cause | None:
        """Most of a language model's episodes had a cut-off answer in the last half of the run."""
        shares = _last_half(self._series("cut_rate"))
        if not len(shares) or shares.mean() < _MOSTLY_CUT:
            return None
        text = (
            f"{shares.mean():.0%} of the episodes had an answer that was cut off, so the reward "
            "may never have seen its end. Raise language.max_new_tokens."
        )
        return Cause(cause="cut_answers", text=text, setting=None)

    def failed_episodes(self) -> Cause | None:
        """The reward or the text environment raised in many training episodes."""
        failed = self._series("failed_episodes").sum()
        played = self._series("episodes").sum() + self._series("excluded_episodes").sum()
        if not failed or failed < _OFTEN_FAILING * played:
            return None
        text = (
            f"The reward or the environment raised in {failed:,.0f} of {played:,.0f} training "
            "episodes. `rllib-lite transcripts` lists the failed ones with their errors."
        )
        return Cause(cause="failed_episodes", text=text, setting=None)

    def large_updates(self) -> Cause | None:
        """The updates moved the policy too far, by their KL divergence."""
        divergences = self._series("approx_kl")
        if not len(divergences) or divergences.mean() < _LARGE_KL:
            return None
        text = (
            f"The updates were too large: approx_kl averaged {divergences.mean():.2g}, where "
            "0.01 is usual."
        )
        return Cause(cause="large_updates", text=text, setting=self._lower_rate(divergences.mean()))

    def actions_at_bounds(self) -> Cause | None:
        """Most continuous actions were at their bounds in the last half of the run."""
        shares = self._series("at_bounds_share")
        if not len(shares) or _last_half(shares).mean() < _MOSTLY_AT_BOUNDS:
            return None
        text = (
            f"{_last_half(shares).mean():.0%} of the actions sat at their bounds, where a change "
            "of the policy changes nothing."
        )
        model = self.config.model
        setting: str | None
        if model.initial_log_std > 0:
            setting = "model.initial_log_std=0"
        elif not model.normalize_observations:
            setting = "model.normalize_observations=true"
        else:
            setting = self._lower_rate()
        return Cause(cause="actions_at_bounds", text=text, setting=setting)

    def still_rising(self) -> Cause | None:
        """A line fitted to the last half of the training returns clearly rises."""
        # The opponents of self-play grow stronger too, so only the fixed ones show its progress.
        where = "evaluation" if self.config.is_competitive else "training"
        all_returns = self._series("eval_return" if where == "evaluation" else "episode_return")
        returns = _last_half(all_returns)
        if len(returns) < 4 or self.config.evaluation.best_by != "return":
            return None
        (slope, _), covariance = np.polyfit(np.arange(len(returns)), returns, 1, cov=True)
        noise = max(math.sqrt(covariance[0, 0]), _SAME_SHARE * np.abs(returns).max())
        if slope <= _RISING_STANDARD_ERRORS * noise:
            return None
        if slope * len(returns) < _RISING_SHARE * np.ptp(all_returns):
            return None
        text = f"The return in {where} was still rising at the end."
        return Cause(cause="still_rising", text=text, setting=self._longer())

    def collapsed_entropy(self) -> Cause | None:
        """The policy became nearly deterministic, and the algorithm has an entropy bonus."""
        entropy_coef = getattr(self.config.algorithm, "entropy_coef", None)
        entropies = self._series("entropy")
        if entropy_coef is None or len(entropies) < 2:
            return None
        late = _last_half(entropies).mean()
        has_continuous_actions = len(self._series("at_bounds_share")) > 0
        if has_continuous_actions:
            has_collapsed = late < entropies[0] - _COLLAPSED_NATS
        else:
            has_collapsed = late < _COLLAPSED_SHARE * max(entropies[0], math.log(2))
        if not has_collapsed:
            return None
        text = (
            f"The entropy collapsed from {entropies[0]:.2g} to {late:.2g}, so the policy stopped "
            "trying other actions."
        )
        # Spread over a whole vocabulary, a large bonus would turn answers into noise.
        bonus = max(3 * entropy_coef, 0.01 if self.config.base_model else 0.1)
        return Cause(
            cause="collapsed_entropy", text=text, setting=f"algorithm.entropy_coef={bonus:.2g}"
        )

    def useless_critic(self) -> Cause | None:
        """The critic's explained variance was low in the last half of the run."""
        explained = _last_half(self._series("explained_variance"))
        if not len(explained) or np.median(explained) >= _LEAST_EXPLAINED:
            return None
        if self._series("episode_length").max(initial=0) == 1:
            return None  # A return that one action decides leaves a critic little to explain.
        text = (
            "The critic explains next to nothing: explained_variance is "
            f"{np.median(explained):.2f}."
        )
        model = self.config.model
        setting = None
        has_raw_rewards = not getattr(self.config.algorithm, "normalize_rewards", True)
        if has_raw_rewards and not self.config.base_model:
            setting = "algorithm.normalize_rewards=true"
        elif self.config.base_model or model.id:
            text += " The observation may lack what the reward depends on."
        elif not model.normalize_observations:
            setting = "model.normalize_observations=true"
        elif not model.memory:
            text += " The observation may lack what the reward depends on, or showed it earlier."
            setting = "model.memory=gru"
        return Cause(cause="useless_critic", text=text, setting=setting)

    def nothing_stands_out(self) -> Cause:
        """The cause to give when no other rule applies."""
        text = "Nothing stands out in the metrics. The start may be hard to beat, or need longer."
        return Cause(cause="unknown", text=text, setting=self._longer())

    def _series(self, name: str) -> np.ndarray:
        """A metric in the iterations that have it."""
        values = [line.get(name) for line in self.metrics]
        return np.array([value for value in values if value is not None], float)

    def _more_exploration(self) -> str:
        """An override for more exploration: longer episodes, larger groups or a longer run."""
        rollout = self.config.rollout
        lengths = self._series("episode_length")
        if self.has_time_limit and len(lengths) and np.ptp(lengths) == 0:
            return f"env.max_episode_steps={10 * round(lengths[0])}"
        if rollout.mode == "groups":
            return f"rollout.group_size={4 * rollout.group_size}"
        return self._longer(10)

    def _lower_rate(self, divergence: float = 0) -> str | None:
        """An override for a tenth of the learning rate, or a hundredth if the KL is above 1."""
        rate = getattr(self.config.algorithm, "learning_rate", None)
        if rate is None:
            return None
        lower = rate / (100 if divergence > 1 else 10)
        return f"algorithm.learning_rate={np.format_float_positional(lower, 2, fractional=False)}"

    def _longer(self, times: int = 4) -> str:
        return f"iterations={times * self.config.iterations}"


def _last_half(values: np.ndarray) -> np.ndarray:
    return values[len(values) // 2 :]
