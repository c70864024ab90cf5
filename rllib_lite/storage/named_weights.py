"""Finding the weights at a place that a user names, as `--from` and `evaluation.baseline` do."""

from rllib_lite.storage import Storage, file_at
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import WEIGHTS
from rllib_lite.storage.places import Place
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import with_shards


def weights_at(origin: Place) -> tuple[Storage, File]:
    """The weights file that `origin` stands for, with the storage that holds it.

    It is a run directory, which stands for its last weights, a checkpoint's folder, or the file.
    """
    for path in (origin, origin / WEIGHTS):
        if path.is_file():
            storage, weights = file_at(path)
            return storage, with_shards(storage, weights)
    history = History.of(origin)
    return history.storage, history.checkpoint().weights
