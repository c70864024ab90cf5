"""Sharing an evaluation out over the collectors, and storing its results."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_lite.errors import EnvError
from rllib_lite.intervals import mean_interval
from rllib_lite.runtime.crew import COLLECTOR, Crew
from rllib_lite.runtime.files import RunFiles, results_name
from rllib_lite.runtime.records import Evaluation, File, ProblemSet

_log = logging.getLogger(__name__)
# Fixed, because a forward pass can round differently in a batch of another size, and results
# must not depend on the number of workers.
_CHUNK = 25
_METADATA = {"rllib_lite": json.dumps({"format": "evaluation", "version": 1})}

Played = dict[int, dict[str, np.ndarray]]
"""The results of finished chunks, by where each starts in a plan's numbers."""


@dataclass(frozen=True)
class Plan:
    """What an evaluation plays, fixed before it begins."""

    weights: File
    numbers: Sequence[int]
    """Rows of `problems`, or without them the numbers of evaluation episodes."""
    problems: ProblemSet | None
    results: str

    @classmethod
    def of(cls, iteration: int, weights: File, episodes: int, problems: ProblemSet | None) -> Self:
        """With more problems than `episodes`, those played are spread evenly over the file."""
        numbers: Sequence[int]
        if problems is None:
            numbers, label = range(episodes), f"{episodes}-episodes"
        else:
            episodes = min(episodes, problems.count)
            numbers = [at * problems.count // episodes for at in range(episodes)]
            label = f"{len(numbers)}-problems-{problems.file.digest[:8]}"
        return cls(weights, numbers, problems, results_name(iteration, label))


def score(crew: Crew, files: RunFiles, plan: Plan, played: Played) -> Evaluation:
    """Play what `played` lacks and write a row for each episode. Give a retry the same `played`."""
    starts = range(0, len(plan.numbers), _CHUNK)
    left = [start for start in starts if start not in played]
    problems = plan.problems and plan.problems.file
    calls = ((plan.weights, plan.numbers[start : start + _CHUNK], problems) for start in left)
    for at, chunk in crew.as_free(COLLECTOR, "evaluate_seconds", "evaluate", calls):
        played[left[at]] = chunk

    columns = {key: np.concatenate([played[at][key] for at in starts]) for key in played[0]}
    ids = pa.array(columns["problem_id" if plan.problems else "episode_id"])
    success, excluded = columns["success"], np.isnan(columns["return"])
    unknown, returns = np.isnan(success) | excluded, columns["return"][~excluded]
    if excluded.all():
        raise EnvError("every evaluation episode's reward is None, NaN or infinite; return numbers")
    if excluded.any():
        _log.warning(
            "%d evaluation episodes had an invalid reward and do not count.", excluded.sum()
        )
    table = pa.table(
        {
            "problem_id": ids.cast("int64") if plan.problems and plan.problems.integer_ids else ids,
            "return": pa.array(columns["return"], mask=excluded),
            "length": columns["length"],
            "success": pa.array(success, mask=unknown),
            "seed": columns["seed"],
        },
        metadata=_METADATA,
    )
    return Evaluation(
        episodes=len(returns),
        mean_return=returns.mean(),
        return_interval=mean_interval(returns),
        success_rate=None if unknown.all() else np.nan_to_num(success[~excluded]).mean(),
        results=files.write(plan.results, lambda path: pq.write_table(table, path)),
    )
