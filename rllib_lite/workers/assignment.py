"""What a collector or a learner is given when it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.storage import Storage
from rllib_lite.storage.records import Resolved
from rllib_lite.user_code.named_files import NamedPath


@dataclass(frozen=True)
class Assignment:
    config: Config
    storage: Storage
    factory: EnvFactory
    may_use_gpu: bool
    key: str
    """A secret by which the learners know each other."""
    resolved: Resolved
    """What the run's earlier workers resolved, to be used again where that is possible."""
    watched: Sequence[NamedPath] = ()
    """The paths among the user's arguments. The run records which of them its code writes to."""
