"""Pushing boxes onto targets, in a room drawn from the seed."""

from itertools import product
from typing import Any

from rllib_lite.envs.text.base import MOVES, TextEnv, moved
from rllib_lite.errors import InputError

_RULES = (
    "Push every box onto a target. You cannot pull. On the map # is a wall, P you, X a box, O a "
    "target, * a box on a target and S you on a target. Answer left, down, right or up."
)


class Sokoban(TextEnv):
    """Pays 1 when all boxes are on targets.

    A room is made by pulling boxes off their targets for `depth` moves, so it can be solved in as
    many. `size` counts the outer walls.
    """

    def __init__(self, size: int = 6, boxes: int = 1, depth: int = 6) -> None:
        if not (size >= 5 and 1 <= boxes <= size - 4 and depth >= 1):
            raise InputError("Sokoban takes a size of 5 or more, 1 to size - 4 boxes, and a depth")
        self._size, self._count, self._depth = size, boxes, depth

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        inside = list(product(range(1, self._size - 1), repeat=2))
        while True:
            cells = [inside[at] for at in self.np_random.permutation(len(inside))]
            floor = cells[len(cells) // 8 :]
            self._floor, self._player = set(floor), floor[-1]
            self._targets, self._boxes = set(floor[: self._count]), set(floor[: self._count])
            for at in self.np_random.integers(4, size=self._depth):
                self._pull(list(MOVES)[at])
            if self._boxes != self._targets:
                return self._observe(), {"instructions": _RULES, "legal_actions": list(MOVES)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        near, far = moved(self._player, action), moved(self._player, action, 2)
        if near in self._boxes and far in self._floor - self._boxes:
            self._boxes ^= {near, far}
        if near in self._floor - self._boxes:
            self._player = near
        won = self._boxes == self._targets
        return self._observe(), float(won), won, False, {"success": won}

    def _pull(self, move: str) -> None:
        if (ahead := moved(self._player, move)) in self._floor - self._boxes:
            if (behind := moved(self._player, move, -1)) in self._boxes:
                self._boxes ^= {behind, self._player}
            self._player = ahead

    def _observe(self) -> str:
        def mark(row: int, column: int) -> str:
            cell = row, column
            kind = "PS" if cell == self._player else "X*" if cell in self._boxes else "_O"
            return kind[cell in self._targets] if cell in self._floor else "#"

        side = range(self._size)
        return "\n".join(" ".join(mark(row, column) for column in side) for row in side)
