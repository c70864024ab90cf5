"""The `cluster` section of a config: which Ray cluster a run uses.

A run attaches to a running cluster, creates one on Kubernetes, or by default starts its own.
"""

from typing import Self

from pydantic import Field, JsonValue, model_validator

from rllib_lite.config.section import Section, Texts


class KubeRayConfig(Section):
    """The `cluster.kuberay` section: a Ray cluster that the run creates on Kubernetes."""

    image: str = Field(min_length=1)
    """An image with this Python, Ray and rllib-lite, and with the environment."""
    volume_claim: str | None = Field(None, min_length=1)
    """A ReadWriteMany PersistentVolumeClaim that holds the run directory, unless a bucket does."""
    mount_path: str = "/runs"
    """Where the flow's own machine, and so every node, mounts the volume of `volume_claim`."""
    nodes: int = Field(1, ge=1)
    """The number of worker pods. `cluster.cpus` and `cluster.gpus` are divided among them."""
    memory: str | None = Field(None, pattern=r"^\d+(\.\d+)?[MGT]i?$")
    """The memory of each worker pod, such as 16Gi. By default the template's."""
    node_selector: dict[str, str] = Field({})
    """Labels that the pods' nodes must have."""
    tolerations: tuple[dict[str, JsonValue], ...] = ()
    """The pods' tolerations, as Kubernetes writes them."""
    service_account: str | None = None
    """The service account that the pods run as."""
    secrets: Texts = ()
    """Names of Secrets whose keys become environment variables of the pods, such as the `AWS_*`
    ones."""
    image_pull_secrets: Texts = ()
    """Names of Secrets for the image's registry."""
    token_auth: bool = True
    """Have the operator put the cluster behind a token. Needs KubeRay 1.5.1 or later. Without
    one, anyone who reaches the head can run code there."""
    namespace: str = "default"
    """The namespace in which the RayCluster is created."""
    context: str | None = None
    """A context of the kubeconfig. By default the current one, or the pod's service account."""
    template: str | None = None
    """A RayCluster manifest to use instead of infra/raycluster.yaml."""


class ClusterConfig(Section):
    """The `cluster` section. With neither `address` nor `kuberay`, Ray runs on this machine."""

    address: str | None = Field(None, min_length=1)
    """A running Ray to attach to: host:port, auto, or ray://host:port."""
    cpus: int | None = Field(None, ge=1, le=100_000)
    """CPUs of a cluster that the run starts itself. By default enough for its workers."""
    gpus: int | None = Field(None, ge=0)
    """GPUs of a cluster that the run starts itself. By default those that an embedded Ray
    finds; on KubeRay, one for each learner if `learner.device` is cuda."""
    kuberay: KubeRayConfig | None = None
    """Create the cluster on Kubernetes."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.address and self.kuberay:
            raise ValueError("cluster.address and cluster.kuberay are both set; leave one out")
        return self
