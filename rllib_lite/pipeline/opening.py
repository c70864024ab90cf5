"""Starting a run in a directory, or taking up the one that is there."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config
from rllib_lite.config.loading import config_text
from rllib_lite.errors import InputError
from rllib_lite.loggers import Loggers
from rllib_lite.pipeline.checks.admission import admit, check_folder
from rllib_lite.pipeline.checks.trial import Trial, try_episode, try_out
from rllib_lite.pipeline.datasets import first_problem, prepare_data
from rllib_lite.pipeline.identity import default_run_dir, fingerprint
from rllib_lite.pipeline.origins import weights_at
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.steering import steering_after
from rllib_lite.pipeline.stopping import has_iterations_left
from rllib_lite.storage import Storage, layout, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Location, Place, followed, place
from rllib_lite.storage.records import RunInputs
from rllib_lite.storage.recovery import batches_kept
from rllib_lite.storage.store import RunStore
from rllib_lite.user_code import digests_of
from rllib_lite.workers.provisioning import Workers


@contextlib.contextmanager
def open_run(
    config: Config,
    run_dir: Location | None = None,
    from_run: Location | None = None,
    *,
    own_data: bool = False,
    cluster: Provider | None = None,
    apart: bool = False,
) -> Iterator[Run]:
    """Own the run directory, standing at its last sound checkpoint. Nothing slow starts yet.

    With `own_data`, a run goes on with its copy of a data set that has since changed. `cluster`
    is one that other runs share, and `apart` keeps every role out of this process. The workers
    are released at the end, whatever happens.
    """
    origin = place(from_run) if from_run else None
    storage = storage_at(run_dir or default_run_dir(config, origin))
    trial, loggers = try_out(config, storage), Loggers(config.loggers)
    if origin and not storage.root.exists():
        weights_at(origin)  # Refused before any folder is made.
    with contextlib.ExitStack() as stack:
        with _claiming(storage, stack):
            admit(history := History(storage), config, trial, origin, bool(run_dir))
            store = RunStore(history, config.storage, source_for(config).reread)
            stack.callback(store.close)
            inputs = _adopt(store, history, config, trial, origin, own_data)
            try_episode(config, trial.factory, first_problem(storage, inputs.data))
        workers = Workers(config, storage, trial.factory, cluster, code=trial.code, apart=apart)
        workers.resolved = last.resolved if (last := history.progress()) else {}
        stack.callback(workers.release)
        code = fingerprint(digests_of(trial.code), trial.spaces)
        yield Run(config, store, workers, loggers, inputs, code)


@contextlib.contextmanager
def _claiming(storage: Storage, stack: contextlib.ExitStack) -> Iterator[None]:
    """Hold the directory until `stack` closes. A new folder is removed if the run is refused."""
    check_folder(storage)
    # Not in a bucket, where a deletion could reach the run of one who has taken over.
    is_new = isinstance(storage.root, Path) and not storage.root.exists()
    stack.enter_context(storage.hold())
    if layout.JOURNAL not in storage.names():
        storage.append(layout.JOURNAL, b"", flush=False)
    try:
        yield
    except InputError:
        if is_new:
            storage.remove("")
        raise


def _adopt(
    store: RunStore,
    history: History,
    config: Config,
    trial: Trial,
    origin: Place | None,
    own_data: bool,
) -> RunInputs:
    """Record the request in the journal, if it is news, and stand where the run can go on."""
    storage, stored = store.storage, history.inputs
    if history.has_begun:
        inputs = _continued(history, config, trial, own_data)
    else:
        inputs = _fresh(history, config, trial, origin)
    settings = config.model_dump(mode="json")
    if not history.settings or (inputs, settings) != (
        stored,
        history.config.model_dump(mode="json"),
    ):
        if history.iterations and not history.has_begun:
            store.rewind(0)
        store.declare(config=settings, **inputs.model_dump(by_alias=True))
        history = History(storage)
    storage.write(layout.CONFIG, config_text(config).encode())
    left = [name for name in storage.names(layout.SCRATCH) if layout.iteration_of(name) is None]
    storage.remove(*(f"{layout.SCRATCH}/{name}" for name in left))
    store.recover(history, trains_on=has_iterations_left(history.progress(), config))
    return inputs


def _fresh(history: History, config: Config, trial: Trial, origin: Place | None) -> RunInputs:
    storage, stored = history.storage, history.inputs
    name, start = stored.origin, stored.start
    if origin:
        other, state = weights_at(origin)
        name, start = (
            str(followed(origin).resolve()),
            storage.write(layout.START, other.read(state)),
        )
    elif history.status.get("start_refused"):
        name, start = None, None
        storage.remove(layout.START)
    return RunInputs(
        origin=name,
        start=start,
        data=prepare_data(storage, config, trial.both_spaces, None),
        code=digests_of(trial.code),
        spaces=trial.spaces,
        uses_bounds=True,
    )


def _continued(history: History, config: Config, trial: Trial, own_data: bool) -> RunInputs:
    storage, stored = history.storage, history.inputs
    changes: dict[str, object] = {"steering": steering_after(history, config)}
    if not own_data or any(map(storage.damage, stored.data.files)):
        changes["data"] = prepare_data(storage, config, stored.both_spaces, stored.data)
    if has_iterations_left(
        history.progress(), config
    ):  # Otherwise the old code is what made the result.
        changes |= {"code": digests_of(trial.code), "spaces": trial.spaces or stored.spaces}
    kept, now = (
        batches_kept(own.storage, source_for(config).reread) for own in (history.config, config)
    )
    if kept and kept != now:
        changes["pruned"] = max(stored.pruned, history.furthest - kept)
    return stored.model_copy(update=changes)
