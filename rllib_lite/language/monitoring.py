"""Watching a language run: its metrics, its warnings, and what stops it.

Each collector takes `counts` and `notices` from its batch. The other methods of `LanguageMonitor`
see only the sums of those counts.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

from rllib_lite.agents.chunks import NEARLY_ALL, cut_answers_notice
from rllib_lite.agents.unanswered import unanswered_text
from rllib_lite.base.intervals import variance_ratio
from rllib_lite.config import Config
from rllib_lite.errors import EnvError, InputError, counted
from rllib_lite.language.engine_kinds import EngineKind
from rllib_lite.storage.records import Metrics, MonitorState, Notices, RolloutStatistics, Trained

if TYPE_CHECKING:
    from rllib_lite.data.batch import Batch
    from rllib_lite.language.policy import TextGenerator

_log = logging.getLogger(__name__)
_RECENT_ITERATIONS = 3
"""For so many iterations in a row, groups must nearly tie before the run warns of it."""
_MOST_FAILING_ITERATIONS = 3
"""After so many iterations in a row in which nearly every episode failed, the run stops."""
_FIRST_ERROR = "First, "
"""Comes before the first error in the notice of failures, so that `check` can find it there."""


class _Counts(NamedTuple):
    """A language run's entries in `RolloutStatistics.counts`. Each is a sum over the batch."""

    excluded: int = 0
    """Episodes that were left out for an invalid reward."""
    failed: int = 0
    """Episodes whose reward function or environment failed, whether left out or not."""
    failed_problems: int = 0
    """How many different problems the failed episodes had."""
    unanswered: int = 0
    """Episodes that were left out because not even one turn fitted the context."""
    overflows: int = 0
    """Episodes that were truncated because the context was full."""
    cut_answers: int = 0
    """Episodes with an answer that `language.max_new_tokens` ended."""
    unreadable: int = 0
    """Turns whose answer could not be read."""
    answer_tokens: int = 0
    groups: int = 0
    std_sum: float = 0
    """The sum over groups of the standard deviation of their returns."""
    variance_sum: float = 0
    """The sum over groups of the variance of their returns."""
    variance_squares: float = 0
    """The sum over groups of the square of that variance."""

    @classmethod
    def of(cls, statistics: RolloutStatistics) -> _Counts:
        return cls(**statistics.counts)  # type: ignore[arg-type]


class LanguageMonitor:
    """The `Monitor` of a language model."""

    def __init__(self, config: Config, engine: EngineKind) -> None:
        self._group_size = config.rollout.group_size
        self._engine = engine

    def counts(self, policy: TextGenerator, played: Batch) -> dict[str, float]:
        """The entries of `_Counts` for one collector's batch."""
        is_scored = ~played.rows["episode_return"].isnan()
        counts = _unscored_counts(played)
        if is_scored.any():
            counts |= _scored_counts(played if is_scored.all() else played[is_scored])
        return counts

    def notices(self, policy: TextGenerator, played: Batch) -> Notices:
        """Warnings of unanswered, failed and cut episodes, and of a template without tools."""
        from rllib_lite.language.programs.notices import program_notices
        from rllib_lite.language.tools.plain_form import PlainForm

        config = policy.chat_setup.config
        notices = program_notices(played, config)
        unanswered = (played.rows["episode_length"] == 0).numpy()
        if unanswered.any():
            problems = played.text["problem_id"][unanswered]
            named = unanswered_text(problems, played.rows["seed"].numpy()[unanswered])
            notices["unanswered"] = (
                f"{named} metrics.jsonl counts such episodes as unanswered_episodes."
            )

        errors = [error for error in played.text["error"] if error]
        if errors:
            fates = {"lowest": "score below the others of their group", "exclude": "are left out"}
            fate = fates.get(str(config.failed_reward), f"score {config.failed_reward}")
            notices["failed"] = (
                f"{counted(len(errors), 'episode')} failed. Such episodes {fate}, and "
                f"metrics.jsonl counts them as failed_episodes. {_FIRST_ERROR}{errors[0]}"
            )

        cut = cut_answers_notice(played.rows["info", "cut_answers"].numpy())
        if cut:
            notices["cut"] = (
                f"{cut} It is {config.max_new_tokens} now. metrics.jsonl has the share as cut_rate."
            )

        if (
            config.tools
            and config.tool_form != "plain"
            and isinstance(policy.chat_setup.format.tool_form, PlainForm)
        ):
            notices["tools"] = (
                "The model's chat template has no form for tools, so they are described in the "
                "prompt and called as CALL name(arguments)."
            )
        return notices

    def check(self, statistics: RolloutStatistics, notices: Notices) -> None:
        """Refuse a collection in which nearly all episodes failed, or none has a score."""
        counts = _Counts.of(statistics)
        if _nearly_all_failed(statistics) and counts.failed_problems > 1:
            first_error = notices["failed"].partition(_FIRST_ERROR)[2]
            played = statistics.episodes + counts.excluded
            raise EnvError(
                f"{counts.failed} of {played} episodes failed. {_FIRST_ERROR}{first_error}"
            )
        if statistics.episodes or counts.failed:
            return
        if counts.excluded:
            raise EnvError("every episode's reward is None, NaN or infinite; return numbers")
        if counts.unanswered:
            raise InputError(
                "no episode could take a single turn within the context; shorten the prompts, "
                "or raise language.max_context"
            )

    def metrics(self, statistics: RolloutStatistics) -> Metrics:
        """The language metrics of an iteration. There are none if no episode has a score."""
        episodes = statistics.episodes
        if not episodes:
            return {}
        counts = _Counts.of(statistics)
        return {
            "unreadable_rate": counts.unreadable / max(statistics.length_sum, 1),
            "answer_tokens": counts.answer_tokens / episodes,
            "cut_rate": counts.cut_answers / episodes,
            "in_group_std": counts.std_sum / counts.groups,
            "variance_ratio": variance_ratio(
                counts.groups, counts.variance_sum, counts.variance_squares
            ),
            "overflowed_episodes": counts.overflows + counts.unanswered,
            "unanswered_episodes": counts.unanswered,
            "excluded_episodes": counts.excluded,
            "failed_episodes": counts.failed,
        }

    def review(
        self, state: MonitorState, statistics: RolloutStatistics, trained: Trained
    ) -> MonitorState:
        """Stop or warn a run that has gone wrong, and return the state for the next iteration."""
        self._check_log_prob_gap(trained)
        failing_before = state.get("failing_iterations", 0)
        return {
            "failing_iterations": _failing_iterations(failing_before, statistics),
            "group_stds": self._watch_group_stds(state.get("group_stds", []), statistics),
        }

    def _check_log_prob_gap(self, trained: Trained) -> None:
        """Stop a run whose learner computes another model than the one that sampled."""
        gap = trained.metrics.get("log_prob_gap") or 0
        limit, advice = self._engine.gap_limit(trained.resolved)
        if gap > limit:
            raise InputError(
                f"the log-probabilities of sampling differ from the learner's by {gap:.2g} on "
                f"average, which is no rounding. {advice}, and train in another --run-dir"
            )

    def _watch_group_stds(self, before: list[float], statistics: RolloutStatistics) -> list[float]:
        """The highest in-group standard deviation so far, then the latest few.

        Warns when all of the latest have fallen far below the highest.
        """
        if not statistics.episodes:
            return before
        counts = _Counts.of(statistics)
        latest = counts.std_sum / counts.groups
        highest, *recent = before or [0.0]
        recent.append(latest)
        stds = [max(highest, latest), *recent[-_RECENT_ITERATIONS:]]
        if self._group_size > 1 and _has_collapsed(stds) and not _has_collapsed(before):
            _log.warning(
                "The spread of returns within groups has collapsed: for %d iterations it has been "
                "at most a tenth of its highest, %.3g. Groups that tie teach nothing. Unless the "
                "task is solved, lower algorithm.learning_rate, raise language.temperature or "
                "language.kl_coef, or change the problems' difficulty.",
                _RECENT_ITERATIONS,
                stds[0],
            )
        return stds


def _unscored_counts(played: Batch) -> dict[str, float]:
    """The counts of episodes that failed, or that have no return and so are left out."""
    rows = played.rows
    has_failed = played.text["error"].astype(bool)
    problems = played.text["problem_id"][has_failed]
    seeds = rows["seed"].numpy()[has_failed]
    # An episode without a problem is told apart by its seed.
    failed_problems = {problem or seed for problem, seed in zip(problems, seeds, strict=True)}
    is_unscored = rows["episode_return"].isnan()
    has_answered = rows["episode_length"] > 0
    return {
        "failed": int(has_failed.sum()),
        "failed_problems": len(failed_problems),
        "excluded": len(rows["episode_id"][is_unscored & has_answered].unique()),
        "unanswered": len(rows["episode_id"][is_unscored & ~has_answered].unique()),
    }


def _scored_counts(batch: Batch) -> dict[str, float]:
    """The counts of a batch in which every episode has a return."""
    from rllib_lite.data.groups import Groups  # Imports torch.

    groups = Groups.of(batch)
    rewards = batch.steps["reward"]
    returns = groups.per_episode(batch.sum_per_row(rewards))
    magnitudes = groups.per_episode(batch.sum_per_row(rewards.abs()))
    stds = groups.std(returns, magnitudes)
    return {
        "groups": len(groups),
        "overflows": int((batch.text["stop_reason"] == "context").sum()),
        "std_sum": float(stds.sum()),
        "variance_sum": float((stds**2).sum()),
        "variance_squares": float((stds**4).sum()),
        "cut_answers": int((batch.rows["info", "cut_answers"] > 0).sum()),
        "unreadable": int(batch.rows["info", "unreadable"].nansum()),
        "answer_tokens": int(batch.rows["info", "answer_tokens"].nansum()),
    }


def _failing_iterations(before: int, statistics: RolloutStatistics) -> int:
    """In how many iterations in a row nearly every episode has failed. Too many stop the run.

    One iteration with a single problem cannot tell a bad problem from a broken grader.
    """
    count = before + 1 if _nearly_all_failed(statistics) else 0
    if count >= _MOST_FAILING_ITERATIONS:
        raise EnvError(
            f"nearly every episode has failed for {count} iterations in a row. The warning of "
            "the first of them has the error"
        )
    return count


def _nearly_all_failed(statistics: RolloutStatistics) -> bool:
    counts = _Counts.of(statistics)
    played = statistics.episodes + counts.excluded
    return bool(counts.failed) and counts.failed >= NEARLY_ALL * played


def _has_collapsed(stds: list[float]) -> bool:
    """Whether all recent standard deviations are at most a tenth of the highest, which is first."""
    highest, *recent = stds or [0.0]
    return len(recent) == _RECENT_ITERATIONS and max(recent) <= highest / 10
