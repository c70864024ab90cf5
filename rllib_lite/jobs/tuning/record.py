"""search.json, the file that holds all that a search has proposed and found.

It is replaced whole at each change. docs/formats.md describes it.
"""

import json
from typing import Any, Literal

from pydantic import BaseModel

from rllib_lite.errors import InputError
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import SEARCH

VERSION = 1


class Trial(BaseModel):
    """One combination of values, trained with the config's own seed."""

    number: int
    """The place in the search. Trial 0 has the user's own settings."""
    values: dict[str, Any]
    """The value of each setting in the space."""
    folder: str
    """The name of the run directory, inside the tune folder."""
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    rung_scores: dict[int, float | None] = {}
    """The score at each rung that the trial has reached, or None if an evaluation gave none."""
    score: float | None = None
    """The final score, or that at the rung where the trial was stopped."""
    reason: str | None = None
    """Why it has failed, was stopped, or has no score."""
    iteration: int = 0
    env_steps: int = 0
    seconds: float = 0

    @property
    def has_ended(self) -> bool:
        """Whether it has finished, was stopped or has failed."""
        return self.status != "running"

    def standing(self, sign: int) -> tuple[bool, int, float]:
        """A sort key in which higher is better: how far it came, then its score times `sign`."""
        if self.score is None:
            return False, -1, 0
        is_finished = self.status == "finished"
        return is_finished, 0 if is_finished else max(self.rung_scores), sign * self.score


class SearchRecord(BaseModel):
    """The contents of search.json."""

    format: Literal["search"] = "search"
    version: int = VERSION
    config: dict[str, Any]
    """The user's own settings."""
    unset: list[str]
    """The keys in `config` that the user left unset."""
    data: dict[str, str]
    """The digest of each data set, by the setting that names it."""
    space: dict[str, str]
    """Each setting's range, as text."""
    trials: list[Trial] = []
    seconds: float = 0
    """How long the trials have taken, over all attempts."""
    time_limit_reached: float = 0
    """The highest time limit, in minutes, that has ended the trials."""
    has_given_up: bool = False
    """Whether it has ended with an error, since none of its trials could be scored."""
    failed_runs: dict[str, str] = {}
    """Why runs of the confirmation have failed, by their folders."""

    def write(self, storage: Storage) -> None:
        """Replace search.json in `storage`, and wait until it is durable."""
        storage.write(SEARCH, json.dumps(self.model_dump(), indent=1).encode())


def read_record(storage: Storage) -> SearchRecord | None:
    """Read search.json in `storage`. None if there is none."""
    path = storage.root / SEARCH
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        version = stored["version"]
        if version <= VERSION:
            return SearchRecord(**stored)
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(
            f"{path} is not the record of a search, or is damaged; restore it, or give another "
            "--tune-dir"
        ) from None
    raise InputError(
        f"{path} has format version {version}, and this rllib-lite reads up to {VERSION}; "
        "upgrade rllib-lite"
    )
