"""Which configs describe the same run."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_lite.config import Config
from rllib_lite.config.section import NAME_PATTERN
from rllib_lite.errors import InputError
from rllib_lite.problems.data_set import DataSet

RUNS_VARIABLE = "RLLIB_LITE_RUNS_DIR"
# These say where a run goes on and for how long, not what it computes. A run whose cluster has
# moved, or whose deadline proved too short, must be able to continue.
_FREE = {"iterations", "name", "version", "cluster", "faults", "loggers"}


def fingerprint(*values: Any) -> str:
    """A digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def data_sets_of(config: Config) -> dict[str, DataSet]:
    names = {"env.problems": config.env.problems, "evaluation.problems": config.evaluation.problems}
    return {key: DataSet.find(name, key) for key, name in names.items() if name}


def settings_of(config: Config, data: dict[str, str], **options: Any) -> dict[str, Any]:
    """The config as JSON, with what `data` says in place of where a data set lies."""
    settings = config.model_dump(mode="json", **options)
    for key, value in data.items():
        if (section := settings.get(key.removesuffix(".problems"), {})).get("problems"):
            section["problems"] = value
    return settings


def data_digests(config: Config) -> dict[str, str]:
    return {key: data_set.digest() for key, data_set in data_sets_of(config).items()}


def identity_of(config: Config, digests: dict[str, str], *more: Any) -> str:
    """A digest of what a run computes."""
    # Without defaults, so that a setting added in a later release does not move the run.
    return fingerprint(settings_of(config, digests, exclude=_FREE, exclude_defaults=True), *more)


def runs_folder() -> Path:
    return Path(os.environ.get(RUNS_VARIABLE) or "runs")


def inside_runs_folder(name: str, key: str) -> Path:
    """The folder that a form's field `key` names. It cannot lead out of the runs folder."""
    path = runs_folder() / name
    if not all(re.fullmatch(NAME_PATTERN, part) for part in name.split("/")):
        raise InputError(
            f"{key} is {name!r}; name a folder inside {runs_folder()} with up to 80 letters, "
            "digits, dots, dashes and underscores, a letter or digit first"
        )
    if not path.resolve().is_relative_to(runs_folder().resolve()):
        raise InputError(f"{key} is {name!r}, a link that leaves {runs_folder()}; give another")
    return path


def default_run_dir(config: Config, from_run: Path | None = None) -> Path:
    """The same for the same command and data, so that running it again continues the run."""
    origin = str(from_run.resolve()) if from_run else None
    return runs_folder() / f"{config.name}-{identity_of(config, data_digests(config), origin)[:8]}"


def refuse_changes(stored: Config, given: Config, root: Path) -> None:
    """A data set may move. `prepare_data` compares what it holds."""
    anywhere = dict.fromkeys(("env.problems", "evaluation.problems"), "a data set")
    before, after = (settings_of(config, anywhere, exclude=_FREE) for config in (stored, given))
    changes = list(_differences(before, after, ""))
    if given.iterations < stored.iterations:
        changes.append(f"iterations was {stored.iterations}, now {given.iterations}")
    if changes:
        raise InputError(
            f"{root} holds a run with other settings: {'; '.join(changes)}.\n"
            "To continue it, give its settings; `iterations` may be raised. To start a new run "
            f"from its weights, give another --run-dir and --from {root}"
        )


def _differences(before: Any, after: Any, key: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            inner = f"{key}.{name}".lstrip(".")
            yield from _differences(before.get(name, ...), after.get(name, ...), inner)
    elif before != after:
        was, now = ("not set" if value is ... else json.dumps(value) for value in (before, after))
        yield f"{key} was {was}, now {now}"
