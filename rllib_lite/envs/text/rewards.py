"""The user's reward functions: calling each by its convention, and their weighted sum.

`RewardFunction` prepares a call and reads what it returned. `grading.py` decides when calls are
made, and `calls.py` makes them.
"""

import copy
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rllib_lite.base.import_strings import import_callable, is_import_string
from rllib_lite.envs.contract import ContractViolation, as_number, number
from rllib_lite.envs.text import conventions
from rllib_lite.envs.text.calls import UserCall
from rllib_lite.envs.text.conventions import Notes, Parameters, convention_of
from rllib_lite.envs.text.response import Response
from rllib_lite.errors import InputError

_KEY = "env.kwargs.reward"
_MOST_COLUMNS_NAMED = 30
Named = str | Sequence[str] | Mapping[str, float]
"""One module:function, a list of them, or a mapping from each to its weight."""
Score = dict[str, Any]
"""What one function gave one episode: a `score`, which may be None, and any other parts."""


class RewardFunction:
    """The reward function that `name` gives as module:function.

    A function whose signature fits no convention is refused.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._function = import_callable(name, _KEY)
        self._parameters = Parameters.of(self._function)
        convention = convention_of(self._parameters)
        if convention is None:
            raise self._refusal("which does not say how it takes the model's answer")
        self._convention = convention
        self.scores_groups = convention.scores_groups
        self.is_for_trl = convention.passes_columns

        # A function of our convention is called as `function(answer, problem)`, whatever it names
        # the two. `(problem, answer)`, `(messages)` and all other conventions are called by name.
        fits_in_order = convention is conventions.OURS and self._parameters.takes_two_in_order
        self._is_positional = fits_in_order and self._parameters.names[:2] != ("problem", "answer")
        self._needed_columns: frozenset[str] = frozenset()
        """Required parameters that the convention does not name, and so must be columns."""
        if not self._is_positional:
            self._needed_columns = self._parameters.required - set(convention.names)
        if self._needed_columns and not convention.passes_columns:
            unknown = ", ".join(sorted(self._needed_columns))
            raise self._refusal(f"and {convention.library} passes no {unknown}")

    def check_columns(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Refuse a function that names a column which no row has."""
        seen: dict[str, None] = {}
        for row in rows:
            seen.update(dict.fromkeys(row))
            if not self._lacking(seen):
                return
        raise self._refusal(f"and the problems have no column {self._lacking(seen)[0]}", seen)

    def call(self, responses: Sequence[Response], notes: Notes) -> UserCall:
        """The call that scores `responses`. What the function logs meanwhile goes into `notes`."""

        def run() -> Any:
            # A copy for each response, so that a function which changes one spoils no other.
            copies = [copy.deepcopy(response) for response in responses]
            arguments = self._convention.arguments(copies, notes)
            for name in self._needed_columns:  # As in a table, a row that lacks one has None.
                arguments.setdefault(name, [None] * len(responses))
            positional = []
            if self._is_positional:
                positional = [arguments.pop("answer"), arguments.pop("problem")]
            if self._is_positional or not self._parameters.takes_any_name:
                accepted = self._parameters.names
                arguments = {name: value for name, value in arguments.items() if name in accepted}
            return self._function(*positional, **arguments)

        return UserCall(self._function, run, answers=len(responses))

    def scores_in(self, returned: Any, notes: Notes) -> list[Score]:
        """A score for each response of a call, from what the function returned."""
        values = self._one_for_each(returned, len(notes)) if self.scores_groups else [returned]
        scores = []
        for value, note in zip(values, notes, strict=True):
            score = dict(value) if isinstance(value, Mapping) else {"score": value}
            if "score" not in score:
                keys = f"{list(score)!r:.80}"
                raise ContractViolation(f"got the keys {keys} from {self.name}; give a `score` too")
            if self.is_for_trl and math.isnan(as_number(score["score"]) or 0):
                score["score"] = None  # TRL passes over NaN as it does over None.
            scores.append(note | score)
        return scores

    def _one_for_each(self, returned: Any, count: int) -> list[Any]:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != count:
            raise ContractViolation(
                f"got {returned!r:.80} from {self.name}, which was given {count} completions; "
                "return a list with a reward for each"
            )
        return list(values)

    def _lacking(self, columns: Collection[str]) -> list[str]:
        """The columns that the function requires, and that are not among `columns`."""
        required = self._parameters.required
        lacking = sorted(self._needed_columns - set(columns))

        is_for_verl = self._convention in (conventions.VERL, conventions.VERL_BATCH)
        wants_truth = "ground_truth" in required or "ground_truths" in required
        has_truth = "reward_model" in columns or "ground_truth" in columns
        if is_for_verl and wants_truth and not has_truth:
            lacking.append("reward_model or ground_truth")

        is_for_verifiers = self._convention is conventions.VERIFIERS
        if is_for_verifiers and "answer" in required and "answer" not in columns:
            lacking.append("answer")
        if "answers" in required and "answer" not in columns and "answers" not in columns:
            lacking.append("answer")
        return lacking

    def _refusal(self, why: str, columns: Collection[str] = ()) -> InputError:
        """An error that gives the function's signature, `why` it will not do, and what would."""
        taken = list(self._parameters.names)
        if self._parameters.takes_any_name:
            taken.append("**kwargs")
        lines = [
            f"the reward function {self.name} takes ({', '.join(taken)}), {why}. Write it as "
            "(answer, problem), or take these names from one of the conventions:"
        ]
        for convention in conventions.ALL:
            names = ", ".join(convention.names)
            more = ", and each column" if convention is conventions.TRL else ""
            lines.append(f"  {convention.library}: {names}{more}")
        if columns:
            lines.append(f"The columns are {', '.join(list(columns)[:_MOST_COLUMNS_NAMED])}")
        return InputError("\n".join(lines))


class Rewards:
    """An environment's reward functions with their weights.

    `named` is one module:function, a list of them, or a mapping from each to its weight.
    """

    def __init__(self, named: Named) -> None:
        weights = _weights_of(named)
        if not weights:
            raise InputError(
                f"{_KEY} is {named!r:.80}; give module:function, a list of those, or each with its "
                "weight, as in {'my_rewards:correct': 1, 'my_rewards:brief': 0.2}"
            )
        self.functions = [RewardFunction(name) for name in weights]
        self.may_pass_over = all(function.is_for_trl for function in self.functions)
        """Whether an episode to which all functions give None is left out, as TRL does."""
        self._weights = list(weights.values())
        short_names = [name.rpartition(":")[2] for name in weights]
        are_distinct = len(set(short_names)) == len(short_names)
        self._names = short_names if are_distinct else list(weights)
        """The key of each function's score in `info`."""

    def total(self, scores: Sequence[Score]) -> tuple[float, dict[str, Any]]:
        """An episode's reward and `info`, from the score of each function.

        The reward is NaN if every function gave None. The first function decides `success`.
        """
        terms = []
        info: dict[str, Any] = {}
        for name, weight, score in zip(self._names, self._weights, scores, strict=True):
            parts = dict(score)
            raw_score = parts.pop("score")
            value = math.nan if raw_score is None else number(f"reward of {name}", raw_score)
            if raw_score is not None:
                terms.append(weight * value)
            if name == self._names[0] and _is_bool(raw_score):
                parts.setdefault("success", raw_score)
            for key, part in parts.items():
                unique_key = f"{name}.{key}" if key in info else key
                info[unique_key] = part
            if len(scores) > 1:
                info[name] = value
        reward = sum(terms) if terms else math.nan
        return reward, info


def _weights_of(named: Named) -> Mapping[str, float] | None:
    """The weight of each function that `named` names. None if it has the wrong shape."""
    functions = [named] if isinstance(named, str) else named
    weights = dict.fromkeys(functions, 1.0) if isinstance(functions, list | tuple) else functions
    if not isinstance(weights, Mapping):
        return None
    for name, weight in weights.items():
        if not (isinstance(name, str) and is_import_string(name)):
            return None
        if not isinstance(weight, int | float):
            return None
    return weights


def _is_bool(score: object) -> bool:
    """Whether `score` is a boolean of Python, NumPy or torch."""
    return isinstance(score, bool) or str(getattr(score, "dtype", "")).endswith("bool")
