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
        self._impact = impact
        self._history = history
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
        """Begin the day of the order in `options["problem"]`."""
        super().reset(seed=seed)
        quantity, prices, volumes = _read_order((options or {}).get("problem"))
        # In units of the first price and of the order. An empty bar counts as a very thin one.
        self._prices = prices / prices[0]
        self._volumes = np.maximum(volumes / quantity, 1e-6)
        self._bar = 0
        self._left = 1.0  # The share of the order that is still to be sold.
        self._gain = 0.0  # The proceeds so far, less TWAP's.
        # What the agent sees of each bar, after zeros for the bars before the day's first.
        percent_returns = np.diff(np.log(prices), prepend=np.log(prices[0])) * 100
        log_volumes = np.log(self._volumes * len(prices))
        self._past = np.zeros((2, self._history + len(prices)), np.float32)
        self._past[0, self._history :] = percent_returns
        self._past[1, self._history :] = log_volumes
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """Sell in the current bar, at the pace that `action` sets. The last bar sells the rest."""
        bar = self._bar
        bars = len(self._prices)
        is_last = bar == bars - 1
        pace = 1.0 if is_last else _MOST_PACE ** min(max(float(action[0]), -1), 1)
        sold = self._left * min(pace / (bars - bar), 1)
        self._bar = bar + 1
        self._left -= sold
        reward = self._impact_cost(1 / bars, bar) - self._impact_cost(sold, bar)
        if not is_last:
            # Summed over the day this equals the difference in what the sales fetch before
            # impact. Paid like this, it comes in the bar where the risk is run.
            reward -= self._ahead * (self._prices[bar + 1] - self._prices[bar])
        self._gain += reward
        info = {"success": self._gain > 0} if is_last else {}
        return self._observe(), float(reward) * _BASIS_POINTS, is_last, False, info

    @property
    def _ahead(self) -> float:
        """How much more of the order is sold than TWAP would have sold."""
        return 1 - self._left - self._bar / len(self._prices)

    def _impact_cost(self, sold: float, bar: int) -> float:
        """The proceeds lost to price impact by selling the share `sold` of the order in `bar`."""
        return sold * self._prices[bar] * min(self._impact * sold / self._volumes[bar], 1)

    def _observe(self) -> dict[str, Any]:
        returns, volumes = self._past[:, self._bar : self._bar + self._history].copy()
        order = {"time": self._bar / len(self._prices), "left": self._left, "ahead": self._ahead}
        return {
            "market": {"returns": returns, "volumes": volumes},
            "order": {name: np.array(value, np.float32) for name, value in order.items()},
        }


def _read_order(problem: dict[str, Any] | None) -> tuple[float, np.ndarray, np.ndarray]:
    """A problem's quantity, prices and volumes, checked."""
    if problem is None:
        raise InputError("OrderExecution needs a data set of orders; set env.problems")
    quantity = _read_field(problem, "quantity", ndim=0)
    prices = _read_field(problem, "prices", ndim=1)
    volumes = _read_field(problem, "volumes", ndim=1)
    if len(prices) != len(volumes):
        raise InputError(
            f"it has {len(prices)} prices and {len(volumes)} volumes; give both per bar"
        )
    return float(quantity), prices, volumes


def _read_field(problem: dict[str, Any], name: str, ndim: int) -> np.ndarray:
    """A positive number or a list of them, which may be JSON text. Only a volume may be zero."""
    if name not in problem:
        raise InputError(f"it has no {name}, only {', '.join(problem)}")
    value = problem[name]
    try:
        values = np.array(json.loads(value) if isinstance(value, str) else value, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)  # Refused below.
    in_range = values >= 0 if name == "volumes" else values > 0
    if values.ndim != ndim or not values.size or not (in_range & np.isfinite(values)).all():
        expected = "a list of positive numbers" if ndim else "a positive number"
        raise InputError(f"{name} is {value!r:.80}; give {expected}")
    return values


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
        daily_volume = 10 ** rng.uniform(5, 7)
        price_moves = rng.normal(0, 0.01 / np.sqrt(bars), bars)
        quantity = round(daily_volume * rng.uniform(0.02, 0.08))
        prices = rng.uniform(20, 200) * np.cumprod(1 + price_moves)
        volumes = daily_volume * profile / profile.sum() * np.exp(surprises)
        yield {
            "id": f"synthetic-{seed}-{number}",
            "quantity": quantity,
            "prices": prices.round(3).tolist(),
            "volumes": volumes.round().tolist(),
        }
