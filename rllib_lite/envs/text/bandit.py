"""A built-in text environment: a two-armed bandit whose arms only their names tell apart.

It follows RAGEN's task (Wang et al., 2025). `training_names` and `unseen_names` give its problems.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from rllib_lite.envs.text.base import TextEnv
from rllib_lite.errors import InputError

_RULES = "A slot machine has two arms. Name the arm that you pull to win the most."
_SAFE_REWARD = 0.1
_RISKY_WIN_CHANCE = 0.25


class Bandit(TextEnv):
    """The safe arm pays 0.1. The risky one pays 1 a quarter of the time, so it is the success.

    A problem gives the names `safe` and `risky`, and whether the risky one is named first.
    """

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Offer the two arms of `options["problem"]`."""
        super().reset(seed=seed)
        problem = (options or {}).get("problem") or {}
        if not {"safe", "risky"} <= problem.keys():
            raise InputError(
                "Bandit needs problems with the names safe and risky; set env.problems"
            )
        safe = str(problem["safe"])
        self._risky = str(problem["risky"])
        arms = [self._risky, safe] if problem.get("risky_first") else [safe, self._risky]
        return f"{arms[0]} or {arms[1]}?", {"instructions": _RULES, "legal_actions": arms}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Pull the arm that `action` names, which ends the episode."""
        is_risky = action == self._risky
        reward = float(self.np_random.random() < _RISKY_WIN_CHANCE) if is_risky else _SAFE_REWARD
        return f"You win {reward:g}.", reward, True, False, {"success": is_risky}


def training_names() -> Iterator[dict[str, Any]]:
    """The problems to train on: each pair of a safe and a risky name, in both orders."""
    return _problems(
        safe_names=("Teacher", "Librarian", "Clerk", "Nurse"),
        risky_names=("Trader", "Gambler", "Pirate", "Explorer"),
    )


def unseen_names() -> Iterator[dict[str, Any]]:
    """Problems to evaluate on, with names that `training_names` does not have."""
    return _problems(
        safe_names=("Accountant", "Baker", "Postman", "Gardener"),
        risky_names=("Stuntman", "Smuggler", "Speculator", "Racer"),
    )


def _problems(
    safe_names: tuple[str, ...], risky_names: tuple[str, ...]
) -> Iterator[dict[str, Any]]:
    for safe, risky, risky_first in product(safe_names, risky_names, (False, True)):
        problem_id = f"{risky}-{safe}" if risky_first else f"{safe}-{risky}"
        yield {"id": problem_id, "safe": safe, "risky": risky, "risky_first": risky_first}
