"""What the built-in text environments share."""

import gymnasium as gym
from gymnasium import spaces

from rllib_lite.tables.lines import RECORD_LIMIT

Cell = tuple[int, int]
MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}


class TextEnv(gym.Env[str, str]):
    observation_space = action_space = spaces.Text(RECORD_LIMIT, min_length=0)


def moved(cell: Cell, move: str, steps: int = 1) -> Cell:
    return cell[0] + steps * MOVES[move][0], cell[1] + steps * MOVES[move][1]
