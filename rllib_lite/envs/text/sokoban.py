"""A built-in text environment: push boxes onto targets, in a room drawn from the seed."""

from itertools import product
from typing import Any

from rllib_lite.envs.text.base import MOVES, Cell, TextEnv, moved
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

    _player: Cell
    _boxes: set[Cell]
    _targets: set[Cell]

    def __init__(self, size: int = 6, boxes: int = 1, depth: int = 6) -> None:
        if not (size >= 5 and 1 <= boxes <= size - 4 and depth >= 1):
            raise InputError("Sokoban takes a size of 5 or more, 1 to size - 4 boxes, and a depth")
        self._size = size
        self._box_count = boxes
        self._depth = depth

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Draw rooms until one is not solved already."""
        super().reset(seed=seed)
        self._draw_room()
        while self._boxes == self._targets:
            self._draw_room()
        return self._observe(), {"instructions": _RULES, "legal_actions": list(MOVES)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Make a move, pushing a box that is in the way if the cell beyond it is free."""
        ahead = moved(self._player, action)
        beyond = moved(self._player, action, 2)
        if ahead in self._boxes and self._is_free(beyond):
            self._move_box(ahead, beyond)
        if self._is_free(ahead):
            self._player = ahead
        won = self._boxes == self._targets
        return self._observe(), float(won), won, False, {"success": won}

    def _draw_room(self) -> None:
        inside = list(product(range(1, self._size - 1), range(1, self._size - 1)))
        cells = [inside[index] for index in self.np_random.permutation(len(inside))]
        inner_walls = len(cells) // 8
        floor = cells[inner_walls:]
        self._floor = set(floor)
        self._player = floor[-1]
        self._targets = set(floor[: self._box_count])
        self._boxes = set(self._targets)
        moves = list(MOVES)
        for index in self.np_random.integers(len(moves), size=self._depth):
            self._pull(moves[index])

    def _pull(self, move: str) -> None:
        """Make a move if the way is free, and drag along a box that is behind the player."""
        ahead = moved(self._player, move)
        if not self._is_free(ahead):
            return
        behind = moved(self._player, move, -1)
        if behind in self._boxes:
            self._move_box(behind, self._player)
        self._player = ahead

    def _is_free(self, cell: Cell) -> bool:
        return cell in self._floor and cell not in self._boxes

    def _move_box(self, source: Cell, destination: Cell) -> None:
        self._boxes.remove(source)
        self._boxes.add(destination)

    def _observe(self) -> str:
        lines = []
        for row in range(self._size):
            lines.append(" ".join(self._mark((row, column)) for column in range(self._size)))
        return "\n".join(lines)

    def _mark(self, cell: Cell) -> str:
        if cell not in self._floor:
            return "#"
        is_target = cell in self._targets
        if cell == self._player:
            return "S" if is_target else "P"
        if cell in self._boxes:
            return "*" if is_target else "X"
        return "O" if is_target else "_"
