"""Decides whether a request may use the run directory that it names.

A request that would mix two different runs in one directory is refused with an `InputError`. One
that changes a run in an allowed way, such as with a new learning rate, gets a warning.
"""

import logging

from rllib_lite.base.spaces import space_from_json
from rllib_lite.config import Config
from rllib_lite.config.kinds import Kind
from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import redacted
from rllib_lite.pipeline.checks.trial import Trial
from rllib_lite.pipeline.dependencies import Dependencies, in_words
from rllib_lite.pipeline.origins import has_start_of, is_origin
from rllib_lite.pipeline.steering import changes_of, differences
from rllib_lite.pipeline.stopping import has_iterations_left, why_finished
from rllib_lite.storage import Storage
from rllib_lite.storage.history import History
from rllib_lite.storage.named_weights import weights_at
from rllib_lite.storage.ownership import check_lock_file, foreign_file
from rllib_lite.storage.places import Place
from rllib_lite.storage.recovery import check_journal, last_sound_iteration
from rllib_lite.storage.state_files import read_policy_spec
from rllib_lite.workers.agents import agent_for

_log = logging.getLogger(__name__)


def checked_history(storage: Storage) -> History:
    """Read a folder's journal. Refuse a folder that cannot keep a run, or that one would harm."""
    root = storage.root
    storage.check_writable()
    check_lock_file(storage)
    if storage.is_held():  # A live run writes on while it is read, and its lock will refuse us.
        return History(storage)
    history = History(storage)
    check_journal(history)
    if history.settings:
        history.config  # noqa: B018 - Raises if the journal only resembles one of ours.
        return history
    foreign = foreign_file(storage)
    if foreign:
        raise InputError(
            f"{root} holds other files, such as {foreign}, and is not a run directory; give a new "
            "or empty folder"
        )
    return history


def admit(
    history: History,
    config: Config,
    trial: Trial,
    dependencies: Dependencies,
    origin: Place | None,
    *,
    is_named: bool,
) -> None:
    """Refuse a request that does not suit the stored run, before anything is changed.

    Args:
        history: The journal of the directory, which is empty for a new run.
        config: The requested settings.
        trial: The trial of the requested environment.
        dependencies: The user's code and files as they are now.
        origin: What `--from` names.
        is_named: Whether the user chose the directory, and so may change steering settings.
    """
    root = history.storage.root
    if history.settings.get("champion"):
        raise InputError(
            f"{root} is a champion, which never changes; to train on from its weights, give "
            f"another --run-dir and --from {root}"
        )
    if not history.has_begun:
        if origin:
            storage, weights = weights_at(origin)
            spec = read_policy_spec(storage.fetch(weights))
            agent_for(config).checks.check_start(spec, trial.traits)
        return
    _refuse_other_settings(history, config)
    _refuse_other_spaces(history, trial)
    if origin and not is_origin(history, origin):
        raise InputError(
            f"{root} holds a run that did not start from {origin}; leave --from out to continue "
            "it, or give another --run-dir"
        )
    trains_on = has_iterations_left(history.progress(), config, history.ending)
    is_finished = bool(history.ending) and not trains_on
    _check_dependencies(history, dependencies, is_finished)
    if origin and has_start_of(history, origin) is False:  # None means that it cannot be told.
        _other_start(history, origin, is_finished)
    if history.results:
        # Called only to raise, if resuming would fall back and overwrite a result's weights.
        last_sound_iteration(history, trains_on)
    _admit_steering(history, config, is_named)
    if trains_on:
        _warn_of_stretched_schedules(history, config)
        _warn_of_other_scoring(history, config)


def _check_dependencies(history: History, dependencies: Dependencies, is_finished: bool) -> None:
    """Refuse changed data, and changed code for a finished run. Warn of other changed code."""
    root = history.storage.root
    changes = dependencies.changes_since(history)
    if changes.data:
        raise InputError(
            f"{root} holds a run with other data: {in_words(changes.data)} changed. To continue "
            "it, put back the data that it began with. For a run on the new data, give another "
            f"--run-dir, and --from {root} to start from these weights. If that is no data, write "
            "its path in the config as ${literal:PATH}"
        )
    if changes.code and is_finished:
        raise InputError(
            f"{root} holds a finished run of older code: {in_words(changes.code)} changed since. "
            "To train with the new code, give another --run-dir. To see the old result, run: "
            f"rllib-lite show {root}"
        )
    if changes.code:
        _log.warning(
            "%s changed after iteration %d of this run, which goes on with the new code. To train "
            "on that alone, give another --run-dir.",
            in_words(changes.code),
            max(history.iterations, default=0),
        )


def _other_start(history: History, origin: Place, is_finished: bool) -> None:
    """If the origin has other weights now, refuse a finished run and warn an unfinished one."""
    message = (
        f"{origin} has other weights now than those that {history.storage.root} started from. To "
        "start from the present ones, give another --run-dir"
    )
    if is_finished:
        raise InputError(f"{message}. For the old result, leave --from out")
    _log.warning("%s.", message)


def _refuse_other_settings(history: History, config: Config) -> None:
    root = history.storage.root
    done = max(history.iterations, default=0)
    changes = [str(change) for change in changes_of(Kind.DEFINING, history.config, config)]
    if config.iterations < done:
        changes.append(f"iterations is {config.iterations}, and it has done {done}")
    if changes:
        raise InputError(
            f"{root} holds a run with other settings: {'; '.join(changes)}.\n"
            "To continue it, give its settings. For a new run, give another --run-dir. If the "
            f"network is the same, --from {root} starts it from these weights"
        )


def _admit_steering(history: History, config: Config, is_named: bool) -> None:
    """Allow changed steering settings only for a run that the user named, and that trains on."""
    changes = "; ".join(str(change) for change in changes_of(Kind.STEERING, history.config, config))
    if not changes:
        return
    root = history.storage.root
    if not is_named:
        raise InputError(
            f"{root} holds this run, which has been steered since: {changes}. To continue it, give "
            f"the values that you want and --run-dir {root}"
        )
    progress = history.progress()
    if progress and not has_iterations_left(progress, config, history.ending):
        if progress.stop_reason:
            way_on = ""
        elif why_finished(progress, config, history.ending):
            way_on = "To train on with the new values, change `stop`. "
        else:
            way_on = "To train on with the new values, raise `iterations`. "
        raise InputError(
            f"{root} holds a run that has ended, with other settings: {changes}. {way_on}For a new "
            f"run from its weights, give another --run-dir and --from {root}"
        )
    _log.warning("From iteration %d on, the run is steered: %s.", history.furthest + 1, changes)


def _refuse_other_spaces(history: History, trial: Trial) -> None:
    spaces = trial.spaces
    if not spaces:
        return
    storage = history.storage
    stored = history.inputs.spaces
    progress = history.progress()
    if not stored and progress and not storage.damage(progress.checkpoint.weights):
        # A run of format 1 has its spaces only in its weights' policy spec.
        stored = read_policy_spec(storage.fetch(progress.checkpoint.weights))
    if not stored:
        return
    for name, space in spaces.items():
        if stored[name] != space:
            raise InputError(
                f"{storage.root} holds a run on other spaces: {name} was "
                f"{space_from_json(stored[name])}, and is now {getattr(trial.traits, name)}. To "
                "continue it, put the environment back. For a new run, give another --run-dir"
            )


def _warn_of_stretched_schedules(history: History, config: Config) -> None:
    done = max(history.iterations, default=0)
    old_iterations = history.config.iterations
    if config.iterations <= old_iterations:
        return
    values_of_last_forward = config.algorithm.scheduled_values(max(done, 1), old_iterations)
    next_values = config.algorithm.scheduled_values(done + 1, config.iterations)
    jumps = [
        f"algorithm.{name} from {values_of_last_forward[name]:.3g} to {value:.3g}"
        for name, value in next_values.items()
        if value > values_of_last_forward[name]
    ]
    if jumps:
        _log.warning(
            "Raising iterations from %d to %d stretches the schedules, which jump back up: %s.",
            old_iterations,
            config.iterations,
            ", ".join(jumps),
        )


def _warn_of_other_scoring(history: History, config: Config) -> None:
    before = history.config.yardstick
    now = config.yardstick
    progress = history.progress()
    best = progress.best_under(before) if progress else None
    if best and before != now:
        changes = "; ".join(str(change) for change in differences(before, now, "evaluation"))
        _log.warning(
            "%s. Later evaluations are compared only with those that are scored this way. The best "
            "under the old way, of iteration %d, stays pinned.",
            redacted(changes),
            best.iteration,
        )
