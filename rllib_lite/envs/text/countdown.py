"""Reaching a target with arithmetic on given numbers."""

import ast
import operator
import re
from fractions import Fraction
from typing import Any

from rllib_lite.envs.text.base import TextEnv
from rllib_lite.errors import InputError

_RULES = "Use each number once, with + - * / and brackets, to make the target. Give the expression."
_ARITHMETIC = re.compile(r"[0-9+\-*/() ]{1,200}")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class Countdown(TextEnv):
    """Pays 1 for the target, and 0.1 for any expression that uses each number once.

    A problem may give `numbers` and `target`. Otherwise a solvable one is drawn from the seed.
    """

    def __init__(self, numbers: int = 3, largest: int = 9) -> None:
        if numbers < 2 or largest < 1:
            raise InputError("Countdown takes 2 or more numbers, and a largest of 1 or more")
        self._count, self._largest = numbers, largest

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        problem = (options or {}).get("problem") or self._draw()
        self._numbers = sorted(map(int, re.findall(r"\d+", str(problem.get("numbers")))))
        if not self._numbers or not isinstance(target := problem.get("target"), int):
            raise InputError("Countdown needs whole numbers in numbers and target")
        self._target = target
        obs = f"Numbers: {', '.join(map(str, self._numbers))}. Target: {target}."
        return obs, {"instructions": _RULES}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        used: list[int] = []
        text = action.partition("=")[0].strip()
        try:
            if not _ARITHMETIC.fullmatch(text):
                raise ValueError(text)
            value = _value(ast.parse(text, mode="eval").body, used)
        except (ValueError, SyntaxError, ZeroDivisionError):
            return (
                "That is no expression.",
                0.0,
                True,
                False,
                {"success": False, "unreadable": True},
            )
        fair = sorted(used) == self._numbers
        won = fair and value == self._target
        return f"That makes {value}.", 1.0 if won else 0.1 * fair, True, False, {"success": won}

    def _draw(self) -> dict[str, Any]:
        target, *others = numbers = self.np_random.integers(
            1, self._largest + 1, self._count
        ).tolist()
        for number in others:
            results = target + number, abs(target - number), target * number
            target = results[self.np_random.integers(3)]
        return {"numbers": numbers, "target": target}


def _value(node: ast.AST, used: list[int]) -> Fraction:
    """Walks the parsed answer, which is never run."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value(node.left, used), _value(node.right, used))
    raise ValueError(node)
