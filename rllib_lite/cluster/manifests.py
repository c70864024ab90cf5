"""The RayCluster manifest: a template, filled in with a run's settings."""

import hashlib
import importlib.metadata
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from rllib_lite.config.sections.cluster import KubeRayConfig
from rllib_lite.config.yaml_text import read_yaml
from rllib_lite.errors import InputError

SPEC_DIGEST = "rllib-lite/spec-digest"
NO_TOKEN = {"name": "RAY_AUTH_MODE", "value": "disabled"}
"""Ray wants a token unless it is told this, and does not start without one."""
_VOLUME = "runs"


def _is_in_a_bucket(folder: str | Path) -> bool:
    return str(folder).startswith("s3://")


def cluster_name(folder: str | Path) -> str:
    """The same for one run directory, and short enough for the names that KubeRay derives."""
    readable = re.sub(r"[^a-z0-9]+", "-", Path(folder).name.lower())[:20].strip("-") or "run"
    whole = str(folder).encode() if _is_in_a_bucket(folder) else bytes(Path(folder).resolve())
    return f"rl-{readable}-{hashlib.sha256(whole).hexdigest()[:10]}"


def manifest(config: KubeRayConfig, folder: str | Path, cpus: int, gpus: int) -> dict[str, Any]:
    """The template, filled in. The CPUs and GPUs are shared out over the nodes, rounding up."""
    _check_folder(config, folder)
    path = Path(config.template or Path(__file__).with_name("raycluster.yaml"))
    body = read_yaml(path)
    try:
        spec, groups = body["spec"], body["spec"]["workerGroupSpecs"]
        # The operator chooses its probes by this, and offers tokens only with it.
        spec.setdefault("rayVersion", importlib.metadata.version("ray"))
        if config.token_auth and not _template_sets_auth(spec):
            spec["authOptions"] = spec.get("authOptions", {}) | {"mode": "token"}
        is_open = not (has_operators_token(spec) or _has_own_token(spec))
        for pod in (group["template"]["spec"] for group in (spec["headGroupSpec"], *groups)):
            _fill_pod(pod, config)
            _extend(pod["containers"][0], "env", [dict(NO_TOKEN)] * is_open)
        groups[0].update(replicas=config.nodes, minReplicas=config.nodes, maxReplicas=config.nodes)
        resources = groups[0]["template"]["spec"]["containers"][0].setdefault("resources", {})
        shares = {
            "cpu": math.ceil(cpus / config.nodes),
            "nvidia.com/gpu": math.ceil(gpus / config.nodes),
        }
        for name, amount in (shares | {"memory": config.memory}).items():
            for side in ("limits", "requests") if amount else ():
                resources.setdefault(side, {})[name] = str(amount)
        metadata = body.setdefault("metadata", {})
        metadata["name"] = cluster_name(folder)
        metadata.setdefault("labels", {})["app.kubernetes.io/managed-by"] = "rllib-lite"
        digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()
        metadata.setdefault("annotations", {})[SPEC_DIGEST] = digest
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a RayCluster with a head and a worker group ({error!r}); "
            "start from infra/raycluster.yaml"
        ) from None
    return body


def has_operators_token(spec: dict[str, Any]) -> bool:
    return "authOptions" in spec and spec["authOptions"].get("mode", "token") == "token"


def head_variables(spec: dict[str, Any]) -> list[dict[str, Any]]:
    return spec["headGroupSpec"]["template"]["spec"]["containers"][0].get("env", [])


def _template_sets_auth(spec: dict[str, Any]) -> bool:
    """Whether the user's template says how the head authenticates."""
    return any(variable["name"].startswith("RAY_AUTH_") for variable in head_variables(spec))


def _has_own_token(spec: dict[str, Any]) -> bool:
    """Whether the template, or the flow's own process, says how to authenticate."""
    if _template_sets_auth(spec):
        return True
    is_disabled_here = os.environ.get(NO_TOKEN["name"]) == NO_TOKEN["value"]
    return not is_disabled_here and any(name.startswith("RAY_AUTH_") for name in os.environ)


def _check_folder(config: KubeRayConfig, folder: str | Path) -> None:
    if _is_in_a_bucket(folder):
        return
    if not config.volume_claim:
        raise InputError(
            f"the pods would not see {folder}; give a --run-dir in a bucket, or set "
            "cluster.kuberay.volume_claim"
        )
    if not Path(folder).is_relative_to(config.mount_path):
        raise InputError(
            f"the run directory {folder} is outside cluster.kuberay.mount_path, "
            f"{config.mount_path}, so the workers would not see it; give a --run-dir inside"
        )


def _fill_pod(pod: dict[str, Any], config: KubeRayConfig) -> None:
    """Settings add to what the template has."""
    for container in pod["containers"]:
        container["image"] = container.get("image") or config.image
    _extend(pod["containers"][0], "envFrom", [{"secretRef": {"name": n}} for n in config.secrets])
    _extend(pod, "imagePullSecrets", [{"name": name} for name in config.image_pull_secrets])
    _extend(pod, "tolerations", [*config.tolerations])
    if config.node_selector:
        pod["nodeSelector"] = pod.get("nodeSelector", {}) | config.node_selector
    if config.service_account:
        pod["serviceAccountName"] = config.service_account
    volume: dict[str, Any] = next(
        (own for own in pod.get("volumes", ()) if own["name"] == _VOLUME), {}
    )
    claim = volume.get("persistentVolumeClaim")
    if claim is not None:
        claim["claimName"] = config.volume_claim or claim.get("claimName")
    is_dropped = claim is not None and not claim["claimName"]
    if is_dropped:
        pod["volumes"].remove(volume)
    for container in pod["containers"]:
        for mount in [own for own in container.get("volumeMounts", ()) if own["name"] == _VOLUME]:
            mount["mountPath"] = config.mount_path
            if is_dropped:
                container["volumeMounts"].remove(mount)


def _extend(section: dict[str, Any], key: str, more: list[Any]) -> None:
    if more:
        section[key] = [*section.get(key, ()), *more]
