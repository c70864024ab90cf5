"""The arguments that reward functions get from TRL, verl, verifiers and us.

A function's convention is told from the names of its parameters. What each passes was checked
against the source of TRL 1.20, verl 0.9 and verifiers 0.1.8.
"""

import contextlib
import inspect
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rllib_lite.envs.text.response import Response

Arguments = dict[str, Any]
Notes = Sequence[dict[str, Any]]
"""For each response, the metrics that a function logs while it is called."""

_VERIFIERS_PLURALS = {"answers": "answer", "states": "state", "tasks": "task", "infos": "info"}


@dataclass(frozen=True)
class Convention:
    """One library's way of calling a reward function."""

    library: str
    names: tuple[str, ...]
    """The names of the arguments that the library passes."""
    arguments: Callable[[Sequence[Response], Notes], Arguments]
    """Builds those arguments, by name, for the responses of one call."""
    scores_groups: bool = False
    """Whether a call gets a whole group in lists, and returns a list."""
    passes_columns: bool = False
    """Whether each column of the problems is also passed, under its name."""


def _native(responses: Sequence[Response], notes: Notes) -> Arguments:
    (response,) = responses
    return {"answer": response.answer, "problem": response.problem, "messages": response.messages}


def _verl(responses: Sequence[Response], notes: Notes) -> Arguments:
    (response,) = responses
    row = response.problem
    reward_model = _mapping(row.get("reward_model"))
    answers = sum(message["role"] == "assistant" for message in response.completion)
    rollout_info = {"num_turns": 2 * answers, "rollout_reward_scores": {}}
    return {
        "data_source": row.get("data_source"),
        "solution_str": response.text,
        "ground_truth": reward_model.get("ground_truth", row.get("ground_truth")),
        "extra_info": _mapping(row.get("extra_info")) | rollout_info,
    }


def _verl_batch(responses: Sequence[Response], notes: Notes) -> Arguments:
    singles = [_verl([response], ()) for response in responses]
    return {f"{name}s": [single[name] for single in singles] for name in VERL.names}


def _verifiers(responses: Sequence[Response], notes: Notes) -> Arguments:
    (response,) = responses
    row = response.problem
    arguments = {
        "prompt": response.prompt,
        "completion": response.completion_like_prompt,
        "answer": row.get("answer", ""),
        "task": row.get("task", "default"),
        "info": _mapping(row.get("info")),
    }
    return arguments | {"state": arguments | {"input": row, "is_completed": True}}


def _trl(responses: Sequence[Response], notes: Notes) -> Arguments:
    def log_extra(column: str, values: Sequence[Any]) -> None:
        for note, value in zip(notes, values, strict=False):
            note[column] = value

    def log_metric(name: str, value: float) -> None:
        log_extra(name, [value] * len(notes))

    names = responses[0].problem.keys() - {"prompt", "completion"}
    columns = {name: [response.problem[name] for response in responses] for name in sorted(names)}
    return columns | {
        "prompts": [response.prompt for response in responses],
        "completions": [response.completion_like_prompt for response in responses],
        "completion_ids": [list(response.token_ids) for response in responses],
        "trainer_state": responses[0].trainer_state,
        "log_extra": log_extra,
        "log_metric": log_metric,
    }


def _verifiers_group(responses: Sequence[Response], notes: Notes) -> Arguments:
    """A column of the same name wins, since the function may be one for TRL that reads it."""
    singles = [_verifiers([response], ()) for response in responses]
    plurals = {
        plural: [single[name] for single in singles] for plural, name in _VERIFIERS_PLURALS.items()
    }
    return plurals | _trl(responses, notes)


def _mapping(cell: object) -> dict[str, Any]:
    """A nested column, which a CSV file holds as JSON. Empty if the row has none."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            cell = json.loads(cell)
    return dict(cell) if isinstance(cell, dict) else {}


OURS = Convention("rllib-lite", ("answer", "problem", "messages"), _native)
VERL = Convention("verl", ("data_source", "solution_str", "ground_truth", "extra_info"), _verl)
VERL_BATCH = Convention(
    "verl, in lists", tuple(f"{name}s" for name in VERL.names), _verl_batch, scores_groups=True
)
VERIFIERS = Convention(
    "verifiers", ("prompt", "completion", "answer", "info", "state", "task"), _verifiers
)
TRL = Convention(
    "TRL",
    ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"),
    _trl,
    scores_groups=True,
    passes_columns=True,
)
VERIFIERS_GROUP = Convention(
    "verifiers, in lists",
    ("prompts", "completions", *_VERIFIERS_PLURALS),
    _verifiers_group,
    scores_groups=True,
    passes_columns=True,
)
ALL = (OURS, TRL, VERL, VERL_BATCH, VERIFIERS, VERIFIERS_GROUP)
_NAMES_OF_OTHERS = {name for convention in ALL for name in convention.names} - set(OURS.names)
"""Parameter names which show that a function was written for another library."""


@dataclass(frozen=True)
class Parameters:
    """The parameters of a reward function, from which its convention is told."""

    names: tuple[str, ...]
    required: frozenset[str]
    takes_any_name: bool
    """Whether the function has `**kwargs`."""
    takes_two_in_order: bool
    """Whether it can be called as `function(answer, problem)`, with `messages` if it names that."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Parameters":
        """Read the signature of `function`."""
        try:
            signature = inspect.signature(function)
        except ValueError:  # It is compiled.
            return cls((), frozenset(), takes_any_name=False, takes_two_in_order=True)
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        named = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        required = [parameter for parameter in named if parameter.default is parameter.empty]
        keywords = {"messages": None} if "messages" in signature.parameters else {}
        try:
            signature.bind(None, None, **keywords)
            takes_two_in_order = True
        except TypeError:
            takes_two_in_order = False
        return cls(
            names=tuple(parameter.name for parameter in named),
            required=frozenset(parameter.name for parameter in required),
            takes_any_name=inspect.Parameter.VAR_KEYWORD in kinds,
            takes_two_in_order=takes_two_in_order,
        )

    def has_any(self, names: Collection[str]) -> bool:
        """Whether the function has a parameter with any of these names."""
        return any(name in names for name in self.names)


def convention_of(parameters: Parameters) -> Convention | None:
    """The convention whose names a function uses. None if it would never see the answer."""
    if "solution_strs" in parameters.names:
        return VERL_BATCH
    if "solution_str" in parameters.names:
        return VERL
    if parameters.takes_two_in_order and _NAMES_OF_OTHERS.isdisjoint(parameters.names[:2]):
        return OURS
    has_kwargs = parameters.takes_any_name
    if parameters.has_any(_VERIFIERS_PLURALS):
        sees_answers = parameters.has_any(("completions", "completion_ids", "states"))
        return VERIFIERS_GROUP if sees_answers or has_kwargs else None
    if parameters.has_any(TRL.names):
        sees_answers = parameters.has_any(("completions", "completion_ids"))
        return TRL if sees_answers or has_kwargs else None
    if parameters.has_any(("completion", "state")):
        return VERIFIERS
    if parameters.has_any(_NAMES_OF_OTHERS):
        return VERIFIERS if has_kwargs and parameters.has_any(VERIFIERS.names) else None
    # In `(answer, **kwargs)`, the answer may be the model's or, as in verifiers, the right one.
    is_ours = parameters.has_any(("answer", "messages")) and not has_kwargs
    return OURS if is_ours else None
