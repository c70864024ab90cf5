"""What a collector or a learner is given when it starts. It is pickled for a Ray worker."""

from collections.abc import Sequence
from dataclasses import dataclass

from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.storage import Storage
from rllib_lite.storage.records import Resolved
from rllib_lite.user_code.named_files import NamedPath


@dataclass(frozen=True)
class Assignment:
    """Everything that a role needs to know of its run. All ranks of both roles get the same one."""

    config: Config
    storage: Storage
    factory: EnvFactory
    may_use_gpu: bool
    key: str
    """A secret by which the learners know each other."""
    resolved: Resolved
    """What the run's earlier workers chose, such as thread counts, to be reused where possible."""
    watched: Sequence[NamedPath] = ()
    """The paths among the user's arguments. The run records which of them its code writes to."""
    has_single_env: bool = False
    """Whether the settings give each collector one environment. There may be no room for two."""
