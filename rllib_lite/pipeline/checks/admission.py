"""Whether a request suits the directory that it names, and what the user should know of that."""

import logging
import os
from pathlib import Path

from rllib_lite.agents import agent_for
from rllib_lite.config import Config
from rllib_lite.config.kinds import Kind
from rllib_lite.errors import InputError
from rllib_lite.pipeline.checks.trial import Trial
from rllib_lite.pipeline.origins import has_start_of, is_origin, weights_at
from rllib_lite.pipeline.steering import changes_of, differences
from rllib_lite.pipeline.stopping import has_iterations_left, why_finished
from rllib_lite.spaces import space_from_json
from rllib_lite.storage import Storage, layout
from rllib_lite.storage.history import History
from rllib_lite.storage.lock import LOCK
from rllib_lite.storage.places import Place
from rllib_lite.storage.recovery import check_journal
from rllib_lite.storage.state_files import read_blueprint
from rllib_lite.user_code import Code, changed_files

_log = logging.getLogger(__name__)


def check_folder(storage: Storage) -> None:
    """Refuse a folder that a run cannot be kept in, or would do harm to."""
    root, names = storage.root, set(storage.names())
    if isinstance(root, Path):
        nearest = next(path for path in (root, *root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(
                f"cannot use {root}: {nearest} is no folder that can be written to; give another"
            )
    if not storage.is_held():  # A live run writes on while it is read.
        check_journal(History(storage))
    if layout.JOURNAL not in names and names - {LOCK, layout.SCRATCH, "lost+found"}:
        raise InputError(
            f"{root} holds other files and no {layout.JOURNAL}, so it is not a run directory; "
            "give a new or empty folder"
        )


def admit(
    history: History, config: Config, trial: Trial, origin: Place | None, is_named: bool
) -> None:
    """`is_named` says whether the user chose the directory, and so may steer its run."""
    root = history.storage.root
    if history.settings.get("champion"):
        raise InputError(
            f"{root} is a champion, which never changes; to train on from its weights, give "
            f"another --run-dir and --from {root}"
        )
    if not history.has_begun:
        if origin:
            storage, state = weights_at(origin)
            agent_for(config).check_start(read_blueprint(storage.fetch(state)), trial.traits)
        return
    _refuse_other_settings(history, config)
    _refuse_other_spaces(history, trial)
    if origin and not is_origin(history, origin):
        raise InputError(
            f"{root} holds a run that did not start from {origin}; leave --from out to continue "
            "it, or give another --run-dir"
        )
    if origin and has_start_of(history, origin) is False:
        _log.warning(
            "%s has other weights now than those that this run started from. To start from the "
            "present ones, give another --run-dir.",
            origin,
        )
    _admit_steering(history, config, is_named)
    trains_on = has_iterations_left(history.progress(), config)
    warn_of_changed_code(history, trial.code, trains_on=trains_on)
    if trains_on:
        _warn_of_stretched_schedules(history, config)
        _warn_of_other_scoring(history, config)


def warn_of_changed_code(history: History, code: Code, *, trains_on: bool) -> None:
    if not (files := changed_files(code, history.inputs.code)):
        return
    root, done = history.storage.root, max(history.iterations, default=0)
    if trains_on:
        _log.warning(
            "%s changed after iteration %d of this run, which goes on with the new code. To train "
            "on that alone, give another --run-dir.",
            files,
            done,
        )
    else:
        _log.warning(
            "The result in %s is from older code: %s changed since. To train again, give another "
            "--run-dir, or remove that folder.",
            root,
            files,
        )


def _refuse_other_settings(history: History, given: Config) -> None:
    root, done = history.storage.root, max(history.iterations, default=0)
    changes = [*map(str, changes_of(Kind.DEFINING, history.config, given))]
    if given.iterations < done:
        changes.append(f"iterations is {given.iterations}, and it has done {done}")
    if changes:
        raise InputError(
            f"{root} holds a run with other settings: {'; '.join(changes)}.\n"
            "To continue it, give its settings. For a new run, give another --run-dir. If the "
            f"network is the same, --from {root} starts it from these weights"
        )


def _admit_steering(history: History, given: Config, is_named: bool) -> None:
    if not (changes := "; ".join(map(str, changes_of(Kind.STEERING, history.config, given)))):
        return
    root = history.storage.root
    if not is_named:
        raise InputError(
            f"{root} holds this run, which has been steered since: {changes}. To continue it, give "
            f"the values that you want and --run-dir {root}"
        )
    if (progress := history.progress()) and not has_iterations_left(progress, given):
        lift = "change `stop`" if why_finished(progress, given) else "raise `iterations`"
        way_on = "" if progress.stop_reason else f"To train on with the new values, {lift}. "
        raise InputError(
            f"{root} holds a run that has ended, with other settings: {changes}. {way_on}For a new "
            f"run from its weights, give another --run-dir and --from {root}"
        )
    _log.warning("From iteration %d on, the run is steered: %s.", history.furthest + 1, changes)


def _refuse_other_spaces(history: History, trial: Trial) -> None:
    storage, stored, progress = history.storage, history.inputs.spaces, history.progress()
    if not stored and trial.spaces and progress and not storage.damage(progress.checkpoint.state):
        stored = read_blueprint(storage.fetch(progress.checkpoint.state))  # A run of format 1.
    for name, space in (trial.spaces or {}).items():
        if stored and stored[name] != space:
            raise InputError(
                f"{storage.root} holds a run on other spaces: {name} was "
                f"{space_from_json(stored[name])}, and is now {getattr(trial.traits, name)}. To "
                "continue it, put the environment back. For a new run, give another --run-dir"
            )


def _warn_of_stretched_schedules(history: History, config: Config) -> None:
    done, before = max(history.iterations, default=0), history.config.iterations
    if config.iterations <= before:
        return
    last = config.algorithm.scheduled_values(max(done, 1), before)
    coming = config.algorithm.scheduled_values(done + 1, config.iterations)
    if jumps := [
        f"algorithm.{name} from {last[name]:.3g} to {value:.3g}"
        for name, value in coming.items()
        if value > last[name]
    ]:
        _log.warning(
            "Raising iterations from %d to %d stretches the schedules, which jump back up: %s.",
            before,
            config.iterations,
            ", ".join(jumps),
        )


def _warn_of_other_scoring(history: History, config: Config) -> None:
    scoring = {"episodes", "deterministic", "max_episode_steps"}
    before, now = (own.evaluation.model_dump(include=scoring) for own in (history.config, config))
    progress = history.progress()
    if progress and progress.best_iteration is not None and before != now:
        _log.warning(
            "%s. Later evaluations must beat the best so far, of iteration %d, which was scored "
            "the old way.",
            "; ".join(map(str, differences(before, now, "evaluation"))),
            progress.best_iteration,
        )
