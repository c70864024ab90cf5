"""Starting a run in a directory, or taking up the one that is there."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config
from rllib_lite.config.loading import config_text
from rllib_lite.errors import InputError
from rllib_lite.loggers import Loggers
from rllib_lite.pipeline.datasets import prepare_data
from rllib_lite.pipeline.identity import default_run_dir, refuse_changes
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.trial import try_episode, try_out
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage import Storage, layout, storage_at
from rllib_lite.storage.history import History, read_entries
from rllib_lite.storage.lock import LOCK
from rllib_lite.storage.records import File, RunData
from rllib_lite.storage.store import RunStore
from rllib_lite.workers.provisioning import Workers

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def open_run(
    config: Config,
    run_dir: PathLike | None = None,
    from_run: PathLike | None = None,
    *,
    own_data: bool = False,
    cluster: Provider | None = None,
) -> Iterator[Run]:
    """Own the run directory, standing at its last sound checkpoint. Nothing slow starts yet.

    With `own_data`, a run goes on with its copy of a data set that has since changed. `cluster`
    is one that other runs share. The workers are released at the end, whatever happens.
    """
    origin = Path(from_run) if from_run else None
    storage = storage_at(run_dir or default_run_dir(config, origin))
    factory, loggers = try_out(config), Loggers(config.loggers)
    with contextlib.ExitStack() as stack:
        with _claiming(storage, origin, stack):
            history = History(storage)
            store = RunStore(history, config.storage, source_for(config).reread)
            stack.callback(store.close)
            data, start = _adopt(store, history, config, origin, own_data)
            problems = data.training and ProblemTable(storage.root / data.training.file.path)
            try_episode(config, factory, problems[0] if problems else None)
        workers = Workers(config, storage, factory, cluster)
        stack.callback(workers.release)
        yield Run(config, store, workers, loggers, data, start)


@contextlib.contextmanager
def _claiming(storage: Storage, origin: Path | None, stack: contextlib.ExitStack) -> Iterator[None]:
    """Hold the directory until `stack` closes. A new one is removed if the run is refused."""
    names = set(storage.names())
    is_new = not storage.root.exists()
    if layout.JOURNAL not in names:
        if origin:
            History.of(origin).checkpoint()
        if names - {LOCK, "lost+found"}:
            raise InputError(
                f"{storage.root} holds other files and no {layout.JOURNAL}, so it is not a run "
                "directory; give a new or empty folder"
            )
    stack.enter_context(storage.hold())
    if layout.JOURNAL not in names:
        storage.append(layout.JOURNAL, b"", flush=False)
    try:
        yield
    except InputError:
        if is_new:
            storage.remove("")
        raise


def _adopt(
    store: RunStore, history: History, config: Config, from_run: Path | None, own_data: bool
) -> tuple[RunData, File | None]:
    """Check the request against the journal and record it. Returns the data and first weights."""
    storage, root = store.storage, store.storage.root
    if history.settings.get("champion"):
        raise InputError(
            f"{root} is a champion, which never changes; to train on from its weights, give "
            f"another --run-dir and --from {root}"
        )
    origin = str(from_run.resolve()) if from_run else None
    # A run that stored no batch may take other settings: the old ones may be why it did not.
    begun = any(entry["stage"] == "persist" for entry in read_entries(storage, "stage"))
    if begun:
        refuse_changes(history.config, config, root)
        if origin not in (None, history.settings["from"]):
            raise InputError(
                f"{root} holds a run that did not start from {from_run}; leave --from out "
                "to continue it, or give another --run-dir"
            )
    if begun or not from_run:
        origin, start = history.settings.get("from"), history.start
    else:
        other = History.of(from_run)
        start = storage.write(layout.START, other.storage.read(other.checkpoint().state))

    if begun and own_data and not any(map(storage.damage, history.data.files)):
        data = history.data
    else:
        data = prepare_data(storage, config, history.data if begun else None)
    facts = {"from": origin, "start": start and start.model_dump(), "data": data.model_dump()}
    settings = config.model_dump(mode="json")
    is_same = all(history.settings.get(name, ...) == value for name, value in facts.items())
    if not (is_same and history.config.model_dump(mode="json") == settings):
        if history.iterations and not begun:
            store.rewind(0)
            history.iterations.clear()
        store.declare(config=settings, **facts)
    storage.write(layout.CONFIG, config_text(config).encode())
    for name in storage.names(layout.SCRATCH):
        if layout.iteration_of(name) is None:
            storage.remove(f"{layout.SCRATCH}/{name}")
    store.recover(history)
    return data, start
