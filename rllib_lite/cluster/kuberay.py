"""A RayCluster that the run creates on Kubernetes, and deletes at its end.

This is the `Provider` for `cluster.kuberay`. It sends the manifest from `manifests.py`, waits until
the KubeRay operator has started the pods, and attaches to the head as a Ray client.
"""

import base64
import contextlib
import json
import time
from collections.abc import Callable, Sequence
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
_TYPES_WITH_NODE_PORTS = ("NodePort", "LoadBalancer")
_DEFAULT_CLIENT_PORT = 10001
_USERS_FAULT = (400, 401, 403, 404, 422)
"""The HTTP statuses that no retry can mend."""
_WITHOUT_TOKEN = (
    "upgrade KubeRay to 1.5.1 or later, or set cluster.kuberay.token_auth=false, with which anyone "
    "who reaches the head can run code there"
)


class KubeRay:
    """One RayCluster on Kubernetes.

    Args:
        config: The namespace, the context and the number of worker pods.
        body: The cluster's manifest.
        timeout: How many seconds `connect` waits for the pods.
        code: The user's modules, to be shipped to the cluster.
        is_lost: Whether another process has taken the run over, and with it the cluster.
        stop_flag: Interrupts the wait for the pods.
    """

    def __init__(
        self,
        config: KubeRayConfig,
        body: dict[str, Any],
        timeout: float,
        code: Code,
        is_lost: Callable[[], bool],
        stop_flag: StopFlag,
    ) -> None:
        self._config = config
        self._body = body
        self._name = body["metadata"]["name"]
        self._timeout = timeout
        self._code = code
        self._is_lost = is_lost
        self._stop_flag = stop_flag
        self._objects_api, self._core_api = _clients(config)
        self._connection = contextlib.ExitStack()
        self._exists = False

    def connect(self) -> None:
        """Create the cluster if need be, wait for all of its pods, and attach."""
        deadline = time.monotonic() + self._timeout
        while True:
            self._stop_flag.check()
            cluster = self._find_or_create()
            address = _client_address(cluster, self._config.nodes)
            if address:
                # A connection that works stays, since other members of a sweep are using it.
                if not (is_connected() and node_count()):
                    self._attach(address, cluster)
                # The operator is slow to notice a lost pod, so Ray is asked too. It counts the
                # head as a node.
                if node_count() > self._config.nodes:
                    return
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"RayCluster {self._name} was not ready after {self._timeout:g} s "
                    f"({_waiting_for(cluster)}). See `kubectl -n {self._config.namespace} describe "
                    f"raycluster {self._name}`, or raise faults.provision_seconds"
                )
            time.sleep(_POLL_SECONDS)

    def release(self) -> None:
        """Disconnect and delete the cluster, unless another process has taken it over."""
        self._connection.close()
        if not self._exists:
            return
        is_taken_over = False
        with contextlib.suppress(Error):  # A store that is away is no reason to keep paying.
            is_taken_over = self._is_lost()
        if not is_taken_over:
            self._cluster_request("delete", self._name)
        self._exists = False

    def _attach(self, address: str, cluster: dict[str, Any]) -> None:
        self._connection.close()
        spec = cluster["spec"]
        if has_operators_token(spec):
            variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._read_token(spec)}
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

    def _read_token(self, spec: dict[str, Any]) -> str:
        """The cluster's token, from the Secret in which the operator keeps it."""
        name = spec["authOptions"].get("secretName") or self._name
        namespace = self._config.namespace
        read_secret = partial(self._core_api.read_namespaced_secret, name, namespace)
        secret = self._request(f"get the Secret {name}", read_secret)
        encoded = secret.data.get("auth_token") if secret and secret.data else None
        if not encoded:
            raise InputError(
                f"the operator has made no Secret {name} with an auth_token in the namespace "
                f"{namespace}; {_WITHOUT_TOKEN}"
            )
        token = base64.b64decode(encoded).decode()
        hide(token)
        return token

    def _find_or_create(self) -> dict[str, Any]:
        """The run's cluster, which a killed process may have left.

        One with another spec is deleted, and the result is empty until it has gone.
        """
        if self._is_lost():
            raise LeaseLostError(
                f"another process has taken over the run and RayCluster {self._name}"
            )
        cluster = self._cluster_request("get", self._name)
        if not cluster:
            # A dry run first, so that no cluster starts without the token that was asked for.
            self._check_token_mode(self._cluster_request("create", self._body, dry_run="All"))
            cluster = self._cluster_request("create", self._body)
        self._exists = True
        metadata = cluster["metadata"]
        if metadata.get("deletionTimestamp"):
            return {}
        wanted_digest = self._body["metadata"]["annotations"][SPEC_DIGEST]
        if metadata.get("annotations", {}).get(SPEC_DIGEST) != wanted_digest:
            self._cluster_request("delete", self._name)
            return {}
        self._check_token_mode(cluster)
        return cluster

    def _check_token_mode(self, cluster: dict[str, Any]) -> None:
        """Refuse a cluster without our `authOptions`, which an old operator's schema lacks.

        Kubernetes drops such a field without a word.
        """
        if "authOptions" in self._body["spec"] and "authOptions" not in cluster["spec"]:
            raise InputError(f"this KubeRay cannot put a cluster behind a token; {_WITHOUT_TOKEN}")

    def _cluster_request(self, verb: str, name_or_body: Any, **options: str) -> Any:
        """Get, create or delete the RayCluster, as `verb` says."""
        method = getattr(self._objects_api, f"{verb}_namespaced_custom_object")
        namespace = self._config.namespace
        call = partial(method, "ray.io", "v1", namespace, "rayclusters", name_or_body, **options)
        return self._request(f"{verb} RayCluster {self._name}", call)

    def _request(self, action: str, call: Callable[..., Any]) -> Any:
        """Make an API call, which errors describe as `action`. A missing object gives None."""
        from kubernetes.client import ApiException

        action += f" in the namespace {self._config.namespace}"
        try:
            return call(_request_timeout=_REQUEST_SECONDS)
        except ApiException as error:
            if error.status == 404 and not action.startswith("create"):
                return None
            reason = error.reason
            with contextlib.suppress(ValueError, KeyError, TypeError):
                reason = json.loads(error.body)["message"]
            hint = " Does it exist, and is KubeRay installed?" if error.status == 404 else ""
            error_class = InputError if error.status in _USERS_FAULT else ClusterError
            raise error_class(f"Kubernetes refused to {action}: {reason}.{hint}") from None
        except Exception as error:
            raise ClusterError(f"Kubernetes could not be reached to {action}: {error}") from None


def _clients(config: KubeRayConfig) -> tuple[Any, Any]:
    """The clients for custom objects and for Secrets, with a kubeconfig's or the pod's rights."""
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


def _conditions(status: dict[str, Any]) -> Sequence[dict[str, str]]:
    return status.get("conditions", ())


def _is_ready(status: dict[str, Any], nodes: int) -> bool:
    """Whether the operator reports the head and `nodes` worker pods as ready."""
    met = {condition["type"] for condition in _conditions(status) if condition["status"] == "True"}
    if not met:  # Operators from before conditions were introduced give a state alone.
        return status.get("state") == "ready"
    if not {"RayClusterProvisioned", "HeadPodReady"} <= met:
        return False
    # `RayClusterProvisioned` stays true while a pod is replaced. A count of 0 is left out.
    if "desiredWorkerReplicas" in status:
        return status.get("readyWorkerReplicas", 0) >= nodes
    return True


def _client_address(cluster: dict[str, Any], nodes: int) -> str | None:
    """The `ray://` address of the head, or None until the cluster is ready."""
    status = cluster.get("status", {})
    host = status.get("head", {}).get("serviceIP")
    if not (_is_ready(status, nodes) and host):
        return None
    if ":" in host:  # An IPv6 address.
        host = f"[{host}]"
    return f"ray://{host}:{_client_port(cluster)}"


def _client_port(cluster: dict[str, Any]) -> int:
    """The port on which the head's service takes Ray's client, at the service's own address."""
    head = cluster["spec"]["headGroupSpec"]
    service = head.get("headService", {}).get("spec", {})
    reported = cluster["status"].get("endpoints", {}).get("client")
    # If the service has node ports, the operator reports those, which only the nodes answer on.
    if reported and (head.get("serviceType") or service.get("type")) not in _TYPES_WITH_NODE_PORTS:
        return int(reported)
    for port in service.get("ports", ()):
        if port.get("name") == "client":
            return port["port"]
    for port in head["template"]["spec"]["containers"][0].get("ports", ()):
        if port.get("name") == "client":
            return port["containerPort"]
    return _DEFAULT_CLIENT_PORT


def _waiting_for(cluster: dict[str, Any]) -> str:
    """What the operator reports of a cluster that is not ready, in words."""
    status = cluster.get("status", {})
    messages = [
        condition["message"] for condition in _conditions(status) if condition.get("message")
    ]
    wanted = status.get("desiredWorkerReplicas")
    if wanted:
        messages.append(f"{status.get('readyWorkerReplicas', 0)} of {wanted} workers are ready")
    return "; ".join(messages) or "the operator has reported nothing"
