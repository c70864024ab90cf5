"""The tune folder: choosing it, and deciding whether the search in it may be continued."""

import itertools

from rllib_lite.config import Config, load_config
from rllib_lite.config.loading import stored_config
from rllib_lite.config.yaml_text import dump_yaml
from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import redacted
from rllib_lite.jobs.outputs import is_our_output
from rllib_lite.jobs.sweeps import overrides_of
from rllib_lite.jobs.tuning.record import SearchRecord, Trial, read_record
from rllib_lite.jobs.tuning.space import Space
from rllib_lite.pipeline.checks.defaults import with_stored_defaults
from rllib_lite.pipeline.datasets import data_digests
from rllib_lite.pipeline.dependencies import Dependencies, in_words
from rllib_lite.pipeline.steering import differences, setting_changes
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.inputs import read_outputs
from rllib_lite.storage.layout import BEST_CONFIG, HISTORY, JOURNAL, REPORT
from rllib_lite.storage.ownership import check_lock_file
from rllib_lite.storage.places import Location, Place, place, runs_folder

_BEST_HEADER = "# The best settings of the search in this folder, which rewrites this file.\n"


def config_of(config: Config, trial: Trial, seed: int | None = None) -> Config:
    """The user's `config` with the values of `trial`, and with another `seed` if one is given."""
    overrides = overrides_of(trial.values) if trial.number else []
    if seed is not None:
        overrides.append(f"seed={seed}")
    return load_config(config, *overrides)


def tune_folder(config: Config, space: Space, named: Location | None) -> Place:
    """The folder that the user has `named`, or else one of NAME-tune, NAME-tune-2 and so on.

    Of those it is the first that is free, or holds this very search.
    """
    if named:
        return place(named).absolute()
    for number in itertools.count(1):
        suffix = f"-{number}" if number > 1 else ""
        folder = (runs_folder() / f"{config.name}-tune{suffix}").absolute()
        if not _why_taken(storage_at(folder), config, space):
            break
    return folder


def tune_storage(folder: Place, config: Config, space: Space) -> Storage:
    """Open the tune folder, and change nothing. Refuses one that holds something else."""
    storage = storage_at(folder)
    storage.check_writable()
    why_taken = _why_taken(storage, config, space)
    if why_taken:
        raise InputError(f"{folder} {why_taken}. For a new search, give another --tune-dir")
    check_lock_file(storage)
    return storage


def record_to_continue(storage: Storage, config: Config, space: Space) -> SearchRecord:
    """The record of the search in `storage`, or a new one if that has nothing worth keeping."""
    record = read_record(storage)
    if record and not record.has_given_up and not _changes(storage, record, config, space):
        return record
    return SearchRecord(
        config=config.model_dump(mode="json"),
        unset=config.unset(),
        data=data_digests(config),
        space=_as_text(space),
    )


def write_best_config(storage: Storage, config: Config) -> Place:
    """Store `config` as best.yaml, and return its path."""
    storage.write(BEST_CONFIG, (_BEST_HEADER + dump_yaml(config.given())).encode())
    return storage.root / BEST_CONFIG


def _as_text(space: Space) -> dict[str, str]:
    return {key: str(values) for key, values in space.items()}


def _why_taken(storage: Storage, config: Config, space: Space) -> str | None:
    """Why this search cannot use the folder, as a clause that follows the folder's name."""
    root = storage.root
    if (root / JOURNAL).exists() or (root / HISTORY).exists():
        return "holds a run or a job"
    record = read_record(storage)
    if not record:
        in_the_way = [name for name in (BEST_CONFIG, REPORT) if (root / name).exists()]
        return f"has a {in_the_way[0]}, which a search would replace" if in_the_way else None
    if (root / REPORT).exists() and not is_our_output(root / REPORT):
        return f"has a {REPORT} that rllib-lite did not write; move that away to continue"
    has_results = any(trial.score is not None for trial in record.trials)
    if record.has_given_up or not has_results:
        return None
    changes = _changes(storage, record, config, space)
    if not changes:
        return None
    return redacted(f"holds another search: {'; '.join(changes)}. To continue it, undo that")


def _changes(storage: Storage, record: SearchRecord, config: Config, space: Space) -> list[str]:
    """What would make new trials incomparable with those in `record`, in words."""
    stored = stored_config(record.config)
    requested = with_stored_defaults(config, stored.model_dump(mode="json"), record.unset)
    changes = setting_changes(stored, requested)
    changes += differences(_length_and_scoring(stored), _length_and_scoring(requested))
    texts = [str(change) for change in changes]
    texts += [f"the range of {change}" for change in differences(record.space, _as_text(space))]
    if texts:
        return texts
    digests = data_digests(config)
    changed = [key for key in digests | record.data if digests.get(key) != record.data.get(key)]
    changed += _changed_code_and_files(storage, record, config)
    return [f"{in_words(changed)} changed since it began"] if changed else []


def _length_and_scoring(config: Config) -> dict[str, object]:
    """The settings that a single run may change on its way, but that decide a trial's score."""
    evaluation = config.evaluation
    scoring = {"every": evaluation.every, "final_episodes": evaluation.final_episodes}
    return {
        "iterations": config.iterations,
        "stop": config.stop.model_dump(),
        "evaluation": evaluation.yardstick | scoring,
    }


def _changed_code_and_files(storage: Storage, record: SearchRecord, config: Config) -> list[str]:
    """The user's modules and files that have changed since the trials with a score were trained."""
    changed: set[str] = set()
    checked = []
    for trial in record.trials:
        # Numbers name no code and no file, so trials that differ only in those need one check.
        naming = [value for value in trial.values.values() if not isinstance(value, int | float)]
        if trial.score is None or naming in checked:
            continue
        # Its own run and those of the confirmation have the same code, so any that is left serves.
        journals: list[Place] = list(storage.root.glob(f"{trial.folder}*/{JOURNAL}"))
        if journals:
            checked.append(naming)
            run = History(storage_at(journals[0].parent))
            dependencies = Dependencies.of(config_of(config, trial))
            changes = dependencies.changes_since(run)
            changed.update(changes.code, changes.data)
            judged_with = dependencies.evaluation_fingerprint(read_outputs(run.storage))
            if judged_with != run.inputs.judged_with:
                changed.add("a file that evaluation reads")
    return sorted(changed)
