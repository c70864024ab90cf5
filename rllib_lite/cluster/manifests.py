"""The RayCluster manifest: a template, filled in with a run's settings.

The template is `raycluster.yaml` beside this file, or the user's `cluster.kuberay.template`.
`kuberay.py` sends the result to Kubernetes. Nothing here makes a request.
"""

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
"""The annotation by which a leftover cluster is known to have the spec that is wanted now."""
NO_TOKEN = {"name": "RAY_AUTH_MODE", "value": "disabled"}
"""Ray wants a token unless it is told this, and does not start without one."""
_VOLUME = "runs"
"""The name of the template's volume that holds the run directories."""


def _is_in_a_bucket(folder: str | Path) -> bool:
    return str(folder).startswith("s3://")


def cluster_name(folder: str | Path) -> str:
    """A name that depends only on `folder`, and is short enough for those that KubeRay derives."""
    readable = re.sub(r"[^a-z0-9]+", "-", Path(folder).name.lower())[:20].strip("-") or "run"
    full_path = str(folder).encode() if _is_in_a_bucket(folder) else bytes(Path(folder).resolve())
    return f"rl-{readable}-{hashlib.sha256(full_path).hexdigest()[:10]}"


def manifest(config: KubeRayConfig, folder: str | Path, cpus: int, gpus: int) -> dict[str, Any]:
    """The RayCluster for the run in `folder`, with at least `cpus` and `gpus` over all nodes."""
    _check_folder(config, folder)
    path = Path(config.template or Path(__file__).with_name("raycluster.yaml"))
    body = read_yaml(path)
    try:
        spec = body["spec"]
        worker_groups = spec["workerGroupSpecs"]
        # The operator chooses its probes by this, and offers tokens only with it.
        spec.setdefault("rayVersion", importlib.metadata.version("ray"))
        if config.token_auth and not _template_sets_auth(spec):
            spec["authOptions"] = spec.get("authOptions", {}) | {"mode": "token"}
        has_token = has_operators_token(spec) or _has_users_token(spec)
        for group in (spec["headGroupSpec"], *worker_groups):
            pod = group["template"]["spec"]
            _fill_pod(pod, config)
            if not has_token:
                _extend(pod["containers"][0], "env", [dict(NO_TOKEN)])
        _size_workers(worker_groups[0], config, cpus, gpus)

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
    """Whether the KubeRay operator puts the cluster behind a token that it makes."""
    return "authOptions" in spec and spec["authOptions"].get("mode", "token") == "token"


def head_variables(spec: dict[str, Any]) -> list[dict[str, Any]]:
    """The environment variables of the head's first container."""
    return spec["headGroupSpec"]["template"]["spec"]["containers"][0].get("env", [])


def _template_sets_auth(spec: dict[str, Any]) -> bool:
    """Whether the user's template says how the head authenticates."""
    return any(variable["name"].startswith("RAY_AUTH_") for variable in head_variables(spec))


def _has_users_token(spec: dict[str, Any]) -> bool:
    """Whether the template, or the flow's own process, says how to authenticate."""
    if _template_sets_auth(spec):
        return True
    is_disabled_here = os.environ.get(NO_TOKEN["name"]) == NO_TOKEN["value"]
    return not is_disabled_here and any(name.startswith("RAY_AUTH_") for name in os.environ)


def _check_folder(config: KubeRayConfig, folder: str | Path) -> None:
    """Refuse a run directory that the pods could not see."""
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


def _size_workers(group: dict[str, Any], config: KubeRayConfig, cpus: int, gpus: int) -> None:
    """Set the number of pods, and share the CPUs and GPUs out over them, rounding up."""
    group.update(replicas=config.nodes, minReplicas=config.nodes, maxReplicas=config.nodes)
    resources = group["template"]["spec"]["containers"][0].setdefault("resources", {})
    amounts = {
        "cpu": math.ceil(cpus / config.nodes),
        "nvidia.com/gpu": math.ceil(gpus / config.nodes),
        "memory": config.memory,
    }
    for name, amount in amounts.items():
        if amount:
            resources.setdefault("limits", {})[name] = str(amount)
            resources.setdefault("requests", {})[name] = str(amount)


def _fill_pod(pod: dict[str, Any], config: KubeRayConfig) -> None:
    """Add the config's settings to what the template has for one pod."""
    for container in pod["containers"]:
        container["image"] = container.get("image") or config.image
    secret_references = [{"secretRef": {"name": name}} for name in config.secrets]
    _extend(pod["containers"][0], "envFrom", secret_references)
    _extend(pod, "imagePullSecrets", [{"name": name} for name in config.image_pull_secrets])
    _extend(pod, "tolerations", list(config.tolerations))
    if config.node_selector:
        pod["nodeSelector"] = pod.get("nodeSelector", {}) | config.node_selector
    if config.service_account:
        pod["serviceAccountName"] = config.service_account
    _mount_runs_volume(pod, config)


def _mount_runs_volume(pod: dict[str, Any], config: KubeRayConfig) -> None:
    """Set the volume's claim and mount path. If nobody names its claim, the volume is removed."""
    volumes = _runs_entries(pod, "volumes")
    claim = volumes[0].get("persistentVolumeClaim") if volumes else None
    is_unclaimed = False
    if claim is not None:
        claim["claimName"] = config.volume_claim or claim.get("claimName")
        is_unclaimed = not claim["claimName"]
    if is_unclaimed:
        pod["volumes"].remove(volumes[0])
    for container in pod["containers"]:
        for mount in _runs_entries(container, "volumeMounts"):
            mount["mountPath"] = config.mount_path
            if is_unclaimed:
                container["volumeMounts"].remove(mount)


def _runs_entries(section: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """The entries of the list `section[key]` that are about the volume of the run directories."""
    return [entry for entry in section.get(key, ()) if entry["name"] == _VOLUME]


def _extend(section: dict[str, Any], key: str, entries: list[Any]) -> None:
    """Add `entries` to the list `section[key]`, making that list only if there are any."""
    if entries:
        section[key] = [*section.get(key, ()), *entries]
