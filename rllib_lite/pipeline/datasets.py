"""Bringing a config's problems into the run directory, where every node can read any of them."""

import contextlib
import logging

import numpy as np

from rllib_lite.config import Config
from rllib_lite.errors import InputError
from rllib_lite.pipeline.identity import data_sets_of
from rllib_lite.problems.data_set import DataSet, MissingDataError
from rllib_lite.problems.reading import Reading
from rllib_lite.problems.table import TableWriter
from rllib_lite.seeds import is_held_out
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import PROBLEMS
from rllib_lite.storage.records import ProblemSet, RunData

_log = logging.getLogger(__name__)


def prepare_data(storage: Storage, config: Config, kept: RunData | None) -> RunData:
    """The run's problems. `kept` is what a run that has begun was given: it must stay the same."""
    damaged = [*filter(None, map(storage.damage, kept.files))] if kept else []
    try:
        data_sets = data_sets_of(config)
    except MissingDataError as error:
        if kept is None or damaged:
            raise
        _log.warning("%s The run goes on with its own copy.", error)
        return kept
    digests = {key: data_set.digest() for key, data_set in data_sets.items()}
    if kept is None:
        return _import_all(storage, config, data_sets, digests)
    if changed := [key for key in digests if digests[key] != kept.digests.get(key)]:
        raise InputError(
            f"{storage.root} holds a run with other data: {changed[0]}, "
            f"{data_sets[changed[0]].name}, has changed. To continue it, give the data that it "
            "began with. To train on the new data from its weights, give another --run-dir and "
            f"--from {storage.root}"
        )
    if not damaged:
        return kept
    _log.warning("%s. Reading the problems again.", damaged[0])
    return _import_all(storage, config, data_sets, digests)


def _import_all(
    storage: Storage, config: Config, data_sets: dict[str, DataSet], digests: dict[str, str]
) -> RunData:
    training = evaluation = None
    names = f"{PROBLEMS}/training.arrow", f"{PROBLEMS}/evaluation.arrow"
    if share := config.evaluation.holdout:
        training, evaluation = import_problems(
            storage, data_sets["env.problems"], *names, share=share
        )
    elif "env.problems" in data_sets:
        (training,) = import_problems(storage, data_sets["env.problems"], names[0])
    if "evaluation.problems" in data_sets:
        (evaluation,) = import_problems(storage, data_sets["evaluation.problems"], names[1])
    if training and not evaluation:
        _log.warning(
            "Evaluation plays the problems that are trained on. For an honest score, set "
            "evaluation.holdout or evaluation.problems."
        )
    return RunData(digests=digests, training=training, evaluation=evaluation or training)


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
                    held_out = np.array([is_held_out(one, share) for one in ids])
                    writers[1].add(piece.filter(held_out))
                    piece = piece.filter(~held_out)
                writers[0].add(piece)
        if not all(counts := [writer.count for writer in writers]):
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


def count_problems(config: Config) -> dict[str, int]:
    """Read and check every row, and store none."""
    data_sets = data_sets_of(config)
    return {key: sum(map(len, Reading(data_set))) for key, data_set in data_sets.items()}
