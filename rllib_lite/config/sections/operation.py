"""The `learner`, `storage` and `faults` sections of a config.

All of their settings are operating ones: they may change when a run is resumed.
"""

from typing import Literal

from pydantic import Field

from rllib_lite.config.section import Section, WorkerCount


class LearnerConfig(Section):
    """The `learner` section: the processes and devices that compute updates."""

    workers: WorkerCount = "auto"
    """The number of learners on Ray, which divide each minibatch among them. auto is one, which
    runs where the collectors do. 0 trains in the flow's own process."""
    sharding: Literal["none", "fsdp"] = "none"
    """fsdp divides a language model's weights, gradients and optimiser among the learners. On GPUs
    they then compute in bfloat16."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device to train on. auto takes a GPU for each learner if the cluster has enough, else the
    CPU."""
    gpu_gib: float = Field(79, gt=0)
    """The memory of one GPU in GiB, which `--dry-run` compares its estimate with. The default is
    that of an 80 GB card."""
    bf16: bool = False
    """Run the network under bfloat16 autocast while training."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most steps in one forward pass. Accumulating gradients saves memory, and the update stays
    the same."""
    threads: int | None = Field(None, ge=1, le=1024)
    """CPU threads per learner. By default its share of the cores that the run began on, at most
    8, or one for very small updates."""
    fast_path: bool = True
    """Use compiled kernels, CUDA graphs and shared prefixes where they apply. false computes
    everything in plain torch, where a debugger reaches."""

    @property
    def learners(self) -> int:
        """Among how many learners `workers` divides a minibatch."""
        return 1 if self.workers == "auto" else max(self.workers, 1)

    @property
    def is_sharded(self) -> bool:
        """Whether each learner holds only a part of the model. A single one holds all of it."""
        return self.sharding == "fsdp" and self.learners > 1


class StorageConfig(Section):
    """The `storage` section: what the run directory keeps."""

    keep_checkpoints: int = Field(3, ge=1)
    """How many of the latest checkpoints to keep. Pinned ones are kept as well."""
    keep_rollouts: int | None = Field(None, ge=1)
    """Keep the batches of only this many latest iterations. null keeps all."""
    checkpoint_share: float = Field(0.1, gt=0, le=1)
    """The most of a run's time that writing a large optimiser state may take. When it is not
    written, a new learner rebuilds it from the stored batches. 1 writes it in every iteration."""
    compression: Literal["auto", "zstd", "none"] = "auto"
    """How stored batches are compressed. auto compresses those in which an observation has 1,024
    values or more, such as images."""


class FaultsConfig(Section):
    """The `faults` section: the retries and deadlines of stages."""

    retries: int = Field(4, ge=0, le=50)
    """How often a failed stage is tried again."""
    backoff_seconds: float = Field(0.5, ge=0)
    """The wait before the first retry. It doubles each time, up to a minute."""
    provision_seconds: float = Field(600, gt=0)
    """Deadline for the cluster and its workers to start."""
    collect_seconds: float = Field(1800, gt=0)
    """Deadline for one collection. Past it the workers count as frozen and are replaced."""
    train_seconds: float = Field(1800, gt=0)
    """Deadline for one filtering or one iteration's updates."""
    evaluate_seconds: float = Field(1800, gt=0)
    """Deadline for one worker to play one chunk of an evaluation."""
