"""What the built-in text environments share: their spaces, and moves on a grid."""

import gymnasium as gym
from gymnasium import spaces

from rllib_lite.tables.lines import RECORD_LIMIT

Cell = tuple[int, int]
"""A position on a grid, as row and column."""
MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
"""The change of row and column that each move makes."""


class TextEnv(gym.Env[str, str]):
    """A Gymnasium environment whose observations and actions are strings."""

    # A text may be as long as the longest record that a table of problems may hold.
    observation_space = spaces.Text(RECORD_LIMIT, min_length=0)
    action_space = observation_space


def moved(cell: Cell, move: str, steps: int = 1) -> Cell:
    """The cell that lies `steps` moves from `cell`. Negative steps go the opposite way."""
    row, column = cell
    row_change, column_change = MOVES[move]
    return row + steps * row_change, column + steps * column_change
