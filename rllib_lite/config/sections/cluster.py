"""The settings of the Ray cluster that a run uses."""

from typing import Self

from pydantic import Field, JsonValue, model_validator

from rllib_lite.config.section import Section, Texts


class KubeRayConfig(Section):
    image: str = Field(min_length=1)
    """An image with this Python, Ray and rllib-lite, and with the environment."""
    volume_claim: str | None = Field(None, min_length=1)
    """A ReadWriteMany PersistentVolumeClaim that holds the run directory, unless a bucket does."""
    mount_path: str = "/runs"
    """Where the flow's own machine, and so every node, mounts that volume."""
    nodes: int = Field(1, ge=1)
    """Worker pods. `cluster.cpus` and `cluster.gpus` are shared out over them."""
    memory: str | None = Field(None, pattern=r"^\d+(\.\d+)?[MGT]i?$")
    """Of each worker pod, such as 16Gi. By default the template's."""
    node_selector: dict[str, str] = Field({})
    """Labels that the pods' nodes must have."""
    tolerations: tuple[dict[str, JsonValue], ...] = ()
    """The pods' tolerations, as Kubernetes writes them."""
    service_account: str | None = None
    """That of the pods."""
    secrets: Texts = ()
    """Names of Secrets whose keys become the pods' variables, such as the `AWS_*` ones."""
    image_pull_secrets: Texts = ()
    """Names of Secrets for the image's registry."""
    token_auth: bool = True
    """Have the operator put the cluster behind a token. Needs KubeRay 1.5.1 or later. Without
    one, anyone who reaches the head can run code there."""
    namespace: str = "default"
    """Where the RayCluster is created."""
    context: str | None = None
    """A context of the kubeconfig. By default the current one, or the pod's service account."""
    template: str | None = None
    """A RayCluster manifest to use instead of infra/raycluster.yaml."""


class ClusterConfig(Section):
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
