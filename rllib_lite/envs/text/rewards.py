"""The user's reward functions: calling each by its convention, and their weighted sum."""

import copy
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rllib_lite.base.import_strings import import_callable, is_import_string
from rllib_lite.envs.contract import Breach, as_number, number
from rllib_lite.envs.text import conventions
from rllib_lite.envs.text.calls import UserCall
from rllib_lite.envs.text.conventions import Notes, Parameters, convention_of
from rllib_lite.envs.text.response import Response
from rllib_lite.errors import InputError

_KEY = "env.kwargs.reward"
_MOST_COLUMNS_NAMED = 30
Named = str | Sequence[str] | Mapping[str, float]
Score = dict[str, Any]
"""What one function gave one episode: a `score`, which may be None, and any other parts."""


class RewardFunction:
    """`name` is module:function. A signature that fits no convention is refused."""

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

        # Ours are called as `function(answer, problem)`, whatever they name the two. Those such as
        # `(problem, answer)` and `(messages)`, and all of other conventions, are called by name.
        fits_in_order = convention is conventions.OURS and self._parameters.takes_two_in_order
        self._is_positional = fits_in_order and self._parameters.names[:2] != ("problem", "answer")
        required = self._parameters.required
        self._needed_columns = set() if self._is_positional else required - set(convention.names)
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
            in_order = []
            if self._is_positional:
                in_order = [arguments.pop("answer"), arguments.pop("problem")]
            if self._is_positional or not self._parameters.takes_any_name:
                arguments = {k: v for k, v in arguments.items() if k in self._parameters.names}
            return self._function(*in_order, **arguments)

        return UserCall(self._function, run, answers=len(responses))

    def scores_in(self, returned: Any, notes: Notes) -> list[Score]:
        """A score for each response of a call, from what the function returned."""
        values = self._one_for_each(returned, len(notes)) if self.scores_groups else [returned]
        scores = []
        for value, note in zip(values, notes, strict=True):
            score = dict(value) if isinstance(value, Mapping) else {"score": value}
            if "score" not in score:
                keys = f"{list(score)!r:.80}"
                raise Breach(f"got the keys {keys} from {self.name}; give a `score` too")
            if self.is_for_trl and math.isnan(as_number(score["score"]) or 0):
                score["score"] = None  # TRL passes over NaN as it does over None.
            scores.append(note | score)
        return scores

    def _one_for_each(self, returned: Any, count: int) -> list[Any]:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != count:
            raise Breach(
                f"got {returned!r:.80} from {self.name}, which was given {count} completions; "
                "return a list with a reward for each"
            )
        return list(values)

    def _lacking(self, columns: Collection[str]) -> list[str]:
        lacking = sorted(self._needed_columns - set(columns))
        wants_truth = not self._parameters.required.isdisjoint(("ground_truth", "ground_truths"))
        is_verls = self._convention in (conventions.VERL, conventions.VERL_BATCH)
        if is_verls and wants_truth and {"reward_model", "ground_truth"}.isdisjoint(columns):
            lacking.append("reward_model or ground_truth")
        wants_answer = "answer" in self._parameters.required
        if self._convention is conventions.VERIFIERS and wants_answer and "answer" not in columns:
            lacking.append("answer")
        if "answers" in self._parameters.required and {"answer", "answers"}.isdisjoint(columns):
            lacking.append("answer")
        return lacking

    def _refusal(self, why: str, columns: Collection[str] = ()) -> InputError:
        taken = [
            *self._parameters.names,
            *(["**kwargs"] if self._parameters.takes_any_name else []),
        ]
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
    """`named` is one module:function, a list of them, or a mapping from each to its weight."""

    def __init__(self, named: Named) -> None:
        listed = [named] if isinstance(named, str) else named
        weights = dict.fromkeys(listed, 1.0) if isinstance(listed, list | tuple) else listed
        if not (isinstance(weights, Mapping) and weights and all(map(_is_pair, weights.items()))):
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

    def total(self, scores: Sequence[Score]) -> tuple[float, dict[str, Any]]:
        """An episode's reward and `info`, from the score of each function.

        The reward is NaN if every function gave None. The first function decides `success`.
        """
        terms = []
        info: dict[str, Any] = {}
        for name, weight, score in zip(self._names, self._weights, scores, strict=True):
            parts = dict(score)
            given = parts.pop("score")
            value = math.nan if given is None else number(f"reward of {name}", given)
            if given is not None:
                terms.append(weight * value)
            if name == self._names[0] and _is_bool(given):
                parts.setdefault("success", given)
            for key, part in parts.items():
                info[f"{name}.{key}" if key in info else key] = part
            if len(scores) > 1:
                info[name] = value
        return sum(terms) if terms else math.nan, info


def _is_pair(item: tuple[object, object]) -> bool:
    name, weight = item
    return isinstance(name, str) and is_import_string(name) and isinstance(weight, int | float)


def _is_bool(score: object) -> bool:
    return isinstance(score, bool) or str(getattr(score, "dtype", "")).endswith("bool")
