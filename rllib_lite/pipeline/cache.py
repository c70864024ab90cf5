"""The stage cache, which is the run's journal.

A key is a digest of a stage's input files and of what the run computes. A result is used
again only if the journal has that key and the files that it names are intact.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.storage.records import File, Result
from rllib_lite.storage.store import RunStore

_log = logging.getLogger(__name__)
R = TypeVar("R", bound=Result)


class StageCache:
    """Looks up and records the results of a run's stages.

    `identity` is a digest of the run's settings, data and code. It enters every key.
    """

    def __init__(self, store: RunStore, identity: str) -> None:
        self._store = store
        self._identity = identity
        self.storage = store.storage
        self.waits_for_disk = True
        """Whether each stage waits until it is durable. If not, that is left to a later commit."""

    def key(self, stage: str, inputs: Sequence[File], *more: object) -> str:
        """Return the cache key of `stage` on the files `inputs`.

        `more` is whatever else the result depends on, as JSON values.
        """
        digests = [file.digest for file in inputs]
        return f"{stage}-{fingerprint(self._identity, digests, more)[:32]}"

    def recorded(self, kind: type[R], key: str) -> R | None:
        """The result of the stage that finished under `key`, whatever became of its files."""
        if self.waits_for_disk:
            # Workers that replace lost ones read the journal, so it must be up to date.
            self._store.write_waiting()
        return self._store.recorded(kind, key)

    def lookup(self, kind: type[R], key: str, iteration: int) -> R | None:
        """The result under `key`, or None if there is none or one of its files is damaged."""
        result = self.recorded(kind, key)
        if result is None:
            return None
        for file in result.files:
            damage = self.storage.damage(file)
            if damage:
                if iteration > self._store.remade_until:
                    _log.warning("%s. Running %s again.", damage, _stage_of(key))
                return None
        return result

    def record(self, key: str, iteration: int, result: R, started: float) -> R:
        """Write `result` to the journal, and return it with its key and duration filled in.

        `started` is the value of `time.perf_counter()` when the stage began its work.
        """
        seconds = time.perf_counter() - started
        result = result.model_copy(update={"key": key, "seconds": seconds})
        return self._store.record(_stage_of(key), iteration, result, wait=self.waits_for_disk)

    def once(self, kind: type[R], key: str, iteration: int, make: Callable[[], R]) -> R:
        """Return the cached result under `key`. On a miss, call `make` and record its result."""
        cached = self.lookup(kind, key, iteration)
        if cached is not None:
            return cached
        started = time.perf_counter()
        return self.record(key, iteration, make(), started)


def _stage_of(key: str) -> str:
    return key.partition("-")[0]
