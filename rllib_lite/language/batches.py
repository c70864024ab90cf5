"""Played text episodes as a batch, with a step for each token."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rllib_lite.agents.episodes import episode_fields, info_fields
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key, nest, offsets_of
from rllib_lite.language.play import PlayedEpisode


def as_batch(
    played: Sequence[PlayedEpisode], policy_version: int, keeps_rendered: bool = False
) -> Batch:
    """A row for each token sequence. An episode's last row carries its outcome and transcript."""
    owners = [one for one in played for _ in one.dialogue.sequences]
    sequences = [sequence for one in played for sequence in one.dialogue.sequences]
    outcomes = [
        one if sequence is one.dialogue.sequences[-1] else None
        for one, sequence in zip(owners, sequences, strict=True)
    ]
    offsets = offsets_of(torch.tensor([len(sequence.tokens) for sequence in sequences]))
    rewards = np.zeros(int(offsets[-1]), np.float32)
    for start, sequence in zip(offsets.tolist(), sequences, strict=False):
        for position, reward in sequence.rewards.items():
            rewards[start + position] = reward

    def joined(name: str, dtype: type) -> np.ndarray:
        return np.array([value for one in sequences for value in getattr(one, name)], dtype)

    steps: dict[Key, Any] = {
        ("action",): joined("tokens", np.int32),
        ("reward",): rewards,
        ("log_prob",): joined("log_probs", np.float32),
        ("entropy",): joined("entropies", np.float32),
        ("loss_mask",): joined("sampled", bool),
    }
    infos = [{k: float(value) for k, value in one.info.items()} if one else {} for one in outcomes]
    our_counts = {"unreadable", *(name for one in played for name in one.dialogue.counts)}
    fields: dict[Key, Any] = {
        **episode_fields([one.episode for one in owners]),
        ("policy_version",): np.full(len(sequences), policy_version),
        ("end",): np.array([one.end if one else End.CUT for one in outcomes], np.int8),
        **info_fields(infos, always=our_counts),
    }
    text = {
        "problem_id": [one.episode.problem and one.episode.problem.id for one in owners],
        "transcript": [one and json.dumps(one.dialogue.transcript()) for one in outcomes],
        "answer": [one and one.dialogue.last_answer() for one in outcomes],
        "error": [str(one.error) if one and one.error else None for one in outcomes],
        "stop_reason": [one and one.stop_reason for one in outcomes],
        "allowed_tokens": [json.dumps(sequence.allowed) for sequence in sequences],
    }
    if keeps_rendered:
        text["rendered"] = [one and _rendered(one) for one in outcomes]
    columns = {name: np.array(values, object) for name, values in text.items()}
    return Batch(nest(fields, len(sequences)), nest(steps, len(rewards)), offsets, columns)


def _rendered(played: PlayedEpisode) -> str:
    return json.dumps([sequence.text for sequence in played.dialogue.sequences])
