"""Two arms that only their names tell apart, after RAGEN's task (Wang et al., 2025)."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from rllib_lite.envs.text.base import TextEnv
from rllib_lite.errors import InputError

_TRAINING = ("Teacher", "Librarian", "Clerk", "Nurse"), ("Trader", "Gambler", "Pirate", "Explorer")
_UNSEEN = (
    ("Accountant", "Baker", "Postman", "Gardener"),
    ("Stuntman", "Smuggler", "Speculator", "Racer"),
)


class Bandit(TextEnv):
    """The safe arm pays 0.1. The risky one pays 1 a quarter of the time, so it is the success.

    A problem gives the names `safe` and `risky`, and whether the risky one is named first.
    """

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        problem = (options or {}).get("problem") or {}
        if not {"safe", "risky"} <= problem.keys():
            raise InputError(
                "Bandit needs problems with the names safe and risky; set env.problems"
            )
        self._risky, names = str(problem["risky"]), [str(problem["safe"]), str(problem["risky"])]
        first, second = names[::-1] if problem.get("risky_first") else names
        rules = "A slot machine has two arms. Name the arm that you pull to win the most."
        return f"{first} or {second}?", {"instructions": rules, "legal_actions": [first, second]}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        risky = action == self._risky
        reward = float(self.np_random.random() < 0.25) if risky else 0.1
        return f"You win {reward:g}.", reward, True, False, {"success": risky}


def training_names() -> Iterator[dict[str, Any]]:
    return _pairs(*_TRAINING)


def unseen_names() -> Iterator[dict[str, Any]]:
    return _pairs(*_UNSEEN)


def _pairs(safe: tuple[str, ...], risky: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    for one, other, first in product(safe, risky, (False, True)):
        name = f"{other}-{one}" if first else f"{one}-{other}"
        yield {"id": name, "safe": one, "risky": other, "risky_first": first}
