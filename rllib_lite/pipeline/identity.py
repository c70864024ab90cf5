"""Which configs describe the same run."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from rllib_lite.arguments.placeholders import comparable
from rllib_lite.config import Config
from rllib_lite.config.defaults import value_at, with_values
from rllib_lite.config.kinds import operating
from rllib_lite.tables.data_set import DataSet

_ANYWHERE = dict.fromkeys(("env.problems", "evaluation.problems", "offline.data"), "a data set")
_WHERE_AND_HOW_LONG = {"iterations", "name", "version", "cluster", "faults", "loggers"}
"""Fixed for good: stored sweeps, jobs and run directories are known by a digest of the rest."""


def fingerprint(*values: object) -> str:
    """A digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def data_sets_of(config: Config) -> dict[str, DataSet]:
    return {
        key: DataSet.find(section.problems, key, section.problems_encoding)
        for key, section in (
            ("env.problems", config.env),
            ("evaluation.problems", config.evaluation),
        )
        if section.problems
    }


def _with_data(settings: dict[str, Any], data: Mapping[str, str]) -> dict[str, Any]:
    """`settings`, with what `data` says in place of where a data set lies."""
    for key, value in data.items():
        name, _, last = key.partition(".")
        if (section := settings.get(name) or {}).get(last):
            section[last] = value
    return settings


def computing_settings(config: Config, data: Mapping[str, str] = _ANYWHERE) -> dict[str, Any]:
    """All but the operating settings, as JSON."""
    return _with_data(config.model_dump(mode="json", exclude=operating(config)), data)


def identity_of(config: Config, digests: Mapping[str, str], *more: object) -> str:
    """A digest of what a run computes."""
    # Without defaults, so that a setting added in a later release does not move the run.
    settings = config.model_dump(mode="json", exclude=operating(config), exclude_defaults=True)
    for name, field in Config.model_fields.items():
        if settings.get(name) == {} and field.default is not None:
            del settings[name]  # Only operating settings in it differ from their defaults.
    return fingerprint(comparable(_with_data(settings, digests)), *more)


def request_digest(config: Config, digests: Mapping[str, str], *more: object) -> str:
    """A digest that also tells apart how a run is evaluated, stored and shared among learners."""
    settings = config.model_dump(mode="json", exclude=_WHERE_AND_HOW_LONG, exclude_defaults=True)
    return fingerprint(comparable(_with_data(settings, digests)), *more)


def member_digest(
    settings: Mapping[str, Any], digests: Mapping[str, str], left_out: Iterable[str]
) -> str:
    """What tells a sweep's members apart, in their settings as JSON less the keys `left_out`."""
    ignored = [*(_WHERE_AND_HOW_LONG - {"iterations"}), *left_out]
    rest = with_values(
        settings, {key: ... for key in ignored if value_at(settings, key) is not ...}
    )
    return fingerprint(comparable(_with_data(rest, digests)))
