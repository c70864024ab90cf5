"""Walking to a goal between holes, on a map drawn from the seed."""

from itertools import product
from typing import Any

from rllib_lite.envs.text.base import MOVES, Cell, TextEnv, moved
from rllib_lite.errors import InputError

_RULES = "Walk over the ice to the goal and avoid the holes. Answer left, down, right or up."
_LEGEND = " On the map P is you, G the goal and O a hole."


class FrozenLake(TextEnv):
    """Pays 1 at the goal, which can always be reached and is at least two moves away.

    `view` is "map", or "words" for where the goal lies and which neighbours are holes. With the
    chance `slip`, a move goes to one side instead.
    """

    def __init__(self, size: int = 4, holes: int = 3, slip: float = 0.0, view: str = "map") -> None:
        if not (size >= 2 and 0 <= holes <= size * size // 2 - 1 and view in ("map", "words")):
            raise InputError(
                "FrozenLake takes a size of 2 or more, holes on under half of the cells, and the "
                "view map or words"
            )
        self._size, self._count, self._slip, self._view = size, holes, slip, view
        self._cells = list(product(range(size), range(size)))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        while True:
            drawn = self.np_random.permutation(len(self._cells))[: self._count + 2]
            self._player, self._goal, *self._holes = (self._cells[at] for at in drawn)
            if self._distance() >= 2:
                rules = _RULES + _LEGEND * (self._view == "map")
                return self._observe(), {"instructions": rules, "legal_actions": list(MOVES)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self.np_random.random() < self._slip:
            moves = list(MOVES)
            action = moves[(moves.index(action) + self.np_random.choice([1, 3])) % 4]
        if (target := moved(self._player, action)) in self._cells:
            self._player = target
        won = self._player == self._goal
        over = won or self._player in self._holes
        return self._observe(), float(won), over, False, {"success": won}

    def _distance(self) -> int:
        """In moves, or 0 if there is no way."""
        reached, free = {self._player}, set(self._cells) - set(self._holes)
        for moves in range(len(free)):
            if self._goal in reached:
                return moves
            reached |= {moved(cell, move) for cell in reached for move in MOVES} & free
        return 0

    def _observe(self) -> str:
        if self._view == "map":
            marks: dict[Cell, str] = dict.fromkeys(self._holes, "O") | {
                self._goal: "G",
                self._player: "P",
            }
            rows = (
                " ".join(marks.get((r, c), "_") for c in range(self._size))
                for r in range(self._size)
            )
            return "\n".join(rows)
        down, right = (goal - player for goal, player in zip(self._goal, self._player, strict=True))
        ways = [move for move, (r, c) in MOVES.items() if r * down + c * right > 0]
        holes = [move for move in MOVES if moved(self._player, move) in self._holes]
        return f"Holes: {', '.join(holes) or 'none'}. Goal: {', '.join(ways) or 'here'}."
