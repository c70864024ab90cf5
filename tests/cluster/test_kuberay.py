"""The KubeRay provider. In the slow tests a real API server answers, and we play the operator."""

import contextlib
import copy
import importlib.metadata
import json
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import kubernetes
import pytest
from kube.api import RAY_CLUSTERS, api_server
from ray_nodes import RayNodes, kill_tree
from runs import SMALL, cli, eventually
from victims import Victim

from rllib_lite.cluster.manifests import cluster_name, head_variables, manifest
from rllib_lite.config.sections.cluster import KubeRayConfig
from rllib_lite.errors import InputError
from rllib_lite.storage.places import place

ROOT = Path(__file__).parents[2]
WHERE = ("ray.io", "v1", "default", "rayclusters")
CONFIG = KubeRayConfig(image="me/rl:1", volume_claim="shared", mount_path="/mnt/runs", nodes=2)


def test_the_template_is_filled_in():
    spec = manifest(CONFIG, Path("/mnt/runs/a"), cpus=5, gpus=2)["spec"]
    (workers,) = spec["workerGroupSpecs"]
    assert workers["replicas"] == workers["minReplicas"] == workers["maxReplicas"] == 2
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": "3", "nvidia.com/gpu": "1", "memory": "8Gi"}
    for pod in (group["template"]["spec"] for group in (spec["headGroupSpec"], workers)):
        assert pod["containers"][0]["image"] == "me/rl:1"
        assert pod["containers"][0]["volumeMounts"][0]["mountPath"] == "/mnt/runs"
        assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == "shared"


def test_a_run_has_one_valid_name_and_must_live_on_the_volume():
    assert cluster_name(Path("/a/My Run!")) == "rl-my-run-" + cluster_name(Path("/a/My Run!"))[-10:]
    assert cluster_name(Path("/a/run")) != cluster_name(Path("/b/run"))
    with pytest.raises(InputError, match=r"outside cluster\.kuberay\.mount_path"):
        manifest(CONFIG, Path("/home/me/run"), 1, 0)


EVERYTHING = {
    "image": "me/rl",
    "nodes": 2,
    "memory": "3Gi",
    "node_selector": {"pool": "spot"},
    "tolerations": [{"key": "spot", "operator": "Exists", "effect": "NoSchedule"}],
    "service_account": "trainer",
    "secrets": ["aws"],
    "image_pull_secrets": ["registry"],
}


def test_with_a_bucket_there_is_no_volume_and_settings_reach_every_pod():
    config = KubeRayConfig(**EVERYTHING)
    spec = manifest(config, "s3://runs/a", 2, 0)["spec"]
    assert (spec["rayVersion"], spec["authOptions"]) == (
        importlib.metadata.version("ray"),
        {"mode": "token"},
    )
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        (container,) = pod.pop("containers")
        assert (container["envFrom"], container["volumeMounts"]) == (
            [{"secretRef": {"name": "aws"}}],
            [],
        )
        assert pod == {
            "volumes": [],
            "nodeSelector": {"pool": "spot"},
            "tolerations": EVERYTHING["tolerations"],
            "serviceAccountName": "trainer",
            "imagePullSecrets": [{"name": "registry"}],
        }
    assert container["resources"]["requests"] == {"cpu": "1", "memory": "3Gi"}
    with pytest.raises(InputError, match="give a --run-dir in a bucket"):
        manifest(config, Path("/runs/a"), 1, 0)


def test_a_users_template_keeps_what_it_says(tmp_path):
    template = (
        (ROOT / "infra/raycluster.yaml").read_text().replace('claimName: ""', "claimName: mine")
    )
    (tmp_path / "a.yaml").write_text(template.replace("\nspec:", "\nspec:\n  rayVersion: 2.9.0"))
    spec = manifest(
        KubeRayConfig(image="a", template=str(tmp_path / "a.yaml")), "s3://runs/a", 1, 0
    )["spec"]
    assert (spec["rayVersion"], "authOptions" in spec) == ("2.9.0", True)
    assert spec["headGroupSpec"]["template"]["spec"]["volumes"][0]["persistentVolumeClaim"] == {
        "claimName": "mine"
    }


@pytest.mark.slow
@pytest.mark.parametrize("token", ["", "secret"])
def test_both_forms_of_the_operators_probes_pass(images_ray, tmp_path, token):
    assert re.search(r"apt-get install .* wget", (ROOT / "infra/Dockerfile").read_text())
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {
        "PATH": f"{images_ray}/bin:/usr/bin:/usr/sbin:/bin",
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    spec = manifest(KubeRayConfig(image="a", token_auth=bool(token)), "s3://runs/a", 1, 0)["spec"]
    env |= {variable["name"]: variable["value"] for variable in head_variables(spec)}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} if token else {}  # The operator's.
    # A network of its own, as a pod has, but one that leads nowhere. All in it dies with it.
    pod = [
        "unshare",
        "--map-root-user",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "bash",
    ]
    done = subprocess.run(
        [*pod, ROOT / "tests/support/kube/probes.sh"],
        env=env,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def images_ray(tmp_path_factory):
    """Ray with the extras that the image installs, and nothing that our tests bring."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r'"\.\[([\w,]+),', (ROOT / "infra/Dockerfile").read_text())[1].split(",")
    needs = [
        *project["dependencies"],
        *(n for e in extras for n in project["optional-dependencies"][e]),
    ]
    folder = tmp_path_factory.mktemp("image")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin/pip", "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt"]
    subprocess.run(
        [*install, *(requirement for requirement in needs if requirement.startswith("ray"))],
        check=True,
    )
    return folder


class Kube:
    def __init__(self, client, kubeconfig):
        self.client = client
        self.env = {"KUBECONFIG": str(kubeconfig)}
        self.objects = kubernetes.client.CustomObjectsApi(client)

    def clusters(self):
        with contextlib.suppress(kubernetes.client.ApiException):
            return self.objects.list_namespaced_custom_object(*WHERE)["items"]

    def operate(self, nodes):
        """Do for the one RayCluster what KubeRay would, with processes for pods."""
        (cluster,) = eventually(self.clusters)
        (workers,) = cluster["spec"]["workerGroupSpecs"]
        for group in (cluster["spec"]["headGroupSpec"], workers):
            pod = {"metadata": {"name": "trial"}, "spec": group["template"]["spec"]}
            kubernetes.client.CoreV1Api(self.client).create_namespaced_pod(
                "default", pod, dry_run="All", field_validation="Strict"
            )
        if "authOptions" in cluster["spec"]:
            secret = {"metadata": {"name": cluster["metadata"]["name"]}}
            secret["stringData"] = {"auth_token": nodes.client_env["RAY_AUTH_TOKEN"]}
            kubernetes.client.CoreV1Api(self.client).create_namespaced_secret("default", secret)
        nodes.head(cpus=cluster["spec"]["headGroupSpec"]["rayStartParams"]["num-cpus"])
        cpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"]
        self.pods = [nodes.worker(cpus) for _ in range(workers["replicas"])]
        return self.report(nodes, ready=len(self.pods))

    def report(self, nodes, ready):
        (cluster,) = self.clusters()
        cluster["status"] = {
            "desiredWorkerReplicas": len(self.pods),
            "readyWorkerReplicas": ready,
            "conditions": [
                {"type": name, "status": "True"}
                for name in ("HeadPodReady", "RayClusterProvisioned")
            ],
            "head": {"serviceIP": "127.0.0.1"},
            "endpoints": {"client": str(nodes.client_port)},
        }
        self.objects.replace_namespaced_custom_object_status(
            *WHERE, cluster["metadata"]["name"], cluster
        )
        return cluster["metadata"]["uid"]


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with api_server(folder) as client:
        kube = Kube(client, folder / "kubeconfig")
        eventually(lambda: kube.clusters() == [])
        yield kube


def on_kuberay(folder, *overrides):
    section = (
        f"cluster.kuberay={{image: me/rl, volume_claim: runs, mount_path: {folder}, nodes: 2}}"
    )
    return "cartpole-ppo", *SMALL, "rollout.workers=2", section, *overrides


@pytest.mark.slow
def test_a_run_creates_its_cluster_finds_it_again_and_deletes_it(kube, tmp_path, prefect):
    arguments = on_kuberay(
        tmp_path, "iterations=500", "evaluation.every=null", "cluster.kuberay.token_auth=false"
    )
    with (
        RayNodes(token=False) as nodes,
        Victim(tmp_path, arguments, prefect | kube.env) as victim,
    ):
        victim.start()
        uid = kube.operate(nodes)
        victim.reach(10)
        victim.kill()
        victim.reach(20)
        assert [cluster["metadata"]["uid"] for cluster in kube.clusters()] == [uid]
        digest = victim.finish()["weights_digest"]
    assert kube.clusters() == []
    with Victim(
        tmp_path / "embedded", (*arguments, "cluster.kuberay=null"), prefect
    ) as undisturbed:
        assert undisturbed.finish()["weights_digest"] == digest


@pytest.mark.slow
def test_a_lost_pod_is_waited_for_on_a_cluster_with_a_token_and_a_bucket(
    kube, tmp_path, prefect, bucket, monkeypatch
):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "not the cluster's")
    arguments = ("cartpole-ppo", *SMALL, "iterations=300", "rollout.workers=2")
    overrides = f"cluster.kuberay={json.dumps(EVERYTHING)}", "faults.retries=3"
    with (
        RayNodes() as nodes,
        Victim(tmp_path, (*arguments, *overrides), prefect | kube.env, place(bucket)) as victim,
    ):
        victim.start()
        kube.operate(nodes)
        victim.reach(5)
        kill_tree(kube.pods[0])
        time.sleep(5)  # Until the operator notices.
        kube.report(nodes, ready=1)
        time.sleep(60)  # Longer than all retries would last.
        assert victim.process.poll() is None, victim.said
        nodes.worker(1)
        kube.report(nodes, ready=2)
        digest = victim.finish()["weights_digest"]
        assert nodes.client_env["RAY_AUTH_TOKEN"] not in victim.said
    with Victim(tmp_path / "embedded", arguments, prefect) as undisturbed:
        assert (undisturbed.finish()["weights_digest"], kube.clusters()) == (digest, [])


@pytest.mark.slow
def test_a_leftover_cluster_of_another_size_is_replaced_and_ctrl_c_deletes_it(
    kube, tmp_path, prefect
):
    def gpus():
        pods = [c["spec"]["workerGroupSpecs"][0]["template"]["spec"] for c in kube.clusters()]
        return [pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") for pod in pods]

    with Victim(tmp_path, on_kuberay(tmp_path), prefect | kube.env) as victim:
        victim.start()
        eventually(lambda: gpus() == [None])
        victim.kill()
        victim.arguments.append("cluster.gpus=4")
        victim.start()
        eventually(lambda: gpus() == ["2"])
        victim.stop_with(victim.process.terminate)
    assert kube.clusters() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        ("faults.provision_seconds=2", 1, "was not ready after 2 s"),
        ("cluster.kuberay.context=nobody", 2, 'User "nobody" cannot get resource "rayclusters"'),
        ("cluster.kuberay.context=missing", 2, "found no Kubernetes credentials"),
        ("cluster.kuberay.namespace=missing", 2, 'namespaces "missing" not found'),
    ],
)
def test_a_cluster_that_cannot_be_had_is_explained(
    kube, tmp_path, prefect, override, status, message
):
    arguments = on_kuberay(tmp_path, override, "faults.retries=0")
    done = cli("train", *arguments, "--run-dir", tmp_path / "run", env=prefect | kube.env)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
    assert kube.clusters() == []


@pytest.mark.slow
def test_an_operator_without_tokens_is_refused_before_any_cluster_is_made(tmp_path, prefect):
    old = copy.deepcopy(RAY_CLUSTERS)
    anything = {"x-kubernetes-preserve-unknown-fields": True}
    fields = dict.fromkeys(("rayVersion", "headGroupSpec", "workerGroupSpecs"), anything)
    schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}
    old["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    with api_server(tmp_path, old) as client:
        kube = Kube(client, tmp_path / "kubeconfig")
        eventually(lambda: kube.clusters() == [])
        version = kube.objects.list_namespaced_custom_object(*WHERE)["metadata"]["resourceVersion"]
        arguments = (*on_kuberay(tmp_path), "--run-dir", tmp_path / "run")
        done = cli("train", *arguments, env=prefect | kube.env)
        assert (done.returncode, "cluster.kuberay.token_auth=false" in done.stderr) == (2, True)
        watch = kubernetes.watch.Watch().stream(
            kube.objects.list_namespaced_custom_object,
            *WHERE,
            resource_version=version,
            timeout_seconds=1,
        )
        assert list(watch) == []


@pytest.mark.slow
def test_the_flows_pod_has_the_rights_that_it_needs(kube):
    kubernetes.utils.create_from_yaml(
        kube.client, ROOT / "infra/flow-pod.yaml", field_validation="Strict"
    )

    def may(verb, resource):
        asked = {"verb": verb, "resource": resource, "namespace": "default"}
        asked["group"] = "ray.io" * (resource == "rayclusters")
        review = {
            "spec": {
                "user": "system:serviceaccount:default:rllib-lite",
                "resourceAttributes": asked,
            }
        }
        return (
            kubernetes.client.AuthorizationV1Api(kube.client)
            .create_subject_access_review(review)
            .status.allowed
        )

    eventually(lambda: may("get", "secrets"))
    assert all(may(verb, "rayclusters") for verb in ("get", "create", "delete"))
    assert not may("list", "secrets")
