"""Reward functions: their three signatures, what they may return, and their weighted sum."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rllib_lite.envs.contract import Breach, number
from rllib_lite.envs.text.calls import Call
from rllib_lite.errors import InputError
from rllib_lite.import_strings import import_callable, is_import_string

_KEY = "env.kwargs.reward"
Named = str | Sequence[str] | Mapping[str, float]


class Rewards:
    """`named` is one module:function, a list of them, or a mapping from each to its weight."""

    def __init__(self, named: Named, column: str) -> None:
        listed = [named] if isinstance(named, str) else named
        weights = dict.fromkeys(listed, 1.0) if isinstance(listed, list | tuple) else listed
        if not (isinstance(weights, Mapping) and weights and all(map(_is_pair, weights.items()))):
            raise InputError(
                f"{_KEY} is {named!r:.80}; give module:function, a list of those, or each with its "
                "weight, as in {'my_rewards:correct': 1, 'my_rewards:brief': 0.2}"
            )
        self._weights, self._column = weights, column
        self._functions = [import_callable(name, _KEY) for name in weights]
        short = [name.rpartition(":")[2] for name in weights]
        self._names = short if len(set(short)) == len(short) else list(weights)

    def calls(self, answer: str, problem: Mapping[str, Any]) -> list[Call]:
        return [Call(own, partial(self._call, own, answer, problem)) for own in self._functions]

    def total(self, results: Sequence[Any]) -> tuple[float, dict[str, Any]]:
        """The reward, NaN if every function gave None, and the parts. The first says `success`."""
        terms, info = list[float](), dict[str, Any]()
        for name, weight, result in zip(self._names, self._weights.values(), results, strict=True):
            result = result[0] if isinstance(result, list) and len(result) == 1 else result
            parts = dict(result) if isinstance(result, Mapping) else {"score": result}
            if "score" not in parts:
                raise Breach(f"got the keys {[*parts]!r:.80} from {name}; give a `score` too")
            score = parts.pop("score")
            value = math.nan if score is None else number(f"reward of {name}", score)
            if name == self._names[0] and _is_verdict(score):
                parts.setdefault("success", score)
            info |= {f"{name}.{key}" if key in info else key: own for key, own in parts.items()}
            info |= {name: value} if len(results) > 1 else {}
            terms += [] if score is None else [weight * value]
        return sum(terms) if terms else math.nan, info

    def _call(self, function: Callable[..., Any], answer: str, problem: Mapping[str, Any]) -> Any:
        row, takes = copy.deepcopy(problem), _parameters(function)
        if "solution_str" in takes:  # As verl calls it.
            given = {
                "data_source": row.get("data_source"),
                "solution_str": answer,
                "ground_truth": row["reward_model"]["ground_truth"],
                "extra_info": row.get("extra_info"),
            }
        elif "completions" in takes:  # As TRL does, with lists of one.
            prompt = row[self._column]
            said = answer if isinstance(prompt, str) else [{"role": "assistant", "content": answer}]
            given = {key: [own] for key, own in row.items() if key != self._column}
            given |= {"prompts": [prompt], "completions": [said]}
        else:
            return function(answer, row)
        takes_all = any(own.kind == own.VAR_KEYWORD for own in takes.values())
        return function(**{key: own for key, own in given.items() if takes_all or key in takes})


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # It is compiled.
        return {}


def _is_pair(item: tuple[object, object]) -> bool:
    name, weight = item
    return isinstance(name, str) and is_import_string(name) and isinstance(weight, int | float)


def _is_verdict(score: object) -> bool:
    return isinstance(score, bool) or str(getattr(score, "dtype", "")).endswith("bool")
