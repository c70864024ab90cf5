"""The results of finished episodes as NumPy columns, with one entry for each episode.

Evaluation yields such a chunk for each stretch that it plays, and `concat_chunks` joins them.
The limits on `info` and on failed answers are here too, since this module needs no torch.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

Chunk = dict[str, np.ndarray]
"""Columns by name, such as `seed`, `return` and `length`."""
INFO = "info."
"""The prefix of the columns that hold the scalars of the environment's `info`."""
TEXTS = ("answer", "transcript", "error", "rendered")
"""What a language model's episodes have beside their numbers."""
NEARLY_ALL = 0.9
"""If this share of the episodes fails, the fault is not in the answers, and the run stops."""
MANY_CUT = 0.2
"""A run warns if `language.max_new_tokens` cuts off an answer in this share of the episodes."""
MOST_INFO_KEYS = 256
"""Each key of `info` is a column, so without a limit a new key at every step would fill a disk."""
KEYS_LEFT_OUT = "keys_left_out"
"""A key of our own in `info`: how many of the row's keys were beyond that limit."""
KEYS_LEFT_OUT_NOTICE = (
    f"The environment's info has more than {MOST_INFO_KEYS} different keys. The most frequent "
    f"{MOST_INFO_KEYS} are kept, and the rest are left out; info.{KEYS_LEFT_OUT} counts those. Put "
    "what varies into the values, and not into the keys."
)


def cut_answers_notice(cut_answers: np.ndarray) -> str | None:
    """A warning if many episodes have an answer that was cut off. NaN stands for no episode."""
    counts = cut_answers[~np.isnan(cut_answers)]
    cut = int((counts > 0).sum())
    if not cut or cut < MANY_CUT * len(counts):
        return None
    return (
        f"{cut:,} of {len(counts):,} episodes had an answer that was cut off. If they need more "
        "tokens, raise language.max_new_tokens."
    )


def info_keys_kept(counts: Mapping[str, int], always: Collection[str]) -> list[str]:
    """The keys of `info` that get a column, in order of name.

    Args:
        counts: How often each key occurs. The most frequent `MOST_INFO_KEYS` get a column.
        always: Keys that get one if they occur at all, beyond that limit.
    """
    required = counts.keys() & set(always)
    by_frequency = sorted(counts.keys() - required, key=lambda key: (-counts[key], key))
    return sorted([*required, *by_frequency[:MOST_INFO_KEYS]])


def info_columns(chunk: Chunk) -> Chunk:
    """The columns of `chunk` that come from `info`."""
    return {name: values for name, values in chunk.items() if name.startswith(INFO)}


def concat_chunks(chunks: Sequence[Chunk]) -> Chunk:
    """The rows of all `chunks`. A scalar of `info` that some of them lack is NaN there."""
    counts: Counter[str] = Counter()
    for chunk in chunks:
        for name, values in info_columns(chunk).items():
            counts[name] += int(np.isfinite(values).sum())
    kept_names = info_keys_kept(counts, always=(f"{INFO}success", INFO + KEYS_LEFT_OUT))
    if len(kept_names) < len(counts):
        chunks = [_with_only(kept_names, chunk) for chunk in chunks]
    columns = {}
    for name in sorted({name for chunk in chunks for name in chunk}):
        parts = [chunk.get(name, np.full(len(chunk["seed"]), np.nan)) for chunk in chunks]
        columns[name] = np.concatenate(parts)
    return columns


def _with_only(info_names: Collection[str], chunk: Chunk) -> Chunk:
    """`chunk` with only these columns of `info`, and a count of the keys that this leaves out."""
    dropped = info_columns(chunk).keys() - set(info_names)
    left_out = np.nan_to_num(chunk.get(INFO + KEYS_LEFT_OUT, np.zeros(len(chunk["seed"]))))
    for name in dropped:
        left_out = left_out + np.isfinite(chunk[name])
    remaining = {name: values for name, values in chunk.items() if name not in dropped}
    return remaining | {INFO + KEYS_LEFT_OUT: left_out}


def has_no_model_calls(columns: Chunk) -> bool:
    """Whether these are episodes of an agent program, and the model has answered in none."""
    counts = (f"{INFO}model_calls", f"{INFO}answer_tokens")
    return all(name in columns and not columns[name].any() for name in counts)
