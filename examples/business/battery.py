"""A grid battery that trades on hourly prices, and the rule that a trader might write for it.

rllib-lite train env.id=battery:Battery evaluation.baseline=battery:rule
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CAPACITY_KWH = 2000
POWER_KW = 500
EFFICIENCY = 0.95
WEAR_EUROS_PER_MWH = 8
HOURS = 168
FORECAST_HOURS = 6


class Battery(gym.Env):
    """One week. The action is kilowatts to sell, or below zero to buy. The reward is euros."""

    observation_space = spaces.Dict(
        soc_kwh=spaces.Box(0, CAPACITY_KWH, (1,)),
        price=spaces.Box(-500, 3000, (1,)),
        forecast=spaces.Box(-500, 3000, (FORECAST_HOURS,)),
        hour=spaces.Discrete(24),
    )
    action_space = spaces.Box(-POWER_KW, POWER_KW, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.prices = self._draw_prices(HOURS + 8)  # The last forecasts look past the week's end.
        self.hour = 0
        self.stored_kwh = CAPACITY_KWH / 2
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        most_sold = min(POWER_KW, self.stored_kwh)
        most_bought = min(POWER_KW, CAPACITY_KWH - self.stored_kwh)
        drawn_kwh = min(max(float(action[0]), -most_bought), most_sold)
        self.stored_kwh -= drawn_kwh
        if drawn_kwh > 0:
            traded_kwh = drawn_kwh * EFFICIENCY
        else:
            traded_kwh = drawn_kwh / EFFICIENCY
        revenue = traded_kwh * self.prices[self.hour]
        wear = WEAR_EUROS_PER_MWH * abs(drawn_kwh)
        euros = (revenue - wear) / 1000  # The prices are per MWh, and the energy is in kWh.
        self.hour += 1
        return self._observation(), euros, False, self.hour == HOURS, {}

    def _draw_prices(self, count: int) -> np.ndarray:
        """Euros per MWh: a daily and a half-daily wave, and a disturbance that fades slowly."""
        hours = np.arange(count)
        daily = 35 * np.sin(2 * np.pi * (hours - 13) / 24)
        half_daily = 25 * np.sin(2 * np.pi * (hours - 4) / 12)
        disturbance = self.np_random.normal(0, 12, count)
        disturbance[0] = 0
        for hour in range(1, count):
            disturbance[hour] += 0.8 * disturbance[hour - 1]
        return 100 + daily + half_daily + disturbance

    def _observation(self) -> dict:
        prices = self.prices[self.hour : self.hour + 1 + FORECAST_HOURS].astype(np.float32)
        return {
            "soc_kwh": np.array([self.stored_kwh], np.float32),
            "price": prices[:1],
            "forecast": prices[1:],
            "hour": self.hour % 24,
        }


def rule(obs: dict) -> np.ndarray:
    """Buy below 80 euros, and sell above 125."""
    if obs["price"][0] < 80:
        return np.array([-POWER_KW], np.float32)
    if obs["price"][0] > 125:
        return np.array([POWER_KW], np.float32)
    return np.zeros(1, np.float32)
