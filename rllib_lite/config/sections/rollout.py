"""The `rollout` section of a config: how much experience an iteration collects, and how."""

from typing import Literal

from pydantic import Field

from rllib_lite.config.kinds import Operating
from rllib_lite.config.section import Section, WorkerCount

DEFAULT_GROUPS = 8
DEFAULT_GROUP_SIZE = 8
"""A round's default size, which a language run needs before its settings are validated."""

LONGEST_EPISODE = 10_000
"""Where an episode that is played to its end is cut off, if nothing else limits it."""


class RolloutConfig(Section):
    """The `rollout` section. A round is one collection, and a filter may ask for several."""

    mode: Literal["steps", "groups"] = "steps"
    """Collect a fixed number of steps, or groups of whole episodes that share a reset seed."""
    workers: Operating[WorkerCount] = "auto"
    """The number of collectors on Ray. auto takes as many as shorten the run, and no Ray for a
    cheap environment. 0 collects in the flow's own process, where a debugger reaches."""
    gpus: Operating[Literal["shared", "own"]] = "shared"
    """Whether a language model generates on the learners' GPUs, in turns with them, or on GPUs of
    its own: one for each collector or vLLM server."""
    envs: int = Field(8, ge=1)
    """The number of parallel environments, over all collectors together."""
    steps: int = Field(128, ge=1)
    """Steps per environment and iteration, in steps mode."""
    groups: int = Field(DEFAULT_GROUPS, ge=1)
    """Groups per round, in groups mode."""
    group_size: int = Field(DEFAULT_GROUP_SIZE, ge=1)
    """Episodes per group, in groups mode."""
    overlap: bool = False
    """Collect the next batch while the present one is trained on, with weights that are one version
    behind."""

    @property
    def most_collectors(self) -> int:
        """How many collectors can be kept busy. Each needs an environment, and a whole group."""
        return min(self.envs, self.groups) if self.mode == "groups" else self.envs

    @property
    def collectors(self) -> int:
        """Among how many collectors `workers` shares out a round. auto counts as one."""
        if self.workers == "auto":
            return 1
        return min(max(self.workers, 1), self.most_collectors)

    @property
    def server_gpu_share(self) -> float:
        """How much of its GPU a vLLM server should take. A learner may need the rest."""
        return 0.4 if self.gpus == "shared" else 0.92

    def policy_version(self, iteration: int) -> int:
        """The checkpoint whose weights collect the batch of `iteration`."""
        lag = 2 if self.overlap else 1
        return max(iteration - lag, 0)
