"""A built-in text environment: walk to a goal between holes, on a map drawn from the seed."""

from itertools import product
from typing import Any

from rllib_lite.envs.text.base import MOVES, Cell, TextEnv, moved
from rllib_lite.errors import InputError

_RULES = "Walk over the ice to the goal and avoid the holes. Answer left, down, right or up."
_LEGEND = " On the map P is you, G the goal and O a hole."


class FrozenLake(TextEnv):
    """Pays 1 at the goal, which can always be reached and is at least two moves away.

    Args:
        size: The number of cells along each side.
        holes: The number of holes. Stepping into one ends the episode.
        slip: The chance that a move goes to one side instead.
        view: "map", or "words" for where the goal lies and which neighbours are holes.
    """

    _player: Cell
    _goal: Cell
    _holes: list[Cell]

    def __init__(self, size: int = 4, holes: int = 3, slip: float = 0.0, view: str = "map") -> None:
        if not (size >= 2 and 0 <= holes <= size * size // 2 - 1 and view in ("map", "words")):
            raise InputError(
                "FrozenLake takes a size of 2 or more, holes on under half of the cells, and the "
                "view map or words"
            )
        self._size = size
        self._hole_count = holes
        self._slip = slip
        self._view = view
        self._cells = list(product(range(size), range(size)))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Draw maps until the goal can be reached, and not in a single move."""
        super().reset(seed=seed)
        self._draw_map()
        while self._moves_to_goal() < 2:
            self._draw_map()
        rules = _RULES + _LEGEND if self._view == "map" else _RULES
        return self._observe(), {"instructions": rules, "legal_actions": list(MOVES)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Make a move. One that would leave the map does nothing."""
        if self.np_random.random() < self._slip:
            moves = list(MOVES)  # In this order, each move is a quarter turn from the last.
            quarter_turns = self.np_random.choice([1, 3])
            action = moves[(moves.index(action) + quarter_turns) % 4]
        target = moved(self._player, action)
        if target in self._cells:
            self._player = target
        won = self._player == self._goal
        terminated = won or self._player in self._holes
        return self._observe(), float(won), terminated, False, {"success": won}

    def _draw_map(self) -> None:
        order = self.np_random.permutation(len(self._cells))
        cells = [self._cells[index] for index in order[: self._hole_count + 2]]
        self._player = cells[0]
        self._goal = cells[1]
        self._holes = cells[2:]

    def _moves_to_goal(self) -> int:
        """The length of the shortest way to the goal, or 0 if there is none."""
        ice = set(self._cells) - set(self._holes)
        reached = {self._player}
        for moves in range(len(ice)):
            if self._goal in reached:
                return moves
            neighbours = {moved(cell, move) for cell in reached for move in MOVES}
            reached |= neighbours & ice
        return 0

    def _observe(self) -> str:
        return self._as_map() if self._view == "map" else self._as_words()

    def _as_map(self) -> str:
        marks: dict[Cell, str] = dict.fromkeys(self._holes, "O")
        marks[self._goal] = "G"
        marks[self._player] = "P"
        lines = []
        for row in range(self._size):
            lines.append(" ".join(marks.get((row, column), "_") for column in range(self._size)))
        return "\n".join(lines)

    def _as_words(self) -> str:
        rows_to_goal = self._goal[0] - self._player[0]
        columns_to_goal = self._goal[1] - self._player[1]
        towards_goal = [
            move
            for move, (row_change, column_change) in MOVES.items()
            if row_change * rows_to_goal + column_change * columns_to_goal > 0
        ]
        into_holes = [move for move in MOVES if moved(self._player, move) in self._holes]
        holes = ", ".join(into_holes) or "none"
        goal = ", ".join(towards_goal) or "here"
        return f"Holes: {holes}. Goal: {goal}."
