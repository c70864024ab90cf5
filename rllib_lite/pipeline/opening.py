"""Opens a run: starts one in a directory, or takes up the one that is there.

`open_run` makes the checks in checks/, locks the directory, copies in the run's inputs, and goes to
the last sound checkpoint. The `Run` that it yields is ready for `advance` in loop.py.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from functools import partial

from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config
from rllib_lite.config.defaults import value_at
from rllib_lite.config.loading import config_text
from rllib_lite.errors import Error, InputError, redacting_errors
from rllib_lite.loggers import Loggers
from rllib_lite.pipeline.checks.admission import admit, checked_history
from rllib_lite.pipeline.checks.defaults import settle_and_try_out
from rllib_lite.pipeline.checks.placing import placement_of_run
from rllib_lite.pipeline.checks.trial import Trial, try_baseline_rule, try_episode
from rllib_lite.pipeline.datasets import prepare_data, training_table
from rllib_lite.pipeline.dependencies import Dependencies, in_words
from rllib_lite.pipeline.folders import default_run_dir
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.steering import steering_after
from rllib_lite.pipeline.stopping import has_iterations_left
from rllib_lite.pipeline.verdict.baseline import baseline_code, check_baseline, store_baseline
from rllib_lite.storage import Storage, layout, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.inputs import read_listing, read_outputs, record_output, write_listing
from rllib_lite.storage.named_weights import weights_at
from rllib_lite.storage.places import Location, Place, followed, place
from rllib_lite.storage.records import File, RunInputs
from rllib_lite.storage.retention.pruning import batches_kept, remove_run
from rllib_lite.storage.state_files import copy_weights
from rllib_lite.storage.store import RunStore
from rllib_lite.user_code.writes import WriteWatch
from rllib_lite.workers.hosts.base import WorkerProcess
from rllib_lite.workers.provisioning import Workers

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_run(
    config: Config,
    run_dir: Location | None = None,
    from_run: Location | None = None,
    *,
    use_stored_data: bool = False,
    cluster: Provider | None = None,
    apart: bool = False,
    launched: WorkerProcess | None = None,
) -> Iterator[Run]:
    """Lock a run directory, and yield its run at the last sound checkpoint.

    Nothing slow starts yet. The workers are released at the end, whatever happens.

    Args:
        config: The requested settings.
        run_dir: The run directory. By default one is found or made in the runs folder.
        from_run: A run, checkpoint or weights file that a new run starts from.
        use_stored_data: Go on with the run's copy of a data set, even if the original has changed.
        cluster: A cluster that other runs share.
        apart: Keep the workers out of this process, as a run that goes on beside others needs.
        launched: A process that the caller has launched already, to be the worker process.
    """
    with redacting_errors(), contextlib.ExitStack() as stack:
        origin = place(from_run) if from_run else None
        dependencies = Dependencies.of(config)
        storage = storage_at(run_dir or default_run_dir(config, origin, dependencies))
        history = checked_history(storage)

        # Trying the user's code out also shows which of the named files it writes itself.
        outputs = set(dependencies.outputs)
        trial_watch = WriteWatch(dependencies.paths, outputs.add)
        with trial_watch.watching():
            config, trial = settle_and_try_out(config, history, origin)
        check_baseline(config, trial.traits, history.inputs.baseline)
        baseline_modules = baseline_code(config)  # Refuses a model whose code is not there.
        loggers = Loggers(config.loggers)

        with _claiming(storage, stack):
            history = History(storage)  # Another process may have written before the lock was ours.
            admit(history, config, trial, dependencies, origin, is_named=bool(run_dir))
            store = RunStore(history, config.storage, source_for(config).reread)
            stack.callback(store.close)
            if history.has_begun:
                inputs = _resumed_inputs(history, config, trial, dependencies, use_stored_data)
            else:
                inputs = _new_inputs(history, config, trial, dependencies, origin)
            with trial_watch.watching():
                problems = training_table(storage, inputs.data)
                step_cost = try_episode(config, trial.factory, problems)
                try_baseline_rule(config, trial.factory, storage, inputs.data)
            if inputs != history.inputs and (dependencies.files or dependencies.definitions):
                after_trial = Dependencies.of(config)
                outputs |= dependencies.outputs_of_trial(after_trial, outputs)
                if not history.has_begun and after_trial.files != dependencies.files:
                    # The code may have fetched its own data, which then counts like any other.
                    listing = write_listing(storage, after_trial.files)
                    inputs = inputs.model_copy(update={"named_files": listing})
            _record_outputs(storage, outputs)
            judged_with = _judged_with(storage, dependencies)
            baseline = store_baseline(storage, config, history.inputs.baseline, baseline_modules)
            inputs = inputs.model_copy(update={"judged_with": judged_with, "baseline": baseline})
            _adopt(store, history, config, inputs)

        workers = Workers(
            config,
            storage,
            trial.factory,
            placement_of_run(config, trial.traits, step_cost, store.progress, apart=apart),
            cluster,
            code=dependencies.modules | baseline_modules,
            watched=dependencies.paths,
            apart=apart,
            launched=launched,
        )
        last_progress = history.progress()
        workers.resolved = last_progress.resolved if last_progress else {}
        code = fingerprint(dependencies.code_fingerprint(), trial.spaces)
        user_files = dependencies.whole_fingerprint(storage)
        restore_data = partial(prepare_data, storage, config, inputs.env_spaces)
        run = Run(config, store, workers, loggers, inputs, code, user_files, restore_data)
        if not run.is_over:
            stack.callback(_record_outputs_of_training, run, dependencies)
        stack.callback(workers.release)
        yield run


@contextlib.contextmanager
def _claiming(storage: Storage, stack: contextlib.ExitStack) -> Iterator[None]:
    """Hold the directory until `stack` closes. A new folder is removed if the run is refused."""
    is_removable = storage.may_undo_hold()
    stack.enter_context(storage.hold())
    if layout.JOURNAL not in storage.names():
        storage.append(layout.JOURNAL, b"", flush=False)
    try:
        yield
    except InputError:
        if is_removable:
            remove_run(storage, "")
        raise


def _adopt(store: RunStore, history: History, config: Config, inputs: RunInputs) -> None:
    """Record the request in the journal if it has changed, and go to the checkpoint to resume."""
    storage = store.storage
    settings = config.model_dump(mode="json")
    has_changed = (
        not history.settings
        or inputs != history.inputs
        or settings != history.config.model_dump(mode="json")
    )
    if has_changed:
        if history.iterations and not history.has_begun:
            store.rewind(0)
        store.declare(config=settings, **inputs.model_dump(by_alias=True))
        history = History(storage)
    storage.write(layout.CONFIG, config_text(config).encode())
    early_files = [name for name in storage.files(layout.SCRATCH) if layout.is_early_file(name)]
    storage.remove(*early_files)
    trains_on = has_iterations_left(history.progress(), config, history.ending)
    store.recover(history, trains_on=trains_on)


def _new_inputs(
    history: History, config: Config, trial: Trial, dependencies: Dependencies, origin: Place | None
) -> RunInputs:
    """Copy in and return the inputs of a run that has stored no batch yet."""
    storage = history.storage
    origin_name = history.inputs.origin
    start = history.inputs.start
    if origin:
        origin_name = str(followed(origin).resolve())
        origin_storage, weights = weights_at(origin)
        start = copy_weights(origin_storage, weights, storage, layout.START)
    elif history.status.get("start_refused"):
        origin_name = None
        if start:
            storage.remove(*[file.path for file in start.parts])
        start = None
    return RunInputs(
        origin=origin_name,
        start=start,
        data=prepare_data(storage, config, trial.env_spaces, None, trial.columns),
        code=dependencies.code_digests,
        named_files=write_listing(storage, dependencies.files) if dependencies.files else None,
        spaces=trial.spaces,
        unset=tuple(config.unset()),
    )


def _resumed_inputs(
    history: History,
    config: Config,
    trial: Trial,
    dependencies: Dependencies,
    use_stored_data: bool,
) -> RunInputs:
    """The inputs with which a run that has begun goes on."""
    storage = history.storage
    stored = history.inputs
    changes: dict[str, object] = {"steering": steering_after(history, config)}
    before = history.config.model_dump(mode="json")
    now = config.model_dump(mode="json")
    changes["unset"] = tuple(
        key for key in stored.unset if value_at(before, key) == value_at(now, key)
    )
    if not use_stored_data or any(storage.damage(file) for file in stored.data.files):
        changes["data"] = prepare_data(storage, config, stored.env_spaces, stored.data)
    # A run that has ended and will not train on keeps the old code's digests: that made its result.
    if not history.ending or has_iterations_left(history.progress(), config, history.ending):
        changes["code"] = dependencies.code_digests
        changes["spaces"] = trial.spaces or stored.spaces
    changes["named_files"] = _continued_listing(history, dependencies)
    # If `keep_rollouts` changes, note which batches the old value has already deleted.
    reread = source_for(config).reread
    kept_before = batches_kept(history.config.storage, reread)
    if kept_before and kept_before != batches_kept(config.storage, reread):
        changes["pruned"] = max(stored.pruned, history.furthest - kept_before)
    return stored.model_copy(update=changes)


def _continued_listing(history: History, dependencies: Dependencies) -> File | None:
    """The run's list of named files, brought up to date with edited code and newly named paths."""
    storage = history.storage
    listing = read_listing(storage, history.inputs.named_files)
    texts = [path.text for path in dependencies.paths if not path.is_for_evaluation]
    unlisted = {text: dependencies.files[text] for text in texts if text not in listing}
    existing = [text for text, files in unlisted.items() if files]
    if dependencies.changes_since(history).code:
        return write_listing(storage, dependencies.files) if dependencies.files else None
    if not existing:
        return history.inputs.named_files
    if not listing:
        _log.warning(
            "The run has no record of what %s held when it was trained, so it takes that to be "
            "unchanged. If it has changed, give another --run-dir.",
            in_words(existing),
        )
    return write_listing(storage, listing | unlisted)


def _judged_with(storage: Storage, dependencies: Dependencies) -> str:
    """A digest of the files that only evaluation reads.

    When it changes, a finished run is evaluated again.
    """
    outputs = read_outputs(storage) if dependencies.files else set()
    return dependencies.evaluation_fingerprint(outputs)


def _record_outputs_of_training(run: Run, before: Dependencies) -> None:
    """Record what the user's code wrote during training, so that it is not taken for new data."""
    if not (before.files or before.definitions):
        return
    with contextlib.suppress(Error):  # The disk may be why the run has ended.
        at_start = read_listing(run.storage, run.inputs.named_files)
        after = Dependencies.of(run.requested)
        seen = read_outputs(run.storage)
        outputs = before.outputs_of_training(after, at_start, seen)
        _record_outputs(run.storage, outputs)
        before.share_outputs(seen | outputs)


def _record_outputs(storage: Storage, outputs: Iterable[str]) -> None:
    if outputs:
        for output in set(outputs) - read_outputs(storage):
            record_output(storage, output)
