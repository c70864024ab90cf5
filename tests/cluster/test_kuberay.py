"""The KubeRay provider. In the slow tests a real API server answers, and we play the operator."""

import contextlib
from pathlib import Path

import kubernetes
import pytest
from kube.api import api_server
from ray_nodes import RayNodes
from runs import SMALL, cli, eventually
from victims import Victim

from rllib_lite.cluster.kuberay import cluster_name, manifest
from rllib_lite.config.schema import KubeRayConfig
from rllib_lite.errors import InputError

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


class Kube:
    def __init__(self, client, kubeconfig):
        self.client, self.env = client, {"KUBECONFIG": str(kubeconfig)}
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
        nodes.head(cpus=cluster["spec"]["headGroupSpec"]["rayStartParams"]["num-cpus"])
        for _ in range(workers["replicas"]):
            nodes.worker(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"])
        cluster["status"] = {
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
    arguments = on_kuberay(tmp_path, "iterations=150", "evaluation.every=null")
    with (
        RayNodes() as nodes,
        Victim(tmp_path, arguments, prefect | kube.env | nodes.client_env) as victim,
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
