"""Chooses the folder that a run lives in, when the user names none.

Such folders are called NAME-DIGEST, inside the runs folder. Repeating a command finds the earlier
run and continues it, unless its data or code has changed in a way that calls for a new one.
"""

import itertools
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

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
from rllib_lite.storage.places import Place, followed, inside, runs_folder

_log = logging.getLogger(__name__)
_IF_NO_DATA = " If that is no data, write its path in the config as ${literal:PATH}."


class _OutdatedRun(NamedTuple):
    """A stored run that has the requested settings, but other code or data."""

    history: History
    changed: list[str]
    has_other_data: bool


def inside_runs_folder(name: str, key: str) -> Place:
    """Return the folder `name` inside the runs folder, and refuse a name that leads out of it.

    `key` is the form field that gave the name, for error messages.
    """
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
    """Return the folder of the run that this command began earlier, or else a new one.

    Runs are recognised by their journals, so it does not matter how a folder's name was made.

    Args:
        config: The requested settings.
        origin: What `--from` names.
        dependencies: The user's code and files, if the caller has read them already.
    """
    folder = runs_folder()
    digests = data_digests(config)
    if origin:
        origin = followed(origin).resolve()
    identity = identity_of(config, digests, _portable_name(origin))
    usual_dir = folder / f"{config.name}-{identity[:8]}"

    def begins_alike(run_dir: Place) -> bool:
        return _began_with(run_dir, config, digests, has_origin=bool(origin))

    folders = folders_matching(folder, config.name)
    folders.sort(key=lambda run_dir: run_dir != usual_dir)  # The usual folder comes first.
    are_alike = storage_at(folder).each(begins_alike, folders)
    runs = [History(storage_at(run_dir)) for run_dir in itertools.compress(folders, are_alike)]
    if origin:
        runs = [
            run for run in runs if run.storage.root.name == usual_dir.name or is_origin(run, origin)
        ]
    if runs:
        same_run = run_to_continue(runs, dependencies or Dependencies.of(config), origin)
        if same_run:
            return folder / same_run.storage.root.name
    return unused_folder(folder, config.name, identity)


def run_to_continue(
    runs: Iterable[History], dependencies: Dependencies, origin: Place | None = None
) -> History | None:
    """Choose, among `runs` that have the requested settings, one that is not out of date.

    A run is out of date if it has other data, or if it is finished and has other code or other
    starting weights than `origin`. An unfinished run goes on with edited code, so that a crash can
    be fixed. If all are out of date, this warns of what has changed and returns None.
    """
    unfinished = None
    outdated = []
    for history in runs:
        changed_code, changed_data = dependencies.changes_since(history)
        if origin and has_start_of(history, origin) is False:
            changed_code = [*changed_code, str(origin)]
        if not (changed_code or changed_data):
            return history
        if not history.has_begun or not (changed_data or history.ending):
            unfinished = history
        outdated.append(_OutdatedRun(history, changed_data + changed_code, bool(changed_data)))
    if outdated and not unfinished:
        closest = min(outdated, key=lambda run: len(run.changed))
        _log.warning(
            "%s changed since %s was trained, so this is a new run.%s",
            in_words(closest.changed),
            closest.history.storage.root,
            _IF_NO_DATA if closest.has_other_data else "",
        )
    return unfinished


def folders_matching(parent: Place, prefix: str) -> list[Place]:
    """The folders PREFIX-DIGEST in `parent`, in order. `prefix` may have wildcards."""
    folders: list[Place] = list(parent.glob(f"{prefix}-{'[0-9a-f]' * 8}"))
    return sorted(folders, key=str)


def unused_folder(parent: Place, prefix: str, identity: str) -> Place:
    """Return a folder PREFIX-DIGEST in `parent` that holds no run yet.

    The digest is `identity`, hashed again as often as its folder is taken.
    """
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
    first_entry = next(read_entries(storage_at(run_dir), "run"), {})
    try:
        if (
            first_entry["config"]["seed"] != config.seed
            or bool(first_entry.get("from")) != has_origin
        ):
            return False
        if first_entry["data"]["digests"] != digests:
            return False
        stored = stored_config(first_entry["config"])
        config = with_stored_defaults(config, stored.model_dump(mode="json"), first_entry["unset"])
        return not setting_changes(stored, config)
    except (InputError, LookupError, TypeError):  # It is no run that this release could continue.
        return False


def _portable_name(origin: Place | None) -> str | None:
    """A name for `origin` that, inside the project, stays the same when the project moves."""
    if origin is None:
        return None
    for base in (runs_folder().resolve(), Path.cwd().resolve()):
        name = inside(origin, base)
        if name:
            return name
    return str(origin)
