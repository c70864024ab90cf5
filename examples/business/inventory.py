"""A warehouse that orders pallets each day, and the rule that a planner might write for it.

rllib-lite train env.id=inventory:Inventory evaluation.baseline=inventory:rule
"""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PALLET = 100
"""The units on one pallet."""
MOST_PALLETS = 10
LEAD_DAYS = 3
DAYS = 120
MEAN_DEMAND = (280, 320, 360, 400, 520, 640, 280)
"""The mean units demanded on each day, from Monday to Sunday."""
SELLING_PRICE = 25
BUYING_PRICE = 15
STORAGE_PER_DAY = 1
DELIVERY_FEE = 300


class Inventory(gym.Env):
    """The action is the pallets to order. Demand beyond the stock is lost. The reward is euros."""

    observation_space = spaces.Dict(
        on_hand=spaces.Box(0, np.inf, (1,)),
        pipeline=spaces.Box(0, PALLET * MOST_PALLETS, (LEAD_DAYS,)),
        weekday=spaces.Discrete(7),
    )
    action_space = spaces.Discrete(MOST_PALLETS + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.day = 0
        self.on_hand = 600
        self.on_the_way = deque([400] * LEAD_DAYS)
        return self._observation(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        order = PALLET * int(action)
        self.on_hand += self.on_the_way.popleft()
        self.on_the_way.append(order)
        mean_demand = MEAN_DEMAND[self.day % 7]
        demand = round(self.np_random.gamma(shape=8, scale=mean_demand / 8))
        sales = min(demand, self.on_hand)
        self.on_hand -= sales
        euros = SELLING_PRICE * sales - BUYING_PRICE * order - STORAGE_PER_DAY * self.on_hand
        if order:
            euros -= DELIVERY_FEE
        self.day += 1
        return self._observation(), float(euros), False, self.day == DAYS, {}

    def _observation(self) -> dict:
        return {
            "on_hand": np.array([self.on_hand], np.float32),
            "pipeline": np.array(self.on_the_way, np.float32),
            "weekday": self.day % 7,
        }


def rule(obs: dict) -> int:
    """Order what brings the stock, with all that is on the way, back to 2,000."""
    missing = 2000 - obs["on_hand"][0] - obs["pipeline"].sum()
    return min(max(round(missing / PALLET), 0), MOST_PALLETS)
