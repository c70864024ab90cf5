"""A RayCluster that the run creates on Kubernetes, and deletes at its end."""

import contextlib
import hashlib
import json
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_lite.cluster.attached import AttachedRay
from rllib_lite.config.schema import KubeRayConfig
from rllib_lite.config.yaml_text import read_yaml
from rllib_lite.errors import ClusterError, InputError

_SPEC_DIGEST = "rllib-lite/spec-digest"
_REQUEST_SECONDS = 20
_POLL_SECONDS = 0.5


def cluster_name(run_dir: Path) -> str:
    """The same for one run directory, and short enough for the names that KubeRay derives."""
    readable = re.sub(r"[^a-z0-9]+", "-", run_dir.name.lower())[:20].strip("-") or "run"
    return f"rl-{readable}-{hashlib.sha256(bytes(run_dir.resolve())).hexdigest()[:10]}"


def manifest(config: KubeRayConfig, run_dir: Path, cpus: int, gpus: int) -> dict[str, Any]:
    """The template, filled in. The CPUs and GPUs are shared out over the nodes, rounding up."""
    if not run_dir.is_relative_to(config.mount_path):
        raise InputError(
            f"the run directory {run_dir} is outside cluster.kuberay.mount_path, "
            f"{config.mount_path}, so the workers would not see it; give a --run-dir inside"
        )
    path = Path(config.template or Path(__file__).with_name("raycluster.yaml"))
    body = read_yaml(path)
    try:
        groups = body["spec"]["workerGroupSpecs"]
        for group in (body["spec"]["headGroupSpec"], *groups):
            _fill_pod(group["template"]["spec"], config)
        groups[0].update(replicas=config.nodes, minReplicas=config.nodes, maxReplicas=config.nodes)
        resources = groups[0]["template"]["spec"]["containers"][0].setdefault("resources", {})
        for name, total in (("cpu", cpus), ("nvidia.com/gpu", gpus)):
            for side in ("limits", "requests") if total else ():
                resources.setdefault(side, {})[name] = str(math.ceil(total / config.nodes))
        metadata = body.setdefault("metadata", {})
        metadata["name"] = cluster_name(run_dir)
        metadata.setdefault("labels", {})["app.kubernetes.io/managed-by"] = "rllib-lite"
        digest = hashlib.sha256(json.dumps(body["spec"], sort_keys=True).encode()).hexdigest()
        metadata.setdefault("annotations", {})[_SPEC_DIGEST] = digest
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a RayCluster with a head and a worker group ({error!r}); "
            "start from infra/raycluster.yaml"
        ) from None
    return body


def _fill_pod(pod: dict[str, Any], config: KubeRayConfig) -> None:
    for container in pod["containers"]:
        container["image"] = container.get("image") or config.image
        for mount in container.get("volumeMounts", ()):
            if mount["name"] == "runs":
                mount["mountPath"] = config.mount_path
    for volume in pod.get("volumes", ()):
        if volume["name"] == "runs" and "persistentVolumeClaim" in volume:
            volume["persistentVolumeClaim"]["claimName"] = config.volume_claim


class KubeRay:
    def __init__(self, config: KubeRayConfig, body: dict[str, Any], timeout: float) -> None:
        self._config, self._body, self._timeout = config, body, timeout
        self._name = body["metadata"]["name"]
        self._api = _custom_objects(config)
        self._attached: AttachedRay | None = None
        self._exists = False

    def connect(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not (address := _client_address(found := self._ensure())):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"RayCluster {self._name} was not ready after {self._timeout:g} s "
                    f"({_waiting_for(found)}). See `kubectl -n {self._config.namespace} describe "
                    f"raycluster {self._name}`, or raise faults.provision_seconds"
                )
            time.sleep(_POLL_SECONDS)
        self._detach()  # The head may be a new pod, even at the same address.
        self._attached = AttachedRay(address)
        try:
            self._attached.connect()
        except InputError as error:
            raise ClusterError(
                f"RayCluster {self._name} is ready, but cannot attach to Ray at {address}: "
                f"{str(error.__cause__).strip()}. The flow must run "
                "where it reaches the cluster's pods"
            ) from None

    def release(self) -> None:
        self._detach()
        if self._exists:
            self._request("delete", self._name)
            self._exists = False

    def _detach(self) -> None:
        attached, self._attached = self._attached, None
        if attached:
            attached.release()

    def _ensure(self) -> dict[str, Any]:
        """The run's cluster, which a killed process may have left. Empty while it is replaced."""
        found = self._request("get", self._name) or self._request("create", self._body)
        self._exists = True
        metadata, wanted = found["metadata"], self._body["metadata"]["annotations"][_SPEC_DIGEST]
        if metadata.get("deletionTimestamp"):
            return {}
        if metadata.get("annotations", {}).get(_SPEC_DIGEST) != wanted:
            self._request("delete", self._name)
            return {}
        return found

    def _request(self, verb: str, subject: Any) -> Any:
        from kubernetes.client import ApiException

        call = getattr(self._api, f"{verb}_namespaced_custom_object")
        where = ("ray.io", "v1", self._config.namespace, "rayclusters")
        doing = f"{verb} RayCluster {self._name} in the namespace {self._config.namespace}"
        try:
            return call(*where, subject, _request_timeout=_REQUEST_SECONDS)
        except ApiException as error:
            if error.status == 404 and verb != "create":
                return None
            said = error.reason
            with contextlib.suppress(ValueError, KeyError, TypeError):
                said = json.loads(error.body)["message"]
            hint = " Does it exist, and is KubeRay installed?" if error.status == 404 else ""
            kind = InputError if error.status in (400, 401, 403, 404, 422) else ClusterError
            raise kind(f"Kubernetes refused to {doing}: {said}.{hint}") from None
        except Exception as error:
            raise ClusterError(f"Kubernetes could not be reached to {doing}: {error}") from None


def _custom_objects(config: KubeRayConfig) -> Any:
    try:
        import kubernetes
    except ImportError:
        raise InputError(
            "cluster.kuberay needs the Kubernetes client; install rllib-lite's `kubernetes` extra"
        ) from None
    settings = kubernetes.client.Configuration()
    try:
        kubernetes.config.load_kube_config(None, config.context, settings, persist_config=False)
    except kubernetes.config.ConfigException as error:
        try:
            if config.context:
                raise
            kubernetes.config.load_incluster_config(settings)
        except kubernetes.config.ConfigException:
            raise InputError(
                f"cluster.kuberay found no Kubernetes credentials ({error}); set KUBECONFIG, or "
                "run in a pod with a service account"
            ) from None
    return kubernetes.client.CustomObjectsApi(kubernetes.client.ApiClient(settings))


def _conditions(cluster: dict[str, Any]) -> Iterator[dict[str, str]]:
    yield from cluster.get("status", {}).get("conditions", ())


def _client_address(cluster: dict[str, Any]) -> str | None:
    status = cluster.get("status", {})
    true = {
        condition["type"] for condition in _conditions(cluster) if condition["status"] == "True"
    }
    # Operators from before conditions were introduced give a state alone.
    ready = (
        {"RayClusterProvisioned", "HeadPodReady"} <= true
        if true
        else status.get("state") == "ready"
    )
    host, port = status.get("head", {}).get("serviceIP"), status.get("endpoints", {}).get("client")
    if not (ready and host):
        return None
    return f"ray://{f'[{host}]' if ':' in host else host}:{port or 10001}"


def _waiting_for(cluster: dict[str, Any]) -> str:
    messages = [
        condition["message"] for condition in _conditions(cluster) if condition.get("message")
    ]
    return "; ".join(messages) or "the operator has reported nothing"
