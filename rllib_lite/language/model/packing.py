"""Laying out rows of tokens for one forward pass: side by side, or as a prefix tree.

The answers of a group begin with the same prompt. In a tree that prompt is computed once, and the
attention mask keeps the branches from seeing each other. That mask has an entry for each pair of
tokens, so long rows go side by side, where they need none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_lite.language.chat.template import Tokens, common_length

LARGEST_TREE = 4096
"""The most tokens in a prefix tree. Its mask then takes 64 MiB."""


@dataclass(frozen=True)
class PackedTokens:
    """Rows of tokens as the keyword arguments of a model's forward pass."""

    inputs: dict[str, Tensor]
    cells: list[list[int]]
    """For each row, where its tokens lie in the flattened inputs."""


def packs(rows: Sequence[Tokens], budget: int, shared: bool) -> Iterator[list[int]]:
    """Divide `rows` into forward passes, and yield the indices of each pass's rows.

    Args:
        rows: The tokens of each row.
        budget: The most tokens in a pass. A row that is longer than this still gets one.
        shared: Whether the model can share prefixes, as for `laid_out`.
    """
    longest_in_tree = LARGEST_TREE if shared else -1
    in_trees = [index for index, row in enumerate(rows) if len(row) <= longest_in_tree]
    others = [index for index, row in enumerate(rows) if len(row) > longest_in_tree]
    # In a tree neighbours should have long common prefixes, and side by side similar lengths.
    in_trees.sort(key=lambda index: rows[index])
    others.sort(key=lambda index: len(rows[index]))
    yield from _filled(rows, in_trees, min(budget, LARGEST_TREE), shared=True)
    yield from _filled(rows, others, budget, shared=False)


def laid_out(rows: Sequence[Tokens], shared: bool) -> PackedTokens:
    """One of the `packs` as a tree, if the model can share prefixes and the rows are short."""
    is_short = max(len(row) for row in rows) <= LARGEST_TREE
    return as_tree(rows) if shared and is_short else side_by_side(rows)


def _filled(
    rows: Sequence[Tokens], order: list[int], budget: int, shared: bool
) -> Iterator[list[int]]:
    """Fill one pack after another with the `rows` that `order` names."""
    pack: list[int] = []
    size = 0
    for index in order:
        row = rows[index]
        if shared:
            previous_row = rows[pack[-1]] if pack else ()
            size_with_row = size + len(row) - common_length(row, previous_row)
        else:
            size_with_row = len(row) * (len(pack) + 1)
        if pack and size_with_row > max(budget, size):
            yield pack
            pack = []
            size_with_row = len(row)
        pack.append(index)
        size = size_with_row
    if pack:
        yield pack


def side_by_side(rows: Sequence[Tokens]) -> PackedTokens:
    """Lay `rows` out as a batch, padded on the right. A causal model needs no mask for that."""
    lengths = [len(row) for row in rows]
    width = max(lengths)
    input_ids = torch.tensor([row + (0,) * (width - len(row)) for row in rows])
    cells = []
    for index, length in enumerate(lengths):
        start = index * width
        cells.append(list(range(start, start + length)))
    return PackedTokens({"input_ids": input_ids}, cells)


def as_tree(rows: Sequence[Tokens]) -> PackedTokens:
    """Lay `rows` out as one sequence that has each distinct prefix once.

    Each token attends only to the tokens of its own prefix.
    """
    tokens: list[int] = []
    position_ids: list[int] = []
    cells: list[list[int]] = [[] for _ in rows]
    # Sorted rows lay the tree out depth first, so a token's descendants follow it without a gap.
    subtree_ends = torch.zeros(sum(len(row) for row in rows), dtype=torch.long)
    previous_row: Tokens = ()
    previous_cells: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: rows[index]):
        row = rows[index]
        shared_length = common_length(row, previous_row)
        first_new_cell = len(tokens)
        tokens += row[shared_length:]
        position_ids += range(shared_length, len(row))
        cells[index] = previous_cells[:shared_length] + list(range(first_new_cell, len(tokens)))
        subtree_ends[cells[index]] = len(tokens)
        previous_row = row
        previous_cells = cells[index]

    # A query attends to a key if it lies in the key's subtree.
    keys = torch.arange(len(tokens))
    queries = keys[:, None]
    attends = (queries >= keys) & (queries < subtree_ends[: len(tokens)])
    inputs = {
        "input_ids": torch.tensor([tokens]),
        "position_ids": torch.tensor([position_ids]),
        # -1e30 is finite in bfloat16 too.
        "attention_mask": torch.where(attends, 0.0, -1e30)[None, None],
    }
    return PackedTokens(inputs, cells)
