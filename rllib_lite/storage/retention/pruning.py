"""Deleting what a run no longer needs: old checkpoints, old batches and scratch files.

`RunStore` prunes after each commit. Only files whose names a run writes are ever deleted.
"""

from collections.abc import Mapping

from rllib_lite.config.sections.operation import StorageConfig
from rllib_lite.storage import layout
from rllib_lite.storage.base import Storage
from rllib_lite.storage.lock import LOCK
from rllib_lite.storage.records import Rebuild
from rllib_lite.storage.retention.pins import WEIGHTS_ONLY


def batches_kept(keep: StorageConfig, reread: int) -> int | None:
    """The number of latest iterations whose batches are kept, or None if all are.

    It is high enough that each kept checkpoint has the batches of the `reread` iterations that
    training reads again.
    """
    if not keep.keep_rollouts:
        return keep.keep_rollouts
    needed = reread + keep.keep_checkpoints - 1 if reread else 0
    return max(keep.keep_rollouts, needed)


def prune(
    storage: Storage,
    finished: range,
    keep: StorageConfig,
    reread: int,
    pins: Mapping[int, list[str]],
    rebuild: Rebuild | None,
) -> None:
    """Delete the old files of a run.

    Args:
        storage: The run directory.
        finished: The iterations that the run has finished since it was last pruned.
        keep: How many checkpoints and batches to keep.
        reread: How many earlier iterations' batches training reads again.
        pins: The iterations whose checkpoints stay, as `pin_reasons` gives them.
        rebuild: How to make the learner's state, if the latest checkpoint lacks it. The batches
            that this needs are kept.
    """
    iteration = finished[-1]
    needless = _files_until(storage, layout.SCRATCH, iteration)
    needless += _files_until(storage, layout.IMAGINED, iteration - keep.keep_checkpoints)
    iterations_kept = batches_kept(keep, reread)
    # Listing thousands of batches takes longer than a quick iteration, so it is done less often
    # the more of them are kept.
    if iterations_kept and any(number % (iterations_kept // 100 + 1) == 0 for number in finished):
        last_needless = iteration - iterations_kept
        if rebuild:
            last_needless = min(last_needless, rebuild.iteration)
        needless += _files_until(storage, layout.ROLLOUTS, last_needless)
    latest = latest_checkpoints(storage, iteration, keep, rebuild)
    folders = []
    for name in storage.names(layout.CHECKPOINTS):
        number = layout.iteration_of(name)
        if number is None or number > iteration or number in latest:
            continue
        folder = layout.checkpoint_folder(number)
        if number not in pins:
            needless += _run_files(storage, folder)
            folders.append(folder)
        elif WEIGHTS_ONLY.issuperset(pins[number]):
            needless += [
                file for file in _run_files(storage, folder) if not layout.is_weights(file)
            ]
    storage.remove(*needless)
    for folder in folders:
        storage.remove_if_empty(folder)


def latest_checkpoints(
    storage: Storage, iteration: int, keep: StorageConfig, rebuild: Rebuild | None
) -> set[int]:
    """The iterations whose checkpoints stay without a pin, while the run stands at `iteration`.

    Those are the last `keep_checkpoints`. A large learner's state is not written in every
    iteration, so as many of the last checkpoints that have one stay too, and always the one from
    which the present checkpoint is to `rebuild` its own.
    """
    latest = set(range(iteration - keep.keep_checkpoints + 1, iteration + 1))
    if rebuild:
        latest.add(rebuild.iteration)
    with_learner = [
        number for number in stored_iterations(storage, layout.LEARNER) if number <= iteration
    ]
    return {*latest, *with_learner[-keep.keep_checkpoints :]}


def stored_iterations(storage: Storage, having: str = layout.WEIGHTS) -> list[int]:
    """The iterations whose checkpoint has the file `having`, whatever the journal says."""
    iterations = []
    for name in storage.files(layout.CHECKPOINTS):
        folder, _, file = name.removeprefix(f"{layout.CHECKPOINTS}/").partition("/")
        iteration = layout.iteration_of(folder)
        if iteration is not None and file == having:
            iterations.append(iteration)
    return sorted(iterations)


def remove_uncommitted(storage: Storage, last: int) -> None:
    """Delete the batches and checkpoints after the iteration `last`, which a crash has left."""
    for folder in (layout.ROLLOUTS, layout.CHECKPOINTS):
        for name in storage.names(folder):
            iteration = layout.iteration_of(name)
            if iteration is None or iteration <= last:
                continue
            path = f"{folder}/{name}"
            if layout.is_run_file(path):
                storage.remove(path)
            else:
                remove_run_files(storage, path)
                storage.remove_if_empty(path)


def remove_run_files(storage: Storage, folder: str) -> None:
    """Delete our files in `folder` of a run directory, and leave the user's."""
    storage.remove(*_run_files(storage, folder))


def remove_run(storage: Storage, folder: str) -> None:
    """Delete the run in `folder` of `storage`. Files that the user has put there stay."""
    prefix = f"{folder}/" if folder else ""
    names = [name.removeprefix(prefix) for name in storage.files(folder)]
    # The journal goes last, so that a run which is half deleted is still known as ours.
    last_names = [layout.JOURNAL, LOCK]
    other_names = [name for name in names if layout.is_run_file(name) and name not in last_names]
    storage.remove(*[prefix + name for name in other_names])
    storage.remove(*[prefix + name for name in last_names])
    storage.remove_if_empty(folder)


def _run_files(storage: Storage, folder: str) -> list[str]:
    return [file for file in storage.files(folder) if layout.is_run_file(file)]


def _files_until(storage: Storage, folder: str, until: int) -> list[str]:
    """Our files in `folder` that belong to the iterations up to `until`."""
    files = []
    for name in storage.names(folder):
        iteration = layout.iteration_of(name)
        if iteration is not None and iteration <= until and layout.is_run_file(f"{folder}/{name}"):
            files.append(f"{folder}/{name}")
    return files
