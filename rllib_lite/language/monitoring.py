"""Watching a language run: its metrics, its warnings, and what stops it."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

from rllib_lite.agents.chunks import NEARLY_ALL, cut_answers_notice
from rllib_lite.agents.unanswered import unanswered_text
from rllib_lite.base.intervals import variance_ratio
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import EnvError, InputError, counted
from rllib_lite.storage.records import Metrics, Notices, Progress, RolloutStatistics, Trained

if TYPE_CHECKING:
    from rllib_lite.data.batch import Batch
    from rllib_lite.language.conversation.setup import ChatSetup

_log = logging.getLogger(__name__)
_RECENT_SPREADS = 3
_MOST_FAILING_ITERATIONS = 3
_MOST_SERVED_GAP = 0.5
_MOST_GAP_ON_A_GPU = 0.25
"""Rounding to bfloat16 gives about 0.04, and more if it changes a mixture's choice of experts."""
_MOST_GAP_IN_FLOAT32 = 0.02
_FIRST_ERROR = "First, "


def tally(batch: Batch) -> dict[str, float]:
    """The fields of a `RolloutStatistics` that only a language model has."""
    from rllib_lite.data.groups import Groups

    if not batch:
        return {}
    groups = Groups.of(batch)
    rewards = batch.steps["reward"]
    returns = groups.per_episode(batch.sum_per_row(rewards))
    magnitudes = groups.per_episode(batch.sum_per_row(rewards.abs()))
    stds = groups.std(returns, magnitudes)
    return {
        "groups": len(groups),
        "overflows": int((batch.text["stop_reason"] == "context").sum()),
        "spread_sum": stds.sum(),
        "variance_sum": (stds**2).sum(),
        "variance_squares": (stds**4).sum(),
        "cut_answers": int((batch.rows["info", "cut_answers"] > 0).sum()),
        "unreadable": int(batch.rows["info", "unreadable"].nansum()),
        "answer_tokens": int(batch.rows["info", "answer_tokens"].nansum()),
    }


def metrics(tally: RolloutStatistics) -> Metrics:
    if not tally.episodes:
        return {}
    return {
        "unreadable_rate": tally.unreadable / max(tally.length_sum, 1),
        "answer_tokens": tally.answer_tokens / tally.episodes,
        "cut_rate": tally.cut_answers / tally.episodes,
        "in_group_std": tally.spread_sum / tally.groups,
        "variance_ratio": variance_ratio(tally.groups, tally.variance_sum, tally.variance_squares),
        "overflowed_episodes": tally.overflows + tally.unanswered,
        "unanswered_episodes": tally.unanswered,
        "excluded_episodes": tally.excluded,
        "failed_episodes": tally.failed,
    }


def notices(chat_setup: ChatSetup, batch: Batch) -> Notices:
    """What the user should know of `batch`, which still has the episodes without a score."""
    from rllib_lite.language.tools.plain_form import PlainForm

    config = chat_setup.config
    found = {}
    unanswered = (batch.rows["episode_length"] == 0).numpy()
    if unanswered.any():
        problems = batch.text["problem_id"][unanswered]
        named = unanswered_text(problems, batch.rows["seed"].numpy()[unanswered])
        found["unanswered"] = f"{named} metrics.jsonl counts such episodes as unanswered_episodes."

    errors = [error for error in batch.text["error"] if error]
    if errors:
        fates = {"lowest": "score below the others of their group", "exclude": "are left out"}
        fate = fates.get(str(config.failed_reward), f"score {config.failed_reward}")
        found["failed"] = (
            f"{counted(len(errors), 'episode')} failed in every try. Such episodes {fate}, and "
            f"metrics.jsonl counts them as failed_episodes. {_FIRST_ERROR}{errors[0]}"
        )

    cut = cut_answers_notice(batch.rows["info", "cut_answers"].numpy())
    if cut:
        found["cut"] = (
            f"{cut} It is {config.max_new_tokens} now. metrics.jsonl has the share as cut_rate."
        )

    if (
        config.tools
        and config.tool_form != "plain"
        and isinstance(chat_setup.format.tool_form, PlainForm)
    ):
        found["tools"] = (
            "The model's chat template has no form for tools, so they are described in the prompt "
            "and called as CALL name(arguments)."
        )
    return found


def check_collection(tally: RolloutStatistics, notices: Notices) -> None:
    """Refuse a collection that nothing can be learned from, so that it is tried again."""
    if _nearly_all_failed(tally) and tally.failed_problems > 1:
        first = notices["failed"].partition(_FIRST_ERROR)[2]
        count = tally.episodes + tally.excluded
        raise EnvError(f"{tally.failed} of {count} episodes failed. {_FIRST_ERROR}{first}")
    if tally.episodes or tally.failed:
        return
    if tally.excluded:
        raise EnvError("every episode's reward is None, NaN or infinite; return numbers")
    if tally.unanswered:
        raise InputError(
            "no episode could take a single turn within the context; shorten the prompts, "
            "or raise language.max_context"
        )


def failing_iterations(before: Progress, tally: RolloutStatistics) -> int:
    """In how many iterations in a row nearly every episode has failed. Too many stop the run.

    One iteration with a single problem cannot tell a bad problem from a broken grader.
    """
    count = before.failing_iterations + 1 if _nearly_all_failed(tally) else 0
    if count >= _MOST_FAILING_ITERATIONS:
        raise EnvError(
            f"nearly every episode has failed for {count} iterations in a row. The warning of "
            "the first of them has the error"
        )
    return count


def _nearly_all_failed(tally: RolloutStatistics) -> bool:
    return bool(tally.failed) and tally.failed >= NEARLY_ALL * (tally.episodes + tally.excluded)


def check_log_prob_gap(config: LanguageConfig, trained: Trained) -> None:
    """Stop a run whose learner computes another model than the one that sampled."""
    gap = trained.metrics.get("log_prob_gap") or 0
    if config.is_served:
        # The server's log-probabilities are those among the tokens that top_p leaves.
        limit = _MOST_SERVED_GAP - math.log(config.top_p)
        way_out = "Serve the same model, with --logprobs-mode processed_logprobs"
    else:
        on_a_cpu = str(trained.resolved.get("device")).startswith("CPU")
        is_exact = trained.resolved.get("precision") == "float32" and config.dtype != "bfloat16"
        limit = _MOST_GAP_IN_FLOAT32 if on_a_cpu and is_exact else _MOST_GAP_ON_A_GPU
        way_out = (
            "This model's output depends on what else is in its batch or its cache. Try "
            "language.share_prefixes=false, rollout.envs=1 or language.dtype=float32"
        )
    if gap > limit:
        raise InputError(
            f"the log-probabilities of sampling differ from the learner's by {gap:.2g} on average, "
            f"which is no rounding. {way_out}, and train in another --run-dir"
        )


def watch_spreads(before: Progress, tally: RolloutStatistics, group_size: int) -> tuple[float, ...]:
    """The highest in-group standard deviation so far, then the latest few. Warns of a collapse."""
    if not tally.episodes:
        return before.spreads
    highest, *recent = before.spreads or (0.0,)
    latest = tally.spread_sum / tally.groups
    spreads = (max(highest, latest), *[*recent, latest][-_RECENT_SPREADS:])
    if group_size > 1 and _has_collapsed(spreads) and not _has_collapsed(before.spreads):
        _log.warning(
            "The spread of returns within groups has collapsed: for %d iterations it has been "
            "at most a tenth of its highest, %.3g. Groups that tie teach nothing. Unless the "
            "task is solved, raise language.temperature or language.kl_coef, or change the "
            "problems' difficulty.",
            _RECENT_SPREADS,
            spreads[0],
        )
    return spreads


def _has_collapsed(spreads: tuple[float, ...]) -> bool:
    highest, *recent = spreads or (0.0,)
    return len(recent) == _RECENT_SPREADS and max(recent) <= highest / 10
