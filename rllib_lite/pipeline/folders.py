"""Which folder a run lives in, when the user names none."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rllib_lite.config import Config
from rllib_lite.config.loading import stored_config
from rllib_lite.config.section import NAME_PATTERN
from rllib_lite.errors import InputError
from rllib_lite.pipeline.checks.defaults import with_stored_defaults
from rllib_lite.pipeline.datasets import data_digests
from rllib_lite.pipeline.dependencies import Dependencies, in_words
from rllib_lite.pipeline.identity import fingerprint, identity_of
from rllib_lite.pipeline.origins import has_start_of, is_origin
from rllib_lite.pipeline.steering import setting_changes
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import History, read_entries
from rllib_lite.storage.places import Place, followed, inside, place

_log = logging.getLogger(__name__)
RUNS_VARIABLE = "RLLIB_LITE_RUNS_DIR"
_IF_NO_DATA = " If that is no data, write its path in the config as ${literal:PATH}."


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


def default_run_dir(
    config: Config, origin: Place | None = None, dependencies: Dependencies | None = None
) -> Place:
    """The folder of the run that this command began earlier, or else a new one.

    Runs are known by what their journals say, so it does not matter how a folder's name was made.
    `origin` is what `--from` names.
    """
    folder = runs_folder()
    digests = data_digests(config)
    origin = origin and followed(origin).resolve()
    identity = identity_of(config, digests, _portable_name(origin))
    usual = folder / f"{config.name}-{identity[:8]}"

    def begins_alike(run_dir: Place) -> bool:
        return _began_with(run_dir, config, digests, has_origin=bool(origin))

    folders = folders_matching(folder, config.name)
    folders.sort(key=lambda run_dir: run_dir != usual)
    are_alike = storage_at(folder).each(begins_alike, folders)
    runs = [History(storage_at(run_dir)) for run_dir in itertools.compress(folders, are_alike)]
    if origin:
        runs = [
            run for run in runs if run.storage.root.name == usual.name or is_origin(run, origin)
        ]
    if runs:
        same_run = run_to_continue(runs, dependencies or Dependencies.of(config), origin)
        if same_run:
            return folder / same_run.storage.root.name
    return unused_folder(folder, config.name, identity)


def run_to_continue(
    runs: Iterable[History], dependencies: Dependencies, origin: Place | None = None
) -> History | None:
    """Of runs that have the settings asked for, the one that is not out of date, if any.

    A run on other data is. So is a finished run of other code or from other starting weights.
    An unfinished one goes on with edited code, so that a crash can be fixed.
    """
    unfinished = None
    outdated: list[tuple[list[str], bool, History]] = []
    for history in runs:
        code, data = dependencies.changes_since(history)
        if origin and has_start_of(history, origin) is False:
            code = [*code, str(origin)]
        if not (code or data):
            return history
        if not history.has_begun or not (data or history.ending):
            unfinished = history
        outdated.append((data + code, bool(data), history))
    if outdated and not unfinished:
        changed, is_data, history = min(outdated, key=lambda pair: len(pair[0]))
        _log.warning(
            "%s changed since %s was trained, so this is a new run.%s",
            in_words(changed),
            history.storage.root,
            _IF_NO_DATA if is_data else "",
        )
    return unfinished


def folders_matching(parent: Place, prefix: str) -> list[Place]:
    """The folders PREFIX-DIGEST in `parent`, in order. `prefix` may have wildcards."""
    folders: list[Place] = list(parent.glob(f"{prefix}-{'[0-9a-f]' * 8}"))
    return sorted(folders, key=str)


def unused_folder(parent: Place, prefix: str, identity: str) -> Place:
    """PREFIX-DIGEST in `parent`, with the first digest whose folder holds no run yet."""
    digest = identity
    while True:
        folder = parent / f"{prefix}-{digest[:8]}"
        if not next(read_entries(storage_at(folder), "run"), None):
            return folder
        digest = fingerprint(digest)


def _began_with(
    run_dir: Place, config: Config, digests: Mapping[str, str], *, has_origin: bool
) -> bool:
    """Whether the run in `run_dir` began with these settings and data sets. Reads one line."""
    first = next(read_entries(storage_at(run_dir), "run"), {})
    try:
        if first["config"]["seed"] != config.seed or bool(first.get("from")) != has_origin:
            return False
        if first["data"]["digests"] != digests:
            return False
        stored = stored_config(first["config"])
        config = with_stored_defaults(config, stored.model_dump(mode="json"), first["unset"])
        return not setting_changes(stored, config)
    except (InputError, LookupError, TypeError):  # It is no run that this release could continue.
        return False


def _portable_name(origin: Place | None) -> str | None:
    """Inside the project, a path that stays the same when the project moves."""
    if origin is None:
        return None
    for base in (runs_folder().resolve(), Path.cwd().resolve()):
        name = inside(origin, base)
        if name:
            return name
    return str(origin)
