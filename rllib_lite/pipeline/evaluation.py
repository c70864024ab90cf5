"""Plays an evaluation on the workers, and stores its results.

`Scorer` cuts the episodes into chunks, which go to whichever worker is free. It then writes a
Parquet table with a row for each episode, and returns the means as an `Evaluation`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_lite.agents.chunks import (
    INFO,
    KEYS_LEFT_OUT,
    KEYS_LEFT_OUT_NOTICE,
    NEARLY_ALL,
    TEXTS,
    Chunk,
    concat_chunks,
    cut_answers_notice,
    has_no_model_calls,
    info_columns,
)
from rllib_lite.agents.stand_ins import RandomActions, Reference, Rule, StandIn
from rllib_lite.agents.unanswered import unanswered_text
from rllib_lite.base.intervals import mean_interval, pass_at
from rllib_lite.config import Config
from rllib_lite.config.sections.evaluation import EPISODES_PER_CHUNK, EvaluationConfig
from rllib_lite.config.sections.language import FailedReward
from rllib_lite.config.sections.rollout import LONGEST_EPISODE
from rllib_lite.errors import EnvError, InputError
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import results_name
from rllib_lite.storage.records import Baseline, Evaluation, File, Notices, ProblemSet
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.handles import Handle

if TYPE_CHECKING:
    from rllib_lite.workers.collector import CollectorRole

_METADATA = {"rllib_lite": json.dumps({"format": "evaluation", "version": 3})}


@dataclass(frozen=True)
class Plan:
    """What an evaluation plays, fixed before it begins."""

    weights: File
    numbers: Sequence[int]
    """The rows of the problems to play or, without a data set, the numbers of the episodes."""
    results: str
    """The name of the file that the results are written to."""
    stand_in: StandIn | None = None
    """A rule or random actions to play in place of `weights`, which then give only the spaces."""
    own_weights: File | None = None
    """The run's own weights, if `weights` are a reference's."""
    opponents: Mapping[str, Reference] = field(default_factory=dict)
    """Whom a competitive run is scored against, by name."""

    @property
    def opponent_digests(self) -> list[object]:
        """What the opponents add to a key of these results. Nothing, if there are none."""
        return [(name, opponent.digest) for name, opponent in self.opponents.items()]


def references_for(
    config: Config, first_weights: File | None, baseline: Baseline | None
) -> dict[str, Reference]:
    """Return the references that apply to a run, by their names in `compared_with`."""
    references = {}
    if first_weights:
        references["start"] = Reference(first_weights.digest, first_weights)
    if agent_for(config).checks.has_stand_ins:
        references["random"] = Reference("random", stand_in=RandomActions())
    if baseline and baseline.weights:
        references["baseline"] = Reference(baseline.digest, baseline.weights)
    elif baseline:
        references["baseline"] = Reference(baseline.digest, stand_in=Rule.named(baseline.name))
    return references


class Scorer:
    """Plans and plays a run's evaluations.

    If an evaluation fails, its finished chunks are remembered, so a retry plays only the rest.

    Args:
        evaluators: The workers that play the episodes.
        storage: Where the results are written.
        problems: The problems to evaluate on, if there is a data set.
        config: The run's settings.
        files_digest: A digest of the user's files that only evaluation reads.
        training_problems: How many problems the run trains on, which gives a reward its `epoch`.
        opponents_of: Given the weights to be scored, whom a competitive run scores them against.
    """

    def __init__(
        self,
        evaluators: Handle[CollectorRole],
        storage: Storage,
        problems: ProblemSet | None,
        config: Config,
        files_digest: str = "",
        training_problems: int = 0,
        opponents_of: Callable[[File], Mapping[str, Reference]] = lambda weights: {},
    ) -> None:
        self._opponents_of = opponents_of
        self._evaluators = evaluators
        self._training_problems = training_problems
        self._storage = storage
        self.problems = problems
        settings = config.evaluation
        self._settings = settings
        self._failed_reward = config.failed_reward
        self._limit = settings.max_episode_steps or LONGEST_EPISODE
        self.rules: tuple[object, ...] = (
            settings.deterministic,
            settings.max_episode_steps,
            settings.env.model_dump(),
            settings.samples,
            files_digest,
        )
        """The settings that decide what an episode scores."""
        if config.base_model:
            # Only a language model's episode can fail, and it then gets this metric's worst value.
            self.rules += (settings.best_by, settings.lower_is_better)
        self._samples = settings.samples
        self._borrows_gpus = agent_for(config).is_large
        self._plan: Plan | None = None
        self._chunks: dict[int, Chunk] = {}

    @property
    def final_count(self) -> int:
        """How many episodes or problems the evaluation at a run's end plays."""
        return self.problems.count if self.problems else self._settings.final_episodes

    def plan(self, iteration: int, weights: File, episodes: int) -> Plan:
        """Plan an evaluation of the `weights` of `iteration`, on so many `episodes` or problems.

        With more problems than `episodes`, those played are spread evenly over the file.
        """
        samples_suffix = f"-times-{self._samples}" if self._samples > 1 else ""
        problems = self.problems
        if problems is None:
            name = results_name(iteration, f"{episodes}-episodes{samples_suffix}")
            return Plan(weights, range(episodes), name, opponents=self._opponents_of(weights))
        episodes = min(episodes, problems.count)
        numbers = [index * problems.count // episodes for index in range(episodes)]
        label = f"{episodes}-problems-{problems.file.digest[:8]}{samples_suffix}"
        return Plan(weights, numbers, results_name(iteration, label))

    def score(self, plan: Plan) -> Evaluation:
        """Play the plan, and write a row for each episode."""
        if plan != self._plan:
            self._plan = plan
            self._chunks = {}
        starts = range(0, len(plan.numbers), EPISODES_PER_CHUNK)
        unplayed = [start for start in starts if start not in self._chunks]
        calls = (self._call(plan, start) for start in unplayed)
        for index, chunk in self._evaluators.as_free(calls):
            self._chunks[unplayed[index]] = chunk
        if self._borrows_gpus:
            self._evaluators.tell_all(lambda collector: collector.end_evaluation())
        chunks = [self._chunks[start] for start in starts]
        self._plan = None
        self._chunks = {}
        columns = _with_failures_scored(concat_chunks(chunks), self._failed_reward, self._settings)
        return _stored(
            self._storage, plan.results, columns, self.problems, self._limit, self._samples
        )

    def _call(self, plan: Plan, start: int) -> Callable[[CollectorRole], Chunk]:
        """The call that has a worker play the chunk of `plan` that begins at `start`."""
        # All that the call refers to is sent with it, so it must not refer to the whole plan.
        part = replace(plan, numbers=plan.numbers[start : start + EPISODES_PER_CHUNK])
        problems = self.problems.file if self.problems else None
        trained_on = self._training_problems
        return lambda collector: collector.evaluate(
            part.weights,
            part.numbers,
            problems,
            part.stand_in,
            trained_on,
            part.own_weights,
            part.opponents,
        )


def _has_failed(columns: Chunk) -> np.ndarray:
    """For each episode, whether its reward function or its environment failed."""
    return columns.get("error", np.zeros(len(columns["seed"]))).astype(bool)


def _with_failures_scored(
    columns: Chunk, failed_reward: FailedReward, settings: EvaluationConfig
) -> Chunk:
    """Give failed episodes their scores, or raise if nearly all of them failed.

    A failed episode is no success. By default it scores 0, or the worst of the others if lower.
    """
    failed = _has_failed(columns)
    if failed.mean() >= NEARLY_ALL:
        first = columns["error"][failed][0]
        raise EnvError(
            f"{failed.sum()} of {len(failed)} evaluation episodes failed. First, {first}"
        )
    if not failed.any():
        return columns
    changed = {}
    if failed_reward == "lowest":
        worst = np.nanmin(columns["return"][~failed], initial=0)
        changed["return"] = np.where(failed, worst, columns["return"])
    if settings.best_by.startswith(INFO) and settings.best_by in columns:
        values = columns[settings.best_by]
        worst_of = np.nanmax if settings.lower_is_better else np.nanmin
        changed[settings.best_by] = np.where(failed, worst_of(values, initial=0), values)
    is_success_known = not np.isnan(columns["success"][~failed]).all()
    changed["success"] = np.where(failed, 0 if is_success_known else np.nan, columns["success"])
    if f"{INFO}success" in columns:
        changed[f"{INFO}success"] = changed["success"]
    return columns | changed


def _stored(
    storage: Storage,
    name: str,
    columns: Chunk,
    problems: ProblemSet | None,
    limit: int,
    samples: int,
) -> Evaluation:
    """Write the episodes in `columns` to the file `name`, and return their summary.

    `limit` is the length at which episodes were cut off, and `samples` is how often each problem
    was played. An episode whose return is NaN is excluded from all means.
    """
    excluded = np.isnan(columns["return"])
    notices = _notices(columns, limit)
    if has_no_model_calls(columns) and not _has_failed(columns).any():
        raise InputError(
            "the program called the model in no evaluation episode, so its score is not the "
            "model's. Check that its client uses the endpoint and the key that it is given"
        )
    if excluded.all():
        if "unanswered" in notices:
            raise InputError(f"no evaluation episode has a score. {notices['unanswered']}")
        raise EnvError("every evaluation episode's reward is None, NaN or infinite; return numbers")

    info = {
        key: np.ma.masked_array(values, excluded | ~np.isfinite(values))
        for key, values in info_columns(columns).items()
    }
    table = _results_table(columns, info, problems, samples)
    info_means = {key: values.mean() for key, values in info.items() if values.count()}
    # A problem's samples are no independent evidence, so each problem counts once.
    by_problem = np.ma.masked_array(columns["return"], excluded).reshape(-1, samples)
    returns = by_problem.mean(1).compressed()

    success = columns["success"]
    success_rate = None
    if not np.isnan(success[~excluded]).all():
        success_rate = np.nan_to_num(success[~excluded]).mean()
    elif np.isin(by_problem.compressed(), (0, 1)).all():
        success = columns["return"]  # For pass@k, returns of 0 and 1 stand for success.
    if samples > 1 and np.isnan(success).all():
        notices["pass@k"] = "pass@k needs success; return a bool, or set env.success_return."
    elif samples > 1:
        info_means |= _pass_at_k(success, excluded, samples)

    return Evaluation(
        episodes=int((~excluded).sum()),
        mean_return=returns.mean(),
        return_interval=mean_interval(returns),
        success_rate=success_rate,
        info=info_means,
        failed_episodes=int(_has_failed(columns).sum()),
        results=storage.write(name, lambda path: pq.write_table(table, path)),
        notices=notices,
    )


def _results_table(
    columns: Chunk, info: Mapping[str, np.ndarray], problems: ProblemSet | None, samples: int
) -> pa.Table:
    """A row for each episode, with null for what is unknown or excluded."""
    if problems:
        ids = pa.array(columns["problem_id"])
        if problems.integer_ids:
            ids = ids.cast("int64")
    else:
        ids = pa.array(columns["episode_id"] // samples)
    excluded = np.isnan(columns["return"])
    success = columns["success"]
    return pa.table(
        {
            "problem_id": ids,
            "return": pa.array(columns["return"], mask=excluded),
            "length": columns["length"],
            "success": pa.array(success, mask=np.isnan(success) | excluded),
            "seed": columns["seed"],
            **{name: pa.array(values) for name, values in info.items()},
            "sample": columns["episode_id"] % samples,
            **{name: pa.array(columns[name], pa.string()) for name in TEXTS if name in columns},
        },
        metadata=_METADATA,
    )


def _pass_at_k(success: np.ndarray, excluded: np.ndarray, samples: int) -> dict[str, Any]:
    """The mean pass@k over the problems, for k = `samples` and each power of two below that."""
    counted = ~excluded
    tries_by_problem = counted.reshape(-1, samples).sum(1).tolist()
    wins_by_problem = ((success > 0) & counted).reshape(-1, samples).sum(1).tolist()
    powers_of_two = {2**exponent for exponent in range(samples.bit_length())}
    means = {}
    for k in sorted(powers_of_two | {samples}):
        estimates = [
            pass_at(k, tries, wins)
            for tries, wins in zip(tries_by_problem, wins_by_problem, strict=True)
            if tries
        ]
        means[f"info.pass@{k}"] = np.mean(estimates)
    return means


def _notices(columns: Chunk, limit: int) -> Notices:
    """The warnings that an evaluation's episodes call for, by subject."""
    notices = {}
    unscored = np.isnan(columns["return"])
    unanswered = columns["length"] == 0
    count = len(unscored)
    failed = _has_failed(columns)
    invalid = (unscored & ~unanswered & ~failed).sum()
    if invalid:
        notices["invalid"] = (
            f"The reward was None, NaN or infinite in {invalid} of {count} evaluation episodes. "
            "Those do not count."
        )
    if failed.any():
        score = columns["return"][failed][0]
        fate = "are left out" if np.isnan(score) else f"count with a return of {score:.5g}"
        notices["failed"] = (
            f"{failed.sum()} of {count} evaluation episodes failed, and {fate}. First, "
            f"{columns['error'][failed][0]}"
        )
    cut_answers = cut_answers_notice(columns.get(f"{INFO}cut_answers", np.zeros(0)))
    if cut_answers:
        notices["cut answers"] = f"In an evaluation, {cut_answers}"
    if unanswered.any():
        named = unanswered_text(columns["problem_id"][unanswered], columns["seed"][unanswered])
        notices["unanswered"] = f"In an evaluation of {count}, {named}"
    if INFO + KEYS_LEFT_OUT in columns:
        notices["info keys"] = KEYS_LEFT_OUT_NOTICE
    cut_off = columns["cut_off"].sum()
    if cut_off:
        notices["cut off"] = (
            f"{cut_off} of {count} evaluation episodes had not ended after {limit:,} steps, and "
            "were cut off with the return that they had by then. evaluation.max_episode_steps "
            "decides that, or env.max_episode_steps for training too."
        )
    return notices
