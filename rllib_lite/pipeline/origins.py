"""Finds the weights that a new run starts from, which `--from` names.

That place is the run's origin. It is a run directory, which stands for its last weights, or a
checkpoint's folder, or a weights file.
"""

import contextlib

from rllib_lite.errors import Error
from rllib_lite.storage.history import History
from rllib_lite.storage.named_weights import weights_at
from rllib_lite.storage.places import Place, followed, place
from rllib_lite.storage.state_files import PolicySpec, digest_of_copy, read_policy_spec


def starting_spec(history: History, origin: Place | None) -> PolicySpec | None:
    """Return the policy spec of the weights that a run which has not begun is to start from.

    Those are the weights of `origin`, or else any that an earlier attempt copied into the run of
    `history` and did not refuse.
    """
    if origin:
        storage, file = weights_at(origin)
        return read_policy_spec(storage.fetch(file))
    if history.inputs.start and not history.status.get("start_refused"):
        return read_policy_spec(history.storage.fetch(history.inputs.start))
    return None


def has_start_of(history: History, origin: Place) -> bool | None:
    """Whether the run began with the weights that `origin` has now. None if it has none."""
    with contextlib.suppress(Error):
        start = history.inputs.start
        if not start:
            return False
        storage, weights = weights_at(origin)
        if start.digest == weights.digest:
            return True
        # Redacting may have made the run's copy differ from the file.
        return start.digest == digest_of_copy(storage, weights)
    return None


def is_origin(history: History, origin: Place) -> bool:
    """Whether the run started from `origin`, which may have been moved or copied since."""
    if not history.inputs.origin:
        return False
    recorded = place(history.inputs.origin)
    requested = followed(origin).resolve()
    has_moved = recorded.name == requested.name and not recorded.exists()
    return recorded == requested or has_moved or bool(has_start_of(history, requested))
