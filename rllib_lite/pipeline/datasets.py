"""Copies a config's data into the run directory, where every node can read any of it.

The data is the problems for training and evaluation, and any offline logs. When a run is resumed,
this file also checks that the user's data is still what the run began with.
"""

import contextlib
import logging
from operator import attrgetter
from pathlib import Path

import numpy as np

from rllib_lite.base.seeds import is_held_out
from rllib_lite.base.spaces import Spaces
from rllib_lite.config import Config
from rllib_lite.errors import InputError, harmless
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.pipeline.identity import data_sets_of
from rllib_lite.pipeline.sources import source_for
from rllib_lite.problems.overlap import overlap
from rllib_lite.problems.table import ProblemTable, TableWriter
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import PROBLEMS
from rllib_lite.storage.records import ProblemSet, RunData
from rllib_lite.tables.data_set import DataSet, MissingDataError
from rllib_lite.tables.reading import Reading
from rllib_lite.workers.agents import agent_for

_log = logging.getLogger(__name__)
_MOST_NAMED = 5
"""The most problem ids that a warning lists."""


def prepare_data(
    storage: Storage,
    config: Config,
    spaces: Spaces | None,
    stored: RunData | None,
    columns: PolicyColumns | None = None,
) -> RunData:
    """Return the run's data, after copying it into `storage` unless a sound copy is there.

    Args:
        storage: The run directory.
        config: The settings that name the data.
        spaces: The observation and action spaces that offline data must fit, if known.
        stored: The data of a run that has begun. Different data is refused.
        columns: The columns of a table that a new run's starting weights take.
    """
    if stored and stored_data_is_usable(storage, config, stored):
        return stored
    data = _import_all(storage, config)
    if stored:
        columns = stored.columns
    logs, read_columns = source_for(config).store_logs(storage, spaces, columns)
    run_columns = stored.columns if stored else read_columns
    return data.model_copy(update={"logs": logs, "columns": run_columns})


def data_digests(config: Config) -> dict[str, str]:
    """The digests of the user's data, by the setting that names it."""
    digests = {key: data_set.digest() for key, data_set in data_sets_of(config).items()}
    return digests | source_for(config).digests() | agent_for(config).checks.digests()


def stored_data_is_usable(storage: Storage, config: Config, stored: RunData) -> bool:
    """Whether the run's `stored` copy of its data can be used, or must be made again.

    Raises `InputError` if the user's data differs from what the run began with.
    """
    damage_by_file = [storage.damage(file) for file in stored.files]
    damaged = [damage for damage in damage_by_file if damage]
    try:
        digests = data_digests(config)
    except MissingDataError as error:
        if damaged:
            raise
        _log.warning("%s The run goes on with its own copy.", error)
        return True
    for key, digest in digests.items():
        if digest != stored.digests.get(key):
            name = attrgetter(key)(config)
            raise InputError(
                f"{storage.root} holds a run with other data: {key}, {name}, has changed. "
                "To continue it, give the data that it began with. To train on the new data from "
                f"its weights, give another --run-dir and --from {storage.root}"
            )
    if damaged:
        _log.warning("%s. Reading the data again.", damaged[0])
    return not damaged


def training_table(storage: Storage, data: RunData) -> ProblemTable | None:
    """Open the run's training problems, if it has any."""
    return ProblemTable(storage.fetch(data.training.file)) if data.training else None


def _import_all(storage: Storage, config: Config) -> RunData:
    """Copy the training and evaluation problems, and warn if evaluation would be too easy."""
    data_sets = data_sets_of(config)
    digests = data_digests(config)
    training_name = f"{PROBLEMS}/training.arrow"
    evaluation_name = f"{PROBLEMS}/evaluation.arrow"
    training = None
    evaluation = None
    if "env.problems" in data_sets:
        problems = data_sets["env.problems"]
        share = config.evaluation.holdout_of(lambda: _count(problems))
        if share:
            training, evaluation = import_problems(
                storage, problems, training_name, evaluation_name, share=share
            )
        else:
            (training,) = import_problems(storage, problems, training_name)
    if "evaluation.problems" in data_sets:
        (evaluation,) = import_problems(storage, data_sets["evaluation.problems"], evaluation_name)
    if training and not evaluation:
        _log.warning(
            "Evaluation plays the problems that are trained on. For an honest score, set "
            "evaluation.holdout=0.2 or evaluation.problems."
        )
    if training and evaluation:
        warn_of_overlap(storage.fetch(training.file), storage.fetch(evaluation.file))
    return RunData(digests=digests, training=training, evaluation=evaluation or training)


def _count(data_set: DataSet) -> int:
    return sum(len(piece) for piece in Reading(data_set))


def import_problems(
    storage: Storage, data_set: DataSet, *names: str, share: float = 0
) -> list[ProblemSet]:
    """Copy `data_set` to the first of `names`, and the held-out `share` of it to the second."""
    reading = Reading(data_set)
    with contextlib.ExitStack() as drafts:
        writers = [TableWriter(drafts.enter_context(storage.draft(name))) for name in names]
        with contextlib.ExitStack() as writing:
            for writer in writers:
                writing.callback(writer.close)
            for piece in reading:
                if share:
                    ids = piece["problem_id"].to_pylist()
                    held_out = np.array([is_held_out(problem_id, share) for problem_id in ids])
                    writers[1].add(piece.filter(held_out))
                    piece = piece.filter(~held_out)
                writers[0].add(piece)
        counts = [writer.count for writer in writers]
        if not all(counts):
            raise InputError(
                f"evaluation.holdout is {share:g}, which leaves {counts[0]} problems of "
                f"{data_set.name} for training and {counts[1]} for evaluation; give another share, "
                "more problems, or evaluation.problems"
            )
        return [
            ProblemSet(
                file=storage.write(name, writer.path.replace),
                count=writer.count,
                integer_ids=reading.integer_ids,
            )
            for name, writer in zip(names, writers, strict=True)
        ]


def problem_counts(config: Config, data: RunData) -> dict[str, int]:
    """How many problems each setting's data set holds."""
    training = data.training.count if data.training else 0
    evaluation = data.evaluation.count if data.evaluation else 0
    is_split = data.evaluation != data.training and not config.evaluation.problems
    counts = {
        "env.problems": training + evaluation if is_split else training,
        "evaluation.problems": evaluation,
    }
    return {key: counts[key] for key in data.digests if key in counts}


def warn_of_overlap(training: Path, held_out: Path) -> None:
    """Warn if held-out problems also occur in training. The paths are of problem tables."""
    table = ProblemTable(held_out)
    shared_ids = overlap(ProblemTable(training), table)
    if not shared_ids:
        return
    listed_ids = ", ".join(f"{problem_id:.40}" for problem_id in shared_ids[:_MOST_NAMED])
    _log.warning(
        "%d of the %d held-out problems also occur in training, so the score on them is too "
        "high. Their ids: %s%s.",
        len(shared_ids),
        len(table),
        harmless(listed_ids),
        " and more" if len(shared_ids) > _MOST_NAMED else "",
    )
