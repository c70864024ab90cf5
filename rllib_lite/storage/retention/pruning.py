"""Deleting what a run no longer needs. Only files that a run writes are ever deleted."""

from collections.abc import Mapping

from rllib_lite.config.sections.operation import StorageConfig
from rllib_lite.storage import layout
from rllib_lite.storage.base import Storage
from rllib_lite.storage.lock import LOCK
from rllib_lite.storage.retention.pins import FIRST


def batches_kept(keep: StorageConfig, reread: int) -> int | None:
    """Of how many latest iterations the batches are kept, or None for all.

    Each kept checkpoint can go on with the `reread` earlier batches that training reads again.
    """
    least = reread + keep.keep_checkpoints - 1 if reread else 0
    return keep.keep_rollouts and max(keep.keep_rollouts, least)


def prune(
    storage: Storage,
    iteration: int,
    keep: StorageConfig,
    reread: int,
    pins: Mapping[int, list[str]],
) -> None:
    """Delete the old files of a run that has finished `iteration`. `pins` is of `pin_reasons`."""
    needless = _files_until(storage, layout.SCRATCH, iteration)
    needless += _files_until(storage, layout.IMAGINED, iteration - keep.keep_checkpoints)
    batches = batches_kept(keep, reread)
    # Listing thousands of batches takes longer than a quick iteration.
    if batches and iteration % (batches // 100 + 1) == 0:
        needless += _files_until(storage, layout.ROLLOUTS, iteration - batches)
    folders = []
    for name in storage.names(layout.CHECKPOINTS):
        number = layout.iteration_of(name)
        if number is None or number > iteration - keep.keep_checkpoints:
            continue
        folder = layout.checkpoint_folder(number)
        if number not in pins:
            needless += _run_files(storage, folder)
            folders.append(folder)
        elif pins[number] == [FIRST]:  # Of that checkpoint, the weights alone are kept.
            weights = layout.weights_name(number)
            needless += [file for file in _run_files(storage, folder) if file != weights]
    storage.remove(*needless)
    for folder in folders:
        storage.remove_if_empty(folder)


def remove_run_files(storage: Storage, folder: str) -> None:
    """Delete our files in `folder` of a run directory, and leave the user's."""
    storage.remove(*_run_files(storage, folder))


def remove_run(storage: Storage, folder: str) -> None:
    """Delete the run in `folder` of `storage`. Files that the user has put there stay."""
    prefix = f"{folder}/" if folder else ""
    names = [name.removeprefix(prefix) for name in storage.files(folder)]
    # The journal goes last, so that a run which is half deleted is still known as ours.
    last = [layout.JOURNAL, LOCK]
    first = [name for name in names if layout.is_run_file(name) and name not in last]
    storage.remove(*(prefix + name for name in first))
    storage.remove(*(prefix + name for name in last))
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
