"""Reading and searching the episodes of a language run, which is safe while the run trains.

Training episodes come from the stored rollouts, and evaluation episodes from the results files.
`reports/transcripts.py` formats them.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_lite.errors import DamagedFileError, InputError
from rllib_lite.storage import file_in
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import EVALUATIONS
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import read_policy_spec
from rllib_lite.workers.agents import agent_for

_RESULTS = re.compile(rf"{EVALUATIONS}/(?:(?:evaluate-)?(\d{{6,}})|start)-.*\.parquet")
"""Matches a results file, and captures its iteration. Those of the first weights have none."""
_BATCH_COLUMNS = ("episode_id", "group_id", "problem_id", "episode_return", "transcript", "error")


class Transcript(TypedDict):
    """One episode of a language model: its conversation and how it was scored."""

    source: str
    """Either "training" or "evaluation"."""
    iteration: int
    problem_id: str | None
    group_id: int | None
    reward: float | None
    error: str | None
    messages: list[dict[str, Any]]
    rendered: list[str] | None
    """The exact text that the model saw and sampled: one, or more if earlier turns changed."""


@dataclass(frozen=True)
class Search:
    """Which episodes are wanted. Each field that is given narrows them."""

    evaluation: bool = False
    iteration: int | None = None
    problem: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    failed: bool = False
    text: str | None = None
    latest: bool = False
    """Whether to search only the last iteration that has episodes."""

    def accepts(self, episode: Transcript) -> bool:
        """Whether `episode` meets every condition. One without a reward fails any bound on it."""
        reward = np.nan if episode["reward"] is None else episode["reward"]
        if self.problem is not None and episode["problem_id"] != self.problem:
            return False
        if self.min_reward is not None and not reward >= self.min_reward:
            return False
        if self.max_reward is not None and not reward <= self.max_reward:
            return False
        if self.failed and not episode["error"]:
            return False
        if self.text is None:
            return True
        texts = [episode["error"] or ""]
        texts += [message["content"] for message in episode["messages"]]
        return any(self.text.casefold() in text.casefold() for text in texts)


def find_transcripts(
    history: History, search: Search, limit: int, rendered: bool = False
) -> dict[str, Any]:
    """Up to `limit` episodes, the latest iteration's first, and whether there are `more`.

    A run that has collected nothing has only the episodes of its evaluations. With `rendered`,
    each episode also has the exact text that the model saw.
    """
    if not history.config.base_model:
        raise InputError(
            f"{history.storage.root} is no run of a language model, so it has no transcripts"
        )
    last = next(reversed(history.iterations), 0)
    if search.iteration is not None and search.iteration > last:
        raise InputError(f"the run has no iteration {search.iteration}; its last is {last}")
    has_batches = any(entry["progress"]["batches"] for entry in history.iterations.values())
    if search.evaluation or search.iteration == 0 or not has_batches:
        episodes = _evaluation_episodes(history, search.iteration)
    else:
        episodes = _training_episodes(history, search.iteration, rendered)
    if search.latest:
        by_iteration = itertools.groupby(episodes, lambda episode: episode["iteration"])
        episodes = next((group for _, group in by_iteration), iter(()))
    # One more than the limit is read, to learn whether there are more.
    matches = list(itertools.islice(filter(search.accepts, episodes), limit + 1))
    if not rendered:
        for episode in matches:
            episode["rendered"] = None
    return {"episodes": matches[:limit], "more": len(matches) > limit}


def best_and_worst(history: History) -> dict[str, Transcript]:
    """The "best" and "worst" episode of the last iteration's group with the widest reward range.

    The result is empty if the run has no such transcripts.
    """
    groups: dict[int | None, list[Transcript]] = {}
    if history.config.base_model and history.iterations:
        last_iteration = next(reversed(history.iterations))
        for episode in _training_episodes(history, last_iteration):
            groups.setdefault(episode["group_id"], []).append(episode)
    if not groups:
        return {}
    ranked = [sorted(group, key=_reward) for group in groups.values()]
    widest = max(ranked, key=lambda group: _reward(group[-1]) - _reward(group[0]))
    return {"best": widest[-1], "worst": widest[0]}


def before_and_after(history: History, count: int) -> list[tuple[Transcript, Transcript]]:
    """Up to `count` problems of the final evaluation, as the first and last weights played them.

    They are spread evenly from the largest gain to the largest loss, so that they do not flatter.
    """
    start = history.verdict.results.get("start")
    final = history.final_evaluation
    if not (history.config.base_model and start and final):
        return []
    last_iteration = next(reversed(history.iterations))
    before = list(_episodes_in_results(history, start, 0))
    after = list(_episodes_in_results(history, final.results, last_iteration))
    if len(before) != len(after) or not after:
        return []
    pairs = list(zip(before, after, strict=True))
    pairs.sort(key=lambda pair: _reward(pair[0]) - _reward(pair[1]))
    ranks = np.linspace(0, len(pairs) - 1, min(count, len(pairs))).round()
    return [pairs[int(rank)] for rank in ranks]


def _reward(episode: Transcript) -> float:
    return episode["reward"] or 0.0


def _training_episodes(
    history: History, only_iteration: int | None, rendered: bool = False
) -> Iterator[Transcript]:
    """The stored training episodes, the latest iteration's first."""
    decode = None
    if rendered:
        spec = read_policy_spec(history.storage.fetch(history.checkpoint().weights))
        decode = agent_for(history.config).policies.decoder(spec)
    for iteration, entry in reversed(history.iterations.items()):
        if only_iteration in (None, iteration):
            for batch in entry["progress"]["batches"]:
                yield from _episodes_in_batch(history, File(**batch), iteration, decode)


def _episodes_in_batch(
    history: History, batch: File, iteration: int, decode: Callable[[list[int]], str] | None
) -> Iterator[Transcript]:
    """The episodes in a rollout file. `decode` turns tokens into their `rendered` text."""
    try:
        path = history.storage.fetch(batch)
    except DamagedFileError:  # Or removed, under storage.keep_rollouts.
        return
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_file(file).read_all()
        wanted = (*_BATCH_COLUMNS, "action") if decode else _BATCH_COLUMNS
        columns = [name for name in wanted if name in table.column_names]
        rows = table.select(columns).to_pylist()
    # An episode has a row for each of its token sequences, and the last row has its outcome.
    for _, group in itertools.groupby(rows, lambda row: row["episode_id"]):
        sequences = list(group)
        last = sequences[-1]
        yield Transcript(
            source="training",
            iteration=iteration,
            problem_id=last["problem_id"],
            group_id=last["group_id"],
            reward=last["episode_return"],
            error=last.get("error"),
            messages=json.loads(last["transcript"]),
            rendered=[decode(row["action"]) for row in sequences] if decode else None,
        )


def _evaluation_episodes(history: History, only_iteration: int | None) -> Iterator[Transcript]:
    """The episodes of the stored evaluations, the latest iteration's first."""
    names_by_iteration: dict[int, list[str]] = {}
    for name in sorted(history.storage.files(EVALUATIONS)):
        match = _RESULTS.fullmatch(name)
        if match:
            names_by_iteration.setdefault(int(match[1] or 0), []).append(name)
    for iteration in sorted(names_by_iteration, reverse=True):
        if only_iteration not in (None, iteration):
            continue
        seen: set[str] = set()  # Evaluations of one checkpoint often play the same episodes.
        for name in names_by_iteration[iteration]:
            file = file_in(history.storage, name)
            episodes = list(_episodes_in_results(history, file, iteration))
            for episode in episodes:
                if json.dumps(episode) not in seen:
                    yield episode
            seen.update(json.dumps(episode) for episode in episodes)


def _episodes_in_results(history: History, results: File, iteration: int) -> Iterator[Transcript]:
    """The episodes in an evaluation's results file. A damaged file has none."""
    try:
        rows = pq.ParquetFile(history.storage.fetch(results)).read().to_pylist()
    except (DamagedFileError, pa.ArrowException):
        return
    for row in rows:
        if row.get("transcript"):
            yield Transcript(
                source="evaluation",
                iteration=iteration,
                problem_id=str(row["problem_id"]),
                group_id=None,
                reward=row["return"],
                error=row.get("error"),
                messages=json.loads(row["transcript"]),
                rendered=json.loads(row["rendered"]) if row.get("rendered") else None,
            )
