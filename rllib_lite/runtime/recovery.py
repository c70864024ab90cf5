"""Finding the last iteration whose files are sound."""

import logging
import os

from rllib_lite.config.schema import StorageConfig
from rllib_lite.runtime.history import History
from rllib_lite.runtime.records import File

_log = logging.getLogger(__name__)


def last_sound_iteration(history: History, storage: StorageConfig, needed: int) -> int:
    """The iteration to go on from, or -1 to start over. Warns of all damage that it finds.

    A damaged batch is remade by going back before it, if one of the latest checkpoints is that
    old or it is of the last `needed` iterations, which training reads again. An older batch is
    only reported.
    """
    if not history.iterations:
        return -1
    files, last = history.files, max(history.iterations)
    damaged = _damaged_batches(history, last - (storage.keep_rollouts or last))
    oldest_remade = last + 1 - max(storage.keep_checkpoints - 1, needed)
    if lost := [file for number, file in damaged if number < oldest_remade]:
        _log.warning(
            "%s%s. No kept checkpoint is old enough to remake that; training does not need it.",
            files.damage(lost[0]),
            f", and {len(lost) - 1} later batches are damaged too" if lost[1:] else "",
        )
    findings = [files.damage(file) for number, file in damaged if number >= oldest_remade]
    limit = min((number - 1 for number, _ in damaged if number >= oldest_remade), default=last)

    on_disk = {int(name) for name in files.names("checkpoints") if name.isdecimal()}
    found = -1
    for number in sorted((on_disk | {last}) & set(history.iterations), reverse=True):
        progress = history.progress(number)
        if number > limit or not progress:
            continue
        bad = [files.damage(file) for file in progress.checkpoint.files if not files.intact(file)]
        findings += bad[:1]
        if not bad:
            found = number
            break
    if findings:
        where = "the start" if found < 0 else f"the checkpoint of iteration {found}"
        _log.warning(
            "%s. Falling back to %s and remaking what follows.", "; ".join(findings), where
        )
    return found


def _damaged_batches(history: History, after: int) -> list[tuple[int, File]]:
    """Reads only the batches whose size or time has changed, so that resuming stays quick."""
    damaged, root = [], str(history.files.root)
    for number, entry in history.iterations.items():
        for batch in entry["progress"]["batches"] if number > after else ():
            try:
                stat = os.stat(f"{root}/{batch['path']}")  # noqa: PTH116 - five times as fast
                untouched = stat.st_size == batch["size"] and stat.st_mtime <= entry["time"]
            except FileNotFoundError:
                untouched = False
            if not untouched and not history.files.intact(File(**batch)):
                damaged.append((number, File(**batch)))
    return damaged
