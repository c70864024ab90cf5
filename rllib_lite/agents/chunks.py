"""Facts of finished episodes, as columns with a row for each. Needs no torch."""

from collections.abc import Sequence

import numpy as np

Chunk = dict[str, np.ndarray]
INFO = "info."
TEXTS = ("answer", "transcript", "error")
"""What a language model's episodes have beside their numbers."""


def info_columns(chunk: Chunk) -> Chunk:
    return {name: values for name, values in chunk.items() if name.startswith(INFO)}


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """A scalar of `info` that some of them lack is NaN there."""
    return {
        name: np.concatenate([own.get(name, np.full(len(own["seed"]), np.nan)) for own in chunks])
        for name in sorted({name for chunk in chunks for name in chunk})
    }
