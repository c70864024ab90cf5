"""The space of a search: for each setting, a range `log(a, b)` or `linear(a, b)`, or a list."""

import contextlib
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rllib_lite.config import Config, load_config
from rllib_lite.config.defaults import value_at
from rllib_lite.config.explaining import types_in, walk_fields
from rllib_lite.config.yaml_text import parse_yaml
from rllib_lite.errors import InputError
from rllib_lite.jobs.sweeps import check_any_can_train, overrides_of
from rllib_lite.pipeline.dependencies import code_for
from rllib_lite.user_code.modules import Code

_log = logging.getLogger(__name__)
_INTERVAL = re.compile(r"(log|linear)\s*\((.*)\)", re.IGNORECASE)
_FORMS = "give log(a, b), linear(a, b) or a list, such as log(1e-5, 1e-2) or [4, 10]"
_MOST_SETTINGS = 100
_MOST_CHOICES = 1000
_SCORED_ALIKE = "all trials must be scored alike"
_FIXED = {
    "seed": "the winner would only be a lucky seed",
    "name": "it only names the search",
    "version": "it only names the config's format",
    "cluster": "all trials share one cluster",
    "rollout.workers": "it changes only the speed",
    "learner.workers": "it changes only the speed",
    "evaluation": _SCORED_ALIKE,
    "env.id": _SCORED_ALIKE,
    "offline.data": _SCORED_ALIKE,
    "offline.holdout": _SCORED_ALIKE,
    "offline.estimate": _SCORED_ALIKE,
}
"""The settings and sections that a search may not vary, each with the reason."""


@dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    is_log: bool
    """Whether equal ratios are equally likely, and not equal differences."""
    is_whole: bool

    def __str__(self) -> str:
        return f"{'log' if self.is_log else 'linear'}({self.low}, {self.high})"

    def __contains__(self, value: object) -> bool:
        return _is_number(value) and self.low <= value <= self.high  # type: ignore[operator]

    @property
    def examples(self) -> Sequence[Any]:
        """Values that stand for the whole range when it is checked."""
        return self.low, self.high

    def rounded(self, value: float) -> float:
        """`value` with three or four digits that matter, so that a config is easy to read."""
        if self.is_whole:
            return int(value)
        decimals = 3 - math.floor(math.log10(self.high - self.low))
        if self.is_log and self.high >= 10 * self.low:
            decimals = 2 - math.floor(math.log10(value))
        return min(max(round(value, decimals), self.low), self.high)


@dataclass(frozen=True)
class Choices:
    """A list of values, in which the order means nothing."""

    values: Sequence[Any]

    def __str__(self) -> str:
        return json.dumps(self.values, ensure_ascii=False)

    def __contains__(self, value: object) -> bool:
        return value in self.values

    @property
    def examples(self) -> Sequence[Any]:
        """All values, since each has to be checked."""
        return self.values


Range = Interval | Choices
Space = dict[str, Range]
"""The range of each setting, by its dotted key."""
GivenSpace = Mapping[str, str | Sequence[Any]]
"""A space as the user gives it. A range is text, or a list of values."""


def split_lines(lines: Sequence[str]) -> dict[str, str]:
    """Split lines such as `algorithm.epochs=linear(2, 20)` into each key and its range."""
    texts: dict[str, str] = {}
    for line in lines:
        key, equals, text = line.partition("=")
        key = key.strip()
        if not (key and equals):
            raise InputError(
                f"{line!r} is not a line of a space; write KEY=RANGE, such as "
                "algorithm.learning_rate=log(1e-5, 1e-2)"
            )
        if key in texts:
            raise InputError(f"{key} is in the space twice; give it one range")
        texts[key] = text
    return texts


def space_of(config: Config, ranges: GivenSpace | None) -> Space:
    """Read and check the `ranges` by setting, or else the algorithm's default ones."""
    ranges = ranges or config.default_space
    if not ranges:
        raise InputError(
            f"{config.algorithm.type} has no default space; give one, such as "
            "--space 'algorithm.learning_rate=log(1e-5, 1e-2)'"
        )
    if len(ranges) > _MOST_SETTINGS:
        raise InputError(f"the space has {len(ranges):,} settings; give at most {_MOST_SETTINGS}")
    space = {}
    for key in sorted(ranges):  # The order in which they were typed must not change the trials.
        _refuse_fixed(config, key)
        space[key] = _range_of(config, key, ranges[key])
    for key, values in space.items():
        for value in values.examples:
            _check_value(config, space, key, value)
    return space


def example_configs(config: Config, key: str, values: Range) -> Iterator[Config]:
    """Yield `config` with each example of the `values` of `key`, as far as that is a config."""
    for value in values.examples:
        with contextlib.suppress(InputError):
            yield load_config(config, *overrides_of({key: value}))


def check_with_users_code(config: Config, space: Space) -> None:
    """Refuse a key whose every value the user's code refuses, such as a mistyped argument."""
    for key, values in space.items():
        check_any_can_train(list(example_configs(config, key, values)))


def code_of_search(config: Config, space: Space) -> Code:
    """The user's modules that any trial may need."""
    configs = [config]
    for key, values in space.items():
        configs += example_configs(config, key, values)
    return code_for(configs)


def warn_of_other_environments(config: Config, space: Space) -> None:
    """Warn if the space varies the environment in which the trials are scored."""
    overridden = config.evaluation.env.model_dump(mode="json", exclude_defaults=True)
    for key in space:
        section, _, inner_key = key.partition(".")
        if section == "env" and value_at(overridden, inner_key) is ...:
            _log.warning(
                "%s may also change how the trials are scored, so that the easiest environment "
                "wins. If so, give it one value for evaluations under evaluation.env.",
                key,
            )


def values_in(config: Config, space: Space) -> dict[str, Any]:
    """The value that `config` has for each key of `space`, or None where it has none."""
    settings = config.model_dump(mode="json")
    values = {key: value_at(settings, key) for key in space}
    return {key: None if value is ... else value for key, value in values.items()}


def _refuse_fixed(config: Config, key: str) -> None:
    if key == "env.problems" and not config.evaluation.problems:
        raise InputError(f"{key} is in the space, but {_SCORED_ALIKE}; set evaluation.problems")
    for fixed, why in _FIXED.items():
        if f"{key}.".startswith(f"{fixed}."):
            raise InputError(f"{key} is in the space, but {why}; leave it out")


def _range_of(config: Config, key: str, written: object) -> Range:
    values = written
    if isinstance(written, str):
        interval = _INTERVAL.fullmatch(written.strip())
        if interval:
            scale, bounds = interval.groups()
            return _interval(config, key, bounds, is_log=scale.lower() == "log")
        values = parse_yaml(written.strip(), f"the range of {key}")
    if not isinstance(values, list | tuple) or not values:
        raise InputError(f"the range of {key} is {str(written)[:80]!r}; {_FORMS}")
    if len(values) > _MOST_CHOICES:
        raise InputError(f"{key} has {len(values):,} values; give at most {_MOST_CHOICES:,}")
    # As JSON, a value is the same before and after it has been stored.
    distinct = dict.fromkeys(json.dumps(value, default=str) for value in values)
    return Choices([json.loads(text) for text in distinct])


def _interval(config: Config, key: str, text: str, *, is_log: bool) -> Interval:
    bounds = parse_yaml(f"[{text}]", f"the range of {key}")
    problem = f"the range of {key} is from {' to '.join(map(str, bounds))[:80]}"
    if len(bounds) != 2 or not all(_is_number(bound) for bound in bounds):
        raise InputError(f"{problem}; give two finite numbers, with a point for decimals")
    low, high = bounds
    if low >= high:
        raise InputError(f"{problem}; give the lower end first, and a higher one second")
    if is_log and low <= 0:
        raise InputError(f"{problem}; a log range must be above 0, so raise it or use linear")
    if not _takes_whole_numbers(config, key, low, high):
        return Interval(float(low), float(high), is_log, is_whole=False)
    if math.ceil(low) > math.floor(high):
        raise InputError(f"{problem}, which has no whole number; widen it")
    return Interval(math.ceil(low), math.floor(high), is_log, is_whole=True)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _takes_whole_numbers(config: Config, key: str, low: float, high: float) -> bool:
    """Whether the setting `key` is a count, and not a real number."""
    fields = dict(walk_fields(Config, sections={"algorithm": type(config.algorithm)}))
    if key in fields:
        types = list(types_in(fields[key].annotation))
        return int in types and float not in types
    # An argument of the user's code has no declared type, so how its values are written decides.
    own_value = value_at(config.model_dump(mode="json"), key)
    if any(isinstance(value, float) for value in (low, high, own_value)):
        return False
    return high - low > 1  # linear(0, 1) means a share. For two values there is the list [0, 1].


def _check_value(config: Config, space: Space, key: str, value: object) -> None:
    """Refuse a `value` of `key` that no config takes.

    It may need another searched setting to move as well, so it is also tried with their ends.
    """
    backgrounds = [
        {},
        {other: values.examples[0] for other, values in space.items()},
        {other: values.examples[-1] for other, values in space.items()},
    ]
    refusals = []
    for background in backgrounds:
        try:
            load_config(config, *overrides_of(background | {key: value}))
        except InputError as error:
            refusals.append(error)
        else:
            return
    raise InputError(f"in the space, {refusals[0]}")
