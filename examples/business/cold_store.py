"""A cold store with a compressor, and the thermostat that an engineer might fit to it.

rllib-lite train env.id=cold_store:ColdStore evaluation.baseline=cold_store:rule
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOST_WATTS = 80_000
WARMEST_KELVIN = 255.0
"""Above this, the goods begin to spoil."""
JOULES_PER_KELVIN = 2.0e8
LEAK_WATTS_PER_KELVIN = 1500
COOLING_PER_WATT = 2
SPOILAGE_EUROS_PER_KELVIN_HOUR = 20
HOURS = 120


class ColdStore(gym.Env):
    """Five days. The action is the compressor's watts. The reward is euros, and always a cost."""

    observation_space = spaces.Box(
        np.array([200, 250, 0, 0]), np.array([300, 330, 0.001, 86_400]), dtype=np.float64
    )
    """Kelvin inside and outside, euros for a watt-hour, and seconds since midnight."""
    action_space = spaces.Box(0, MOST_WATTS, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.hour = 0
        self.inside = self.np_random.uniform(252, 255)
        self.season = self.np_random.uniform(280, 298)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        watts = float(action[0])
        leak = LEAK_WATTS_PER_KELVIN * (self._outside() - self.inside)
        self.inside += (leak - COOLING_PER_WATT * watts) * 3600 / JOULES_PER_KELVIN
        self.inside += self.np_random.normal(0, 0.1)  # Doors open, and goods come in.
        spoilage = SPOILAGE_EUROS_PER_KELVIN_HOUR * max(self.inside - WARMEST_KELVIN, 0)
        euros = -watts * self._tariff() - spoilage
        self.hour += 1
        return self._observation(), euros, False, self.hour == HOURS, {"spoilage": spoilage}

    def _outside(self) -> float:
        return self.season + 5 * np.sin(2 * np.pi * (self.hour - 9) / 24)

    def _tariff(self) -> float:
        is_daytime = 8 <= self.hour % 24 < 20
        return 0.00035 if is_daytime else 0.00012

    def _observation(self) -> np.ndarray:
        return np.array([self.inside, self._outside(), self._tariff(), 3600 * (self.hour % 24)])


def rule(obs: np.ndarray) -> np.ndarray:
    """Hold the store one kelvin below the limit, whatever the tariff."""
    kelvin_too_warm = obs[0] - (WARMEST_KELVIN - 1)
    watts = 27_000 + 25_000 * kelvin_too_warm
    return np.array([min(max(watts, 0), MOST_WATTS)], np.float32)
