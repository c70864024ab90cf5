"""Turning played text episodes into a `Batch`, with a step for each token.

An episode has a row for each of its token sequences. The last of those rows carries the episode's
outcome and its transcript.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_lite.agents.episodes import episode_fields, info_fields
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key, nest, offsets_of
from rllib_lite.language.conversation.sequence import TokenSequence
from rllib_lite.language.play import PlayedEpisode


class _Row(NamedTuple):
    played: PlayedEpisode
    sequence: TokenSequence
    is_last: bool
    """Whether this is the last token sequence of its episode."""


def as_batch(
    played: Sequence[PlayedEpisode], policy_version: int, keeps_rendered: bool = False
) -> Batch:
    """The batch of the episodes that the policy of `policy_version` has `played`.

    With `keeps_rendered`, it also has the text that the model saw, in the column `rendered`.
    """
    rows = []
    for episode in played:
        sequences = episode.record.sequences
        rows += [_Row(episode, sequence, sequence is sequences[-1]) for sequence in sequences]

    lengths = [len(row.sequence.tokens) for row in rows]
    offsets = offsets_of(torch.tensor(lengths))
    steps = _step_fields([row.sequence for row in rows], offsets.tolist())

    infos = [_info(row) for row in rows]
    count_names = {"unreadable"}
    for episode in played:
        count_names.update(episode.record.counts)
    ends = [row.played.end if row.is_last else End.CUT for row in rows]
    fields: dict[Key, Any] = {
        **episode_fields([row.played.episode for row in rows]),
        ("policy_version",): np.full(len(rows), policy_version),
        ("end",): np.array(ends, np.int8),
        **info_fields(infos, always=count_names),
    }
    text = _text_columns(rows, keeps_rendered)
    return Batch(nest(fields, len(rows)), nest(steps, sum(lengths)), offsets, text)


def _step_fields(sequences: Sequence[TokenSequence], offsets: Sequence[int]) -> dict[Key, Any]:
    """The arrays with an entry for each token. `offsets` says where each sequence begins."""
    rewards = np.zeros(offsets[-1], np.float32)
    for start, sequence in zip(offsets[:-1], sequences, strict=True):
        for position, reward in sequence.rewards.items():
            rewards[start + position] = reward

    def joined(attribute: str, dtype: type) -> np.ndarray:
        values = []
        for sequence in sequences:
            values += getattr(sequence, attribute)
        return np.array(values, dtype)

    return {
        ("action",): joined("tokens", np.int32),
        ("reward",): rewards,
        ("log_prob",): joined("log_probs", np.float32),
        ("entropy",): joined("entropies", np.float32),
        ("loss_mask",): joined("sampled", bool),
    }


def _info(row: _Row) -> dict[str, float]:
    if not row.is_last:
        return {}
    return {name: float(value) for name, value in row.played.info.items()}


def _text_columns(rows: Sequence[_Row], keeps_rendered: bool) -> dict[str, np.ndarray]:
    def on_last_rows(value_of: Callable[[PlayedEpisode], str | None]) -> list[str | None]:
        return [value_of(row.played) if row.is_last else None for row in rows]

    problems = [row.played.episode.problem for row in rows]
    columns: dict[str, Sequence[str | None]] = {
        "problem_id": [problem.id if problem else None for problem in problems],
        "transcript": on_last_rows(lambda played: json.dumps(played.record.transcript())),
        "answer": on_last_rows(lambda played: played.record.last_answer()),
        "error": on_last_rows(lambda played: str(played.error) if played.error else None),
        "stop_reason": on_last_rows(lambda played: played.stop_reason),
        "allowed_tokens": [json.dumps(row.sequence.allowed) for row in rows],
    }
    if keeps_rendered:
        columns["rendered"] = on_last_rows(_rendered)
    return {name: np.array(values, object) for name, values in columns.items()}


def _rendered(played: PlayedEpisode) -> str:
    return json.dumps([sequence.text for sequence in played.record.sequences])
