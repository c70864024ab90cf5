"""A RayCluster that the run creates on Kubernetes, and deletes at its end."""

import base64
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rllib_lite.cluster.attached import AttachedRay
from rllib_lite.cluster.connecting import environment, forget_token, is_connected
from rllib_lite.cluster.manifests import NO_TOKEN, SPEC_DIGEST, has_operators_token, head_variables
from rllib_lite.cluster.nodes import node_count
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.config.sections.cluster import KubeRayConfig
from rllib_lite.errors import ClusterError, Error, InputError, LeaseLostError
from rllib_lite.errors.redaction import hide
from rllib_lite.user_code.modules import Code

_REQUEST_SECONDS = 20
_POLL_SECONDS = 0.5
_WITHOUT_TOKEN = (
    "upgrade KubeRay to 1.5.1 or later, or set cluster.kuberay.token_auth=false, with which anyone "
    "who reaches the head can run code there"
)


class KubeRay:
    def __init__(
        self,
        config: KubeRayConfig,
        body: dict[str, Any],
        timeout: float,
        code: Code,
        is_lost: Callable[[], bool],
        stop_flag: StopFlag,
    ) -> None:
        self._stop_flag = stop_flag
        self._config, self._body, self._timeout = config, body, timeout
        self._name, self._code, self._is_lost = body["metadata"]["name"], code, is_lost
        self._objects, self._core = _clients(config)
        self._connection = contextlib.ExitStack()
        self._exists = False

    def connect(self) -> None:
        """Waits for all pods. The operator is slow to notice a lost one, so Ray is asked too."""
        deadline = time.monotonic() + self._timeout
        while True:
            self._stop_flag.check()
            if address := _client_address(found := self._ensure(), self._config.nodes):
                # A connection that works stays, since other members of a sweep are using it.
                if not (is_connected() and node_count()):
                    self._attach(address, found)
                if node_count() > self._config.nodes:
                    return
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"RayCluster {self._name} was not ready after {self._timeout:g} s "
                    f"({_waiting_for(found)}). See `kubectl -n {self._config.namespace} describe "
                    f"raycluster {self._name}`, or raise faults.provision_seconds"
                )
            time.sleep(_POLL_SECONDS)

    def release(self) -> None:
        self._connection.close()
        is_ours = True
        with contextlib.suppress(Error):  # A store that is away is no reason to keep paying.
            is_ours = not (self._exists and self._is_lost())
        if self._exists and is_ours:
            self._request("delete", self._name)
        self._exists = False

    def _attach(self, address: str, cluster: dict[str, Any]) -> None:
        self._connection.close()
        if has_operators_token(spec := cluster["spec"]):
            variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token(spec)}
            self._connection.enter_context(environment(variables))
            forget_token()
        elif NO_TOKEN in head_variables(spec):
            self._connection.enter_context(environment({NO_TOKEN["name"]: NO_TOKEN["value"]}))
        attached = AttachedRay(address, self._code)
        self._connection.callback(attached.release)
        try:
            attached.connect()
        except InputError as error:
            raise ClusterError(
                f"RayCluster {self._name} is ready, but cannot attach to Ray at {address}: "
                f"{str(error.__cause__).strip()}. The flow must run "
                "where it reaches the cluster's pods"
            ) from None

    def _token(self, spec: dict[str, Any]) -> str:
        """The operator keeps it in a Secret."""
        name, namespace = (
            spec["authOptions"].get("secretName") or self._name,
            self._config.namespace,
        )
        secret = self._asking(
            f"get the Secret {name}", partial(self._core.read_namespaced_secret, name, namespace)
        )
        if not (secret and (token := (secret.data or {}).get("auth_token"))):
            raise InputError(
                f"the operator has made no Secret {name} with an auth_token in the namespace "
                f"{namespace}; {_WITHOUT_TOKEN}"
            )
        decoded = base64.b64decode(token).decode()
        hide(decoded)
        return decoded

    def _ensure(self) -> dict[str, Any]:
        """The run's cluster, which a killed process may have left. Empty while it is replaced."""
        if self._is_lost():
            raise LeaseLostError(
                f"another process has taken over the run and RayCluster {self._name}"
            )
        found = self._request("get", self._name)
        if not found:
            # A dry run first, so that no cluster starts without the token that was asked for.
            self._check_token_mode(self._request("create", self._body, dry_run="All"))
            found = self._request("create", self._body)
        self._exists = True
        metadata, wanted = found["metadata"], self._body["metadata"]["annotations"][SPEC_DIGEST]
        if metadata.get("deletionTimestamp"):
            return {}
        if metadata.get("annotations", {}).get(SPEC_DIGEST) != wanted:
            self._request("delete", self._name)
            return {}
        self._check_token_mode(found)
        return found

    def _check_token_mode(self, cluster: dict[str, Any]) -> None:
        """Kubernetes drops what the operator's schema lacks, without a word."""
        if "authOptions" in self._body["spec"] and "authOptions" not in cluster["spec"]:
            raise InputError(f"this KubeRay cannot put a cluster behind a token; {_WITHOUT_TOKEN}")

    def _request(self, verb: str, subject: Any, **options: str) -> Any:
        call = getattr(self._objects, f"{verb}_namespaced_custom_object")
        where = ("ray.io", "v1", self._config.namespace, "rayclusters")
        return self._asking(
            f"{verb} RayCluster {self._name}", partial(call, *where, subject, **options)
        )

    def _asking(self, doing: str, call: Callable[..., Any]) -> Any:
        from kubernetes.client import ApiException

        doing += f" in the namespace {self._config.namespace}"
        try:
            return call(_request_timeout=_REQUEST_SECONDS)
        except ApiException as error:
            if error.status == 404 and not doing.startswith("create"):
                return None
            said = error.reason
            with contextlib.suppress(ValueError, KeyError, TypeError):
                said = json.loads(error.body)["message"]
            hint = " Does it exist, and is KubeRay installed?" if error.status == 404 else ""
            kind = InputError if error.status in (400, 401, 403, 404, 422) else ClusterError
            raise kind(f"Kubernetes refused to {doing}: {said}.{hint}") from None
        except Exception as error:
            raise ClusterError(f"Kubernetes could not be reached to {doing}: {error}") from None


def _clients(config: KubeRayConfig) -> tuple[Any, Any]:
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
    client = kubernetes.client.ApiClient(settings)
    return kubernetes.client.CustomObjectsApi(client), kubernetes.client.CoreV1Api(client)


def _conditions(cluster: dict[str, Any]) -> Iterator[dict[str, str]]:
    yield from cluster.get("status", {}).get("conditions", ())


def _client_address(cluster: dict[str, Any], nodes: int) -> str | None:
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
    # `RayClusterProvisioned` stays true while a pod is replaced. A count of 0 is left out.
    if true and "desiredWorkerReplicas" in status:
        ready = ready and status.get("readyWorkerReplicas", 0) >= nodes
    host, port = status.get("head", {}).get("serviceIP"), status.get("endpoints", {}).get("client")
    if not (ready and host):
        return None
    return f"ray://{f'[{host}]' if ':' in host else host}:{port or 10001}"


def _waiting_for(cluster: dict[str, Any]) -> str:
    messages = [
        condition["message"] for condition in _conditions(cluster) if condition.get("message")
    ]
    if wanted := (status := cluster.get("status", {})).get("desiredWorkerReplicas"):
        messages.append(f"{status.get('readyWorkerReplicas', 0)} of {wanted} workers are ready")
    return "; ".join(messages) or "the operator has reported nothing"
