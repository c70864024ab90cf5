"""Rows of tokens laid out for one forward pass: as a tree, or side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_lite.language.chat.template import Tokens, common_length


@dataclass(frozen=True)
class PackedTokens:
    inputs: dict[str, Tensor]
    cells: list[list[int]]
    """For each row, where its tokens lie in the flattened inputs."""


def packs(rows: Sequence[Tokens], budget: int, shared: bool) -> Iterator[list[int]]:
    """Positions in `rows`, in lists whose layout has at most `budget` tokens, or only one row."""
    pack: list[int] = []
    size = 0
    for at in sorted(range(len(rows)), key=lambda at: rows[at] if shared else (len(rows[at]),)):
        row = rows[at]
        if shared:
            grown = size + len(row) - common_length(row, rows[pack[-1]] if pack else ())
        else:
            grown = len(row) * (len(pack) + 1)
        if pack and grown > max(budget, size):
            yield pack
            pack, grown = [], len(row)
        pack.append(at)
        size = grown
    if pack:
        yield pack


def side_by_side(rows: Sequence[Tokens]) -> PackedTokens:
    """The plain path: padded on the right, where a causal model does not see it."""
    width = max(map(len, rows))
    ids = torch.tensor([row + (0,) * (width - len(row)) for row in rows])
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    cells = [list(range(at * width, at * width + len(row))) for at, row in enumerate(rows)]
    return PackedTokens({"input_ids": ids, "attention_mask": mask.long()}, cells)


def as_tree(rows: Sequence[Tokens]) -> PackedTokens:
    """One sequence in which each distinct prefix occurs once, and a token sees its own prefix."""
    tokens: list[int] = []
    depths: list[int] = []
    cells: list[list[int]] = [[] for _ in rows]
    # Sorted rows lay the tree out depth first, so what descends from a token is one stretch.
    ends = torch.zeros(sum(map(len, rows)), dtype=torch.long)
    path: list[int] = []
    before: Tokens = ()
    for at in sorted(range(len(rows)), key=rows.__getitem__):
        row, shared = rows[at], common_length(rows[at], before)
        path = path[:shared] + list(range(len(tokens), len(tokens) + len(row) - shared))
        tokens += row[shared:]
        depths += range(shared, len(row))
        ends[path], cells[at], before = len(tokens), path, row
    order = torch.arange(len(tokens))
    sees = (order[:, None] >= order) & (order[:, None] < ends[: len(tokens)])
    inputs = {
        "input_ids": torch.tensor([tokens]),
        "position_ids": torch.tensor([depths]),
        # Finite in bfloat16 too.
        "attention_mask": torch.where(sees, 0.0, -1e30)[None, None],
    }
    return PackedTokens(inputs, cells)
