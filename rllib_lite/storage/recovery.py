"""Finding the last checkpoint from which a run can go on, and the batches that are damaged.

These functions only read. `RunStore.recover` acts on what they find when a run is resumed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rllib_lite.errors import InputError
from rllib_lite.storage.history import History, damaged_journal
from rllib_lite.storage.layout import METRICS, ROLLOUTS
from rllib_lite.storage.records import Checkpoint, File
from rllib_lite.storage.retention.pruning import stored_iterations
from rllib_lite.storage.state_files import first_damage


class DamagedBatch(NamedTuple):
    """A stored batch that is missing or no longer matches its digest."""

    iteration: int
    round: int
    file: File
    damage: str
    """What is wrong with the batch, as a clause that names the file."""
    collected_from: Checkpoint | None = None
    """The checkpoint that collected the batch, if it is intact and so can collect it again."""


def check_journal(history: History) -> None:
    """Refuse a journal that has lost more than a crash can tear off: going on would overwrite."""
    storage = history.storage
    stored = stored_iterations(storage)
    if stored and not history.settings:
        raise damaged_journal(storage, "it does not say which run this is")
    if stored and stored[-1] > history.furthest + 1 and not _ends_before_a_group(history, stored):
        extent = "has no iteration"
        if history.furthest >= 0:
            extent = f"ends at iteration {history.furthest}"
        raise damaged_journal(storage, f"it {extent}, but there is a checkpoint of {stored[-1]}")
    lost = set(range(max(history.iterations, default=0))) - history.iterations.keys()
    # A retraining job's champion is exempt: its journal need not have every iteration.
    if lost and not history.settings.get("champion"):
        raise damaged_journal(storage, f"the line of iteration {min(lost)} cannot be read")
    history.progress()  # Raises if the last iteration's entry has been altered.


def _ends_before_a_group(history: History, stored: Sequence[int]) -> bool:
    """Whether a crash came between the files of a commit group and its lines.

    Until the lines are written, nothing is pruned and metrics.jsonl gets none of the group's
    iterations. If either has happened, the journal itself has lost lines.
    """
    last = max(history.iterations, default=0)
    if last == 0 or last not in stored or history.status["status"] in ("finished", "stopped"):
        return False
    metrics_lines = sum(1 for _ in history.storage.lines(METRICS))
    return metrics_lines <= history.furthest and METRICS in history.storage.names()


def last_sound_iteration(history: History, trains_on: bool) -> tuple[int, list[str]]:
    """The iteration to go on from, or -1 to start over, and the damage in later checkpoints.

    A run that has ended and does not train on needs only its weights. Going back writes over
    later checkpoints, so it is refused if one of them holds the intact weights of a result.
    """
    if not history.iterations:
        return -1, []
    storage = history.storage
    last = max(history.iterations)
    results = history.results
    findings: list[str] = []
    for iteration in sorted({*stored_iterations(storage), last}, reverse=True):
        progress = history.progress(iteration)
        if not progress:
            continue
        checkpoint = progress.checkpoint
        needed = checkpoint.files
        if iteration == last and iteration in results and not trains_on:
            needed = checkpoint.weights.parts
        damage = first_damage(storage, *needed)
        if not damage:
            return iteration, findings
        is_pinned_result = iteration in results and iteration not in history.unpinned
        if is_pinned_result and not first_damage(storage, checkpoint.weights):
            raise _would_lose_result(history, checkpoint, damage)
        if iteration > 0 or last == 0:  # Pruning leaves only the weights of the first.
            findings.append(damage)
    return -1, findings


def _would_lose_result(history: History, checkpoint: Checkpoint, damage: str) -> InputError:
    root = history.storage.root
    return InputError(
        f"{damage}, so the run cannot go on from iteration {checkpoint.iteration}. Going back "
        "further would write over the weights that it finished with there. Nothing was changed. "
        f"Restore the file, or give another --run-dir and --from {root / checkpoint.weights.path}. "
        f"To have that checkpoint made again, run: rllib-lite unpin {root} {checkpoint.iteration}"
    )


def damaged_batches(history: History, iterations: range, trusted_until: int) -> list[DamagedBatch]:
    """The batches of `iterations` that are missing or altered, in order.

    So that resuming stays quick, a batch up to `trusted_until` is read only if its size or its
    time has changed.
    """
    storage = history.storage
    stats = storage.stats(ROLLOUTS)
    suspects = []
    for iteration in iterations:
        entry = history.iterations[iteration]
        written_at: float = entry.get("written") or entry["time"]
        for round, batch in enumerate(entry["progress"]["batches"]):
            size, changed_at = stats.get(batch["path"], (-1, 0))
            is_untouched = changed_at <= max(written_at, history.checked_at)
            if iteration > trusted_until or size != batch["size"] or not is_untouched:
                suspects.append((iteration, round, File(**batch)))
    damages = storage.each(storage.damage, [file for _, _, file in suspects])
    damaged = []
    for (iteration, round, file), damage in zip(suspects, damages, strict=True):
        if damage:
            damaged.append(DamagedBatch(iteration, round, file, damage))
    return damaged


def with_its_checkpoint(history: History, batch: DamagedBatch) -> DamagedBatch:
    """`batch`, with the checkpoint that can collect it again, if there is one."""
    previous = history.progress(batch.iteration - 1)
    if not previous:
        return batch
    checkpoint = previous.checkpoint.for_collectors()
    if any(history.storage.damage(file) for file in checkpoint.files):
        return batch
    return batch._replace(collected_from=checkpoint)
