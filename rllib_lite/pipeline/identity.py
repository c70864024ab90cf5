"""Which configs describe the same run."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rllib_lite.agents import agent_for
from rllib_lite.config import Config
from rllib_lite.config.kinds import operating
from rllib_lite.config.section import NAME_PATTERN
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.import_strings import is_import_string
from rllib_lite.logs import logs_of
from rllib_lite.pipeline.origins import is_origin
from rllib_lite.problems.data_set import DataSet
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import History, read_entries
from rllib_lite.storage.places import Place, followed, inside, place
from rllib_lite.user_code import Code, SourceFile, code_of

RUNS_VARIABLE = "RLLIB_LITE_RUNS_DIR"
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


def data_digests(config: Config) -> dict[str, str]:
    digests = {key: data_set.digest() for key, data_set in data_sets_of(config).items()}
    if config.offline:
        digests["offline.data"] = fingerprint([own.digest() for own in logs_of(config.offline)])
    return digests | agent_for(config).digests()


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
    return fingerprint(_with_data(settings, digests), *more)


def request_digest(config: Config, digests: Mapping[str, str], *more: object) -> str:
    """A digest that also tells apart how a run is evaluated, stored and shared among learners."""
    settings = config.model_dump(mode="json", exclude=_WHERE_AND_HOW_LONG, exclude_defaults=True)
    return fingerprint(_with_data(settings, digests), *more)


def code_in(config: Config, factory: EnvFactory) -> Code:
    """The user's code that the run computes with: whatever its settings name as module:name."""
    named = (
        text.partition(":")[0]
        for text in _texts(computing_settings(config))
        if is_import_string(text)
    )
    return code_of([*factory.modules, *named])


def code_for(configs: Iterable[Config]) -> Code:
    """That of all of them. One that cannot be imported is refused when it is trained."""
    found: dict[str, SourceFile] = {}
    for config in configs:
        with contextlib.suppress(InputError):
            found |= code_in(config, EnvFactory.of_run(config))
    return found


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(inner)


def runs_folder() -> Place:
    return place(os.environ.get(RUNS_VARIABLE) or "runs")


def inside_runs_folder(name: str, key: str) -> Place:
    """The folder that a form's field `key` names. It cannot lead out of the runs folder."""
    path = runs_folder() / name
    if not all(re.fullmatch(NAME_PATTERN, part) for part in name.split("/")):
        raise InputError(
            f"{key} is {name!r}; name a folder inside {runs_folder()} with up to 80 letters, "
            "digits, dots, dashes and underscores, a letter or digit first"
        )
    if inside(path.resolve(), runs_folder().resolve()) is None:
        raise InputError(f"{key} is {name!r}, a link that leaves {runs_folder()}; give another")
    return path


def default_run_dir(config: Config, from_run: Place | None = None) -> Place:
    """The same for the same command and data, so that running it again continues the run."""
    digests, folder = data_digests(config), runs_folder()
    origin = from_run and followed(from_run).resolve()
    # Runs of format 1 are named by the request and by the whole path of their origin.
    older = (
        [*map(place, sorted(map(str, folder.glob(f"{config.name}-{'?' * 8}"))))] if origin else []
    )
    for path in older or [folder / f"{config.name}-{request_digest(config, digests, None)[:8]}"]:
        if (first := next(read_entries(storage_at(path), "run"), {})).get("version") == 1:
            was = first.get("from")
            is_named_so = path.name.endswith(request_digest(config, digests, was)[:8])
            if is_named_so and (
                is_origin(History(storage_at(path)), origin) if origin else not was
            ):
                return path
    # Inside the project, the origin goes by a path that stays the same when the project moves.
    for base in (folder.resolve(), Path.cwd().resolve()):
        if origin and (name := inside(origin, base)):
            origin = Path(name)
    return folder / f"{config.name}-{identity_of(config, digests, origin and str(origin))[:8]}"
