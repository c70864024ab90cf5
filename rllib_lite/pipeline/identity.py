"""Digests of configs, which tell whether two requests describe the same run.

They name run directories and enter cache keys. A data set counts by its content and not by its
path: the `digests` arguments map each setting that names a data set to the digest of its content.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from rllib_lite.arguments.placeholders import comparable
from rllib_lite.config import Config
from rllib_lite.config.defaults import value_at, with_values
from rllib_lite.config.kinds import operating
from rllib_lite.config.sections.environment import EnvConfig
from rllib_lite.config.sections.evaluation import EvaluationConfig
from rllib_lite.tables.data_set import DataSet

_ANYWHERE = dict.fromkeys(("env.problems", "evaluation.problems", "offline.data"), "a data set")
"""Gives every data set the same value, so that moving one changes no setting."""
_WHERE_AND_HOW_LONG = {"iterations", "name", "version", "cluster", "faults", "loggers"}
"""The settings that `request_digest` ignores. Never change this set: stored sweeps, jobs and run
directories are known by a digest of the other settings."""


def fingerprint(*values: object) -> str:
    """A digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def data_sets_of(config: Config) -> dict[str, DataSet]:
    """Return the data sets of problems that `config` names, by the key of their setting."""
    sections: dict[str, EnvConfig | EvaluationConfig] = {
        "env.problems": config.env,
        "evaluation.problems": config.evaluation,
    }
    return {
        key: DataSet.find(section.problems, key, section.problems_encoding)
        for key, section in sections.items()
        if section.problems
    }


def _with_data(settings: dict[str, Any], data: Mapping[str, str]) -> dict[str, Any]:
    """Replace each data set's location in `settings` by its value in `data`, in place."""
    for key, value in data.items():
        name, _, field = key.partition(".")
        section = settings.get(name) or {}
        if section.get(field):
            section[field] = value
    return settings


def computing_settings(config: Config, data: Mapping[str, str] = _ANYWHERE) -> dict[str, Any]:
    """Return all but the operating settings as JSON, with `data` in place of data sets' paths."""
    return _with_data(config.model_dump(mode="json", exclude=operating(config)), data)


def identity_of(config: Config, digests: Mapping[str, str], *more: object) -> str:
    """Return a digest of what a run computes: its non-operating settings, data and `more`."""
    # Without defaults, so that a setting added in a later release does not move the run.
    settings = config.model_dump(mode="json", exclude=operating(config), exclude_defaults=True)
    _drop_default_sections(settings, config)
    return fingerprint(comparable(_with_data(settings, digests)), *more)


def _drop_default_sections(settings: dict[str, Any], section: BaseModel) -> None:
    """Remove the sections in which only operating settings differ from their defaults, in place."""
    for name, field in type(section).model_fields.items():
        inner = getattr(section, name)
        if name in settings and isinstance(inner, BaseModel):
            _drop_default_sections(settings[name], inner)
            if settings[name] == {} and field.default is not None:
                del settings[name]


def request_digest(config: Config, digests: Mapping[str, str], *more: object) -> str:
    """Return a digest that also covers how a run is evaluated, stored and split over learners."""
    settings = config.model_dump(mode="json", exclude=_WHERE_AND_HOW_LONG, exclude_defaults=True)
    return fingerprint(comparable(_with_data(settings, digests)), *more)


def member_digest(
    settings: Mapping[str, Any], digests: Mapping[str, str], left_out: Iterable[str]
) -> str:
    """Return the digest that tells a sweep's members apart.

    `settings` is a member's config as JSON. The dotted keys in `left_out` do not count.
    """
    ignored = [*(_WHERE_AND_HOW_LONG - {"iterations"}), *left_out]
    removals = {key: ... for key in ignored if value_at(settings, key) is not ...}
    remaining = with_values(settings, removals)
    return fingerprint(comparable(_with_data(remaining, digests)))
