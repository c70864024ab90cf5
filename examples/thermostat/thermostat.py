"""An example of a custom environment: keep a room at 20 degrees."""

from typing import Any

import gymnasium as gym
import numpy as np

COMFORT = 20.0
STEPS = 30


class Thermostat(gym.Env[np.ndarray, int]):
    """Observes the distance from comfort. Action 1 heats, and action 0 lets the room cool."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.degrees = self.np_random.uniform(17, 23)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.degrees += 0.5 if action else -0.5
        self.steps += 1
        reward = float(abs(self.degrees - COMFORT) < 1)
        truncated = self.steps == STEPS
        return self._observe(), reward, False, truncated, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.degrees - COMFORT], np.float32)
