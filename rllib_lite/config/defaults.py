"""Which settings of a config the user left unset, so that a run may choose their values.

An unset setting takes its value from the run that is continued, from the weights that a new run
starts from, or from what suits the model. pipeline/checks/defaults.py decides that.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

_OPEN_SECTIONS = ("model", "algorithm", "language", "multi_agent")
"""The sections in which a run may choose every setting that is unset."""
_OPEN_KEYS = (
    "iterations",
    "rollout.workers",
    "learner.workers",
    "rollout.envs",
    "rollout.steps",
    "env.inner_action_bounds",
    "dynamics.stochastic",
    "evaluation.episodes",
    "evaluation.holdout",
)
"""The settings outside those sections that a run may choose too."""


def unset_keys(config: BaseModel, user_settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted keys that a run may choose, and that the user did not set.

    `user_settings` is the unvalidated input from which `config` was made.
    """
    keys = [key for key in _OPEN_KEYS if getattr(config, key.partition(".")[0]) is not None]
    keys.append("multi_agent")  # Only the environment can tell whether there are several agents.
    for name in _OPEN_SECTIONS:
        section = getattr(config, name)
        if section is not None:
            keys += [f"{name}.{field}" for field in type(section).model_fields]
    for key in keys:
        name, _, field = key.partition(".")
        section = user_settings.get(name)
        if not field:
            is_set = section is not None
        elif isinstance(section, BaseModel):
            is_set = field in section.model_fields_set
        else:
            is_set = field in (section or ())
        if not is_set and key != "algorithm.type":
            yield key


def value_at(settings: Mapping[str, Any], key: str) -> Any:
    """Return the value of a dotted key in settings as JSON, or `...` if there is none."""
    value: Any = settings
    for name in key.split("."):
        if not isinstance(value, Mapping) or name not in value:
            return ...
        value = value[name]
    return value


def with_values(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `settings` with `values` at their dotted keys. A value of `...` removes its key."""
    changed = copy.deepcopy(dict(settings))
    # A section's keys come before the section, which may be removed as a whole.
    for key, value in sorted(values.items(), key=lambda item: -item[0].count(".")):
        *path, field = key.split(".")
        section = changed
        for name in path:
            section = section[name]
        if value is ...:
            section.pop(field, None)
        else:
            section[field] = value
    return changed
