"""Selling an order over a day of bars, judged against an even (TWAP) schedule.

docs/problems.md gives the model and shows how to use real bars.
"""

import json
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rllib_lite.errors import InputError

_BASIS_POINTS = 1e4
_MOST_PACE = 4.0
"""An action a sells the even share of what is left, times this to the power of a."""


class OrderExecution(gym.Env[dict[str, Any], np.ndarray]):
    """A problem has a `quantity`, and `prices` and `volumes` with one entry for each bar.

    Selling a share s of a bar's volume lowers the price got in that bar by `impact` * s. An
    episode's return is its proceeds less TWAP's, in basis points of the order's value at the first
    price. The agent sees only the last `history` bars before the one that it trades in.
    """

    def __init__(self, impact: float = 0.1, history: int = 3) -> None:
        self._impact, self._history = impact, history
        past = spaces.Box(-np.inf, np.inf, (history,), np.float32)
        share = spaces.Box(0, 1, (), np.float32)
        self.observation_space = spaces.Dict(
            market=spaces.Dict(returns=past, volumes=past),
            order=spaces.Dict(time=share, left=share, ahead=spaces.Box(-1, 1, (), np.float32)),
        )
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        quantity, prices, volumes = _read_order((options or {}).get("problem"))
        # In units of the first price and of the order. An empty bar counts as a very thin one.
        self._prices, self._volumes = prices / prices[0], np.maximum(volumes / quantity, 1e-6)
        self._bar, self._left, self._gain = 0, 1.0, 0.0
        returns = np.diff(np.log(prices), prepend=np.log(prices[0])) * 100
        self._past = np.zeros((2, self._history + len(prices)), np.float32)
        self._past[:, self._history :] = returns, np.log(self._volumes * len(prices))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        bar, bars = self._bar, len(self._prices)
        last = bar == bars - 1
        pace = 1.0 if last else _MOST_PACE ** min(max(float(action[0]), -1), 1)
        sold = self._left * min(pace / (bars - bar), 1)
        self._bar, self._left = bar + 1, self._left - sold
        reward = self._cost(1 / bars, bar) - self._cost(sold, bar)
        if not last:
            # Summed over the day this equals the difference in what the sales fetch before
            # impact. Paid like this, it comes in the bar where the risk is run.
            reward -= self._ahead * (self._prices[bar + 1] - self._prices[bar])
        self._gain += reward
        info = {"success": self._gain > 0} if last else {}
        return self._observe(), float(reward) * _BASIS_POINTS, last, False, info

    @property
    def _ahead(self) -> float:
        """How much more of the order is sold than TWAP would have sold."""
        return 1 - self._left - self._bar / len(self._prices)

    def _cost(self, sold: float, bar: int) -> float:
        return sold * self._prices[bar] * min(self._impact * sold / self._volumes[bar], 1)

    def _observe(self) -> dict[str, Any]:
        returns, volumes = self._past[:, self._bar : self._bar + self._history].copy()
        order = {"time": self._bar / len(self._prices), "left": self._left, "ahead": self._ahead}
        return {
            "market": {"returns": returns, "volumes": volumes},
            "order": {name: np.array(value, np.float32) for name, value in order.items()},
        }


def _read_order(problem: dict[str, Any] | None) -> tuple[float, np.ndarray, np.ndarray]:
    if problem is None:
        raise InputError("OrderExecution needs a data set of orders; set env.problems")
    found = []
    for name, rank in (("quantity", 0), ("prices", 1), ("volumes", 1)):
        if name not in problem:
            raise InputError(f"it has no {name}, only {', '.join(problem)}")
        try:
            value = problem[name]
            values = np.array(json.loads(value) if isinstance(value, str) else value, float)
        except (TypeError, ValueError):
            values = np.array(np.nan)
        allowed = values >= 0 if name == "volumes" else values > 0
        if values.ndim != rank or not values.size or not (allowed & np.isfinite(values)).all():
            wanted = "a list of positive numbers" if rank else "a positive number"
            raise InputError(f"{name} is {problem[name]!r:.80}; give {wanted}")
        found.append(values)
    quantity, prices, volumes = found
    if len(prices) != len(volumes):
        raise InputError(
            f"it has {len(prices)} prices and {len(volumes)} volumes; give both per bar"
        )
    return float(quantity), prices, volumes


def synthetic_orders(count: int = 5000, bars: int = 13, seed: int = 0) -> Iterator[dict[str, Any]]:
    """SYNTHETIC orders, which say nothing about any real market.

    Prices are a random walk with no drift, so nothing is gained by timing them. Volume is high at
    the open and the close, and its surprises last for some bars. An order is 2% to 8% of it.
    """
    rng = np.random.default_rng(seed)
    profile = 1 + 3 * np.linspace(-1, 1, bars) ** 2
    for number in range(count):
        surprises = rng.normal(0, 0.3, bars)
        for bar in range(1, bars):
            surprises[bar] += 0.7 * surprises[bar - 1]
        usual = 10 ** rng.uniform(5, 7)
        moves = rng.normal(0, 0.01 / np.sqrt(bars), bars)
        yield {
            "id": f"synthetic-{seed}-{number}",
            "quantity": round(usual * rng.uniform(0.02, 0.08)),
            "prices": (rng.uniform(20, 200) * np.cumprod(1 + moves)).round(3).tolist(),
            "volumes": (usual * profile / profile.sum() * np.exp(surprises)).round().tolist(),
        }
