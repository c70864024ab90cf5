"""Environments whose steps cost a known time."""

import time
from typing import Any

import gymnasium as gym


class Slow(gym.Wrapper[Any, Any, Any, Any]):
    """CartPole that computes for `busy` seconds of CPU a step, and waits for `idle`."""

    def __init__(self, busy: float = 0, idle: float = 0) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._busy, self._idle = busy, idle

    def step(self, action: Any) -> Any:
        until = time.thread_time() + self._busy
        while time.thread_time() < until:
            pass
        if self._idle:
            time.sleep(self._idle)
        return super().step(action)
