"""Changing steering settings on a run, so that a remade iteration has the values of its time."""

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
    """A value is `...` where the key is not set."""

    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        was, now = (
            "not set" if own is ... else json.dumps(own) for own in (self.before, self.after)
        )
        return f"{self.key} was {was}, now {now}"


def differences(before: object, after: object, key: str = "") -> Iterator[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            inner = f"{key}.{name}".lstrip(".")
            yield from differences(before.get(name, ...), after.get(name, ...), inner)
    elif before != after:
        yield Change(key, before, after)


def setting_changes(stored: Config, given: Config) -> list[Change]:
    """How `given` differs from a stored run's config, in all but the operating settings.

    A data set may move, and `prepare_data` compares what it holds. A secret is no difference.
    """
    after = computing_settings(given)
    before = with_placeholders_of(computing_settings(stored), after)
    return list(differences(comparable(before), comparable(after)))


def changes_of(kind: Kind, stored: Config, given: Config) -> list[Change]:
    changes = setting_changes(stored, given)
    return [change for change in changes if kind_at(given, change.key) == kind]


def steering_after(history: History, given: Config) -> tuple[Steer, ...]:
    """The run's changes so far, with that which `given` makes."""
    stored = history.config
    before = {change.key: change.before for change in changes_of(Kind.STEERING, stored, given)}
    if given.iterations != stored.iterations:
        before["iterations"] = stored.iterations
    new = [Steer(iteration=history.furthest + 1, before=before)] if before else []
    return (*history.inputs.steering, *new)


def config_at(iteration: int, config: Config, steering: Sequence[Steer]) -> Config:
    """`config`, with the values that held at `iteration`."""
    earlier = [
        f"{key}={json.dumps(value)}"
        for steer in reversed(steering)
        if steer.iteration > iteration
        for key, value in steer.before.items()
    ]
    return load_config(config.model_dump(mode="json"), *earlier) if earlier else config
