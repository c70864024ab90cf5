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
    def __init__(self, store: RunStore, identity: str) -> None:
        self._store, self._identity, self.storage = store, identity, store.storage
        self.waits_for_disk = True
        """If not, a stage's files are flushed while the next stage works."""

    def key(self, stage: str, inputs: Sequence[File], *more: object) -> str:
        """`more` is whatever else the result depends on, as JSON values."""
        digests = [file.digest for file in inputs]
        return f"{stage}-{fingerprint(self._identity, digests, more)[:32]}"

    def recorded(self, kind: type[R], key: str) -> R | None:
        """The result of the stage that finished under `key`, whatever became of its files."""
        return self._store.recorded(kind, key)

    def once(self, kind: type[R], key: str, iteration: int, make: Callable[[], R]) -> R:
        """The result under `key`, which `make` is called for unless it is there and intact."""
        stage = key.partition("-")[0]
        if before := self.recorded(kind, key):
            if not (damage := next(filter(None, map(self.storage.damage, before.files)), None)):
                return before
            if iteration > self._store.remade_until:
                _log.warning("%s. Running %s again.", damage, stage)
        started = time.perf_counter()
        result = make().model_copy(update={"key": key, "seconds": time.perf_counter() - started})
        self._store.record(stage, iteration, result, wait=self.waits_for_disk)
        return result
