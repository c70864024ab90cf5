"""A built-in text environment: reach a target number with arithmetic on a few others."""

import ast
import operator
import re
from fractions import Fraction
from typing import Any

from rllib_lite.base.python_text import parse_expression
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
    """Pays 1 for the target, and 0.1 for any other expression that uses each number once.

    A problem may give `numbers` and `target`. Otherwise a solvable one is drawn from the seed.

    Args:
        numbers: How many numbers a drawn problem has.
        largest: The largest number that is drawn.
    """

    def __init__(self, numbers: int = 3, largest: int = 9) -> None:
        if numbers < 2 or largest < 1:
            raise InputError("Countdown takes 2 or more numbers, and a largest of 1 or more")
        self._count = numbers
        self._largest = largest

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Show the numbers and the target of `options["problem"]`, or of a drawn problem."""
        super().reset(seed=seed)
        problem = (options or {}).get("problem") or self._draw()
        # A data file may hold the numbers as a list or as text.
        digit_runs = re.findall(r"\d+", str(problem.get("numbers")))
        self._numbers = sorted(int(digits) for digits in digit_runs)
        target = problem.get("target")
        if not self._numbers or not isinstance(target, int):
            raise InputError("Countdown needs whole numbers in numbers and target")
        self._target = target
        obs = f"Numbers: {', '.join(map(str, self._numbers))}. Target: {target}."
        return obs, {"instructions": _RULES}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Score the expression before any `=` in `action`, which ends the episode."""
        used: list[int] = []
        text = action.partition("=")[0].strip()
        try:
            if not _ARITHMETIC.fullmatch(text):
                raise ValueError(text)
            value = _evaluate(parse_expression(text), used)
        except (ValueError, SyntaxError, ZeroDivisionError):
            info = {"success": False, "unreadable": True}
            return "That is no expression.", 0.0, True, False, info
        uses_each_number_once = sorted(used) == self._numbers
        won = uses_each_number_once and value == self._target
        if won:
            reward = 1.0
        elif uses_each_number_once:
            reward = 0.1
        else:
            reward = 0.0
        return f"That makes {value}.", reward, True, False, {"success": won}

    def _draw(self) -> dict[str, Any]:
        """A random problem. Its target is made from its numbers, so it can be solved."""
        numbers = self.np_random.integers(1, self._largest + 1, self._count).tolist()
        target = numbers[0]
        for number in numbers[1:]:
            results = (target + number, abs(target - number), target * number)
            target = results[self.np_random.integers(3)]
        return {"numbers": numbers, "target": target}


def _evaluate(node: ast.AST, used: list[int]) -> Fraction:
    """The exact value of a parsed answer, which is never run. Adds its numbers to `used`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left = _evaluate(node.left, used)
        right = _evaluate(node.right, used)
        return _OPERATORS[type(node.op)](left, right)
    raise ValueError(node)
