"""Compares a request's settings with a stored run's, and keeps the history of their changes.

A steering setting, such as the learning rate, may change when a run is resumed. The journal keeps
the old values, so that an iteration which is run again has the settings of its time.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rllib_lite.arguments.placeholders import comparable, with_placeholders_of
from rllib_lite.config import Config, load_config
from rllib_lite.config.kinds import Kind, kind_at
from rllib_lite.pipeline.identity import computing_settings
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Steer


class Change(NamedTuple):
    """One setting that differs between two configs. A value is `...` where the key is not set."""

    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key} was {_value_text(self.before)}, now {_value_text(self.after)}"


def _value_text(value: Any) -> str:
    return "not set" if value is ... else json.dumps(value)


def differences(before: object, after: object, key: str = "") -> Iterator[Change]:
    """Yield each value that differs between two nested dicts, which lie at the dotted `key`."""
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            inner = f"{key}.{name}".lstrip(".")
            yield from differences(before.get(name, ...), after.get(name, ...), inner)
    elif before != after:
        yield Change(key, before, after)


def setting_changes(stored: Config, requested: Config) -> list[Change]:
    """List how `requested` differs from a stored run's config, except in operating settings.

    A data set may move, and `prepare_data` compares what it holds. A secret is no difference.
    """
    after = computing_settings(requested)
    before = with_placeholders_of(computing_settings(stored), after)
    return list(differences(comparable(before), comparable(after)))


def changes_of(kind: Kind, stored: Config, requested: Config) -> list[Change]:
    """List the settings of one `kind` in which `requested` differs from a stored run's config."""
    changes = setting_changes(stored, requested)
    return [change for change in changes if kind_at(requested, change.key) == kind]


def steering_after(history: History, requested: Config) -> tuple[Steer, ...]:
    """Return the run's changes of settings so far, plus the one that `requested` makes, if any."""
    stored = history.config
    changes = changes_of(Kind.STEERING, stored, requested)
    old_values = {change.key: change.before for change in changes}
    if requested.iterations != stored.iterations:  # The schedules depend on it.
        old_values["iterations"] = stored.iterations
    steering = list(history.inputs.steering)
    if old_values:
        steering.append(Steer(iteration=history.furthest + 1, before=old_values))
    return tuple(steering)


def config_at(iteration: int, config: Config, steering: Sequence[Steer]) -> Config:
    """Return `config` with the values that held at `iteration`, by undoing later changes."""
    overrides = []
    for steer in reversed(steering):
        if steer.iteration > iteration:
            overrides += [f"{key}={json.dumps(value)}" for key, value in steer.before.items()]
    if not overrides:
        return config
    return load_config(config.model_dump(mode="json"), *overrides)
