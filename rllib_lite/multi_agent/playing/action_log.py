"""The actions of all agents in an episode so far, from which a new collector can replay it."""

from collections.abc import Sequence

import numpy as np

from rllib_lite.control.playing.open_episodes import MAX_REPLAY_STEPS
from rllib_lite.multi_agent.playing.controllers import Choice


class ActionLog:
    """A row of `width` numbers for each action, in the order of the turns.

    An episode that grows too long keeps none, lest every checkpoint grow with an endless one.
    """

    def __init__(self, width: int) -> None:
        self._rows = np.zeros((0, width))
        self._recent: list[np.ndarray] = []
        self._count = 0

    def add(self, choices: Sequence[Choice]) -> None:
        """Append the actions of one step."""
        self._count += len(choices)
        if self._count <= MAX_REPLAY_STEPS:
            self._recent += [choice.action for choice in choices]

    def rows(self) -> np.ndarray:
        """All actions, each padded with zeros, as [actions, width]."""
        width = self._rows.shape[1]
        if self._count > MAX_REPLAY_STEPS:
            self._rows = np.zeros((0, width))
        else:
            recent = np.zeros((len(self._recent), width))
            for row, action in zip(recent, self._recent, strict=True):
                row[: action.size] = action.ravel()
            self._rows = np.concatenate([self._rows, recent])
        self._recent = []
        return self._rows
