"""Finding the last iteration whose files are sound."""

import logging

from rllib_lite.config.schema import StorageConfig
from rllib_lite.storage.history import History, damaged_journal, stored_states
from rllib_lite.storage.layout import CHECKPOINTS, ROLLOUTS
from rllib_lite.storage.records import File

_log = logging.getLogger(__name__)


def check_journal(history: History) -> None:
    """Refuse a journal that has lost more than a crash can tear off: going on would overwrite."""
    storage, states = history.storage, stored_states(history.storage)
    if states and not history.settings:
        raise damaged_journal(storage, "it does not say which run this is")
    if states and states[-1] > history.furthest + 1:
        known = (
            f"ends at iteration {history.furthest}" if history.furthest >= 0 else "has no iteration"
        )
        raise damaged_journal(storage, f"it {known}, but there is a checkpoint of {states[-1]}")
    lost = set(range(max(history.iterations, default=0))) - history.iterations.keys()
    if lost and not history.settings.get("champion"):
        raise damaged_journal(storage, f"the line of iteration {min(lost)} cannot be read")
    history.progress()


def batches_kept(keep: StorageConfig, needed: int) -> int | None:
    """Of how many iterations. Each kept checkpoint can go on with the `needed` before it."""
    least = needed + keep.keep_checkpoints - 1 if needed else 0
    return keep.keep_rollouts and max(keep.keep_rollouts, least)


def last_sound_iteration(
    history: History, keep: StorageConfig, needed: int, trains_on: bool, doubted: int = 0
) -> int:
    """The iteration to go on from, or -1 to start over. Warns of all damage that it finds.

    A damaged batch is remade by going back before it, if one of the latest checkpoints is that
    old or it is of the last `needed` iterations, which training reads again. An older batch is
    only reported. The latest `doubted` iterations' batches are read, however they look.
    """
    if not history.iterations:
        return -1
    storage, last = history.storage, max(history.iterations)
    pruned = max(last - (batches_kept(keep, needed) or last), history.inputs.pruned)
    damaged = _damaged_batches(history, pruned, last - max(doubted, keep.keep_checkpoints))
    oldest_remade = last + 1 - max(keep.keep_checkpoints - 1, needed)
    if needed and not trains_on:  # Remaking one batch might take the whole run.
        oldest_remade = last + 1
    if lost := [damage for number, damage in damaged if number < oldest_remade]:
        _log.warning(
            "%s%s. No kept checkpoint is old enough to remake that; training does not need it.",
            lost[0],
            f", and {len(lost) - 1} later batches are damaged too" if lost[1:] else "",
        )
    findings = [damage for number, damage in damaged if number >= oldest_remade]
    limit = min((number - 1 for number, _ in damaged if number >= oldest_remade), default=last)

    on_disk = {int(name) for name in storage.names(CHECKPOINTS) if name.isdecimal()}
    found, gone = -1, [*range(1, pruned + 1), *(number for number, _ in damaged)]
    for number in sorted((on_disk | {last}) & set(history.iterations), reverse=True):
        progress = history.progress(number)
        if number > limit or not progress:
            continue
        # An older checkpoint reads older batches again, which may be gone.
        if 0 < number < last and needed and any(number - needed < own <= number for own in gone):
            continue
        bad = [*filter(None, map(storage.damage, progress.checkpoint.files))]
        findings += bad[:1]
        if not bad:
            found = number
            break
    if findings:
        where = "the start" if found < 0 else f"the checkpoint of iteration {found}"
        named = "; ".join(findings[:3]) + f"; and {len(findings) - 3:,} more" * (len(findings) > 3)
        _log.warning("%s. Falling back to %s and remaking what follows.", named, where)
    return found


def _damaged_batches(history: History, after: int, trusted_until: int) -> list[tuple[int, str]]:
    """Of older batches, reads those whose size or time has changed, so resuming stays quick."""
    storage, suspects = history.storage, []
    stats = storage.stats(ROLLOUTS)
    for number, entry in history.iterations.items():
        for batch in entry["progress"]["batches"] if number > after else ():
            size, changed = stats.get(batch["path"], (-1, 0))
            if (
                number > trusted_until
                or size != batch["size"]
                or changed > max(entry["time"], history.checked_at)
            ):
                suspects.append((number, File(**batch)))
    found = storage.each(storage.damage, [batch for _, batch in suspects])
    return [(number, damage) for (number, _), damage in zip(suspects, found, strict=True) if damage]
