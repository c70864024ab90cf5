"""A flight whose fare is set each day, and the fixed fare that an analyst might choose.

rllib-lite train env.id=seats:Seats evaluation.baseline=seats:rule
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SEATS = 150
DAYS = 90
FARES_IN_CENTS = (6_000, 9_000, 12_000, 16_000, 20_000, 25_000, 32_000, 40_000)


class Seats(gym.Env):
    """The action chooses a fare. The reward is cents.

    Late customers pay more, so it pays to keep seats for them: a decision with a long horizon.
    """

    observation_space = spaces.Box(np.array([0, 0]), np.array([SEATS, DAYS]), dtype=np.int32)
    """The seats and the days that are left."""
    action_space = spaces.Discrete(len(FARES_IN_CENTS))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.seats = SEATS
        self.days = DAYS
        return self._observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        fare = FARES_IN_CENTS[action]
        lateness = 1 - self.days / DAYS
        customers = self.np_random.poisson(6)
        mean_budget = 9_000 + 22_000 * lateness**3
        budgets = self.np_random.exponential(mean_budget, customers)
        sales = min(int((budgets >= fare).sum()), self.seats)
        self.seats -= sales
        self.days -= 1
        is_over = self.seats == 0 or self.days == 0
        return self._observation(), float(fare * sales), is_over, False, {"unsold": self.seats}

    def _observation(self) -> np.ndarray:
        return np.array([self.seats, self.days], np.int32)


def rule(obs: np.ndarray) -> int:
    """Always ask the same fare: the one that earns most among fixed fares."""
    return FARES_IN_CENTS.index(20_000)
