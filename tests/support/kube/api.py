"""A real kube-apiserver and etcd on loopback. Nothing runs pods there."""

import contextlib
import json
import subprocess

import kubernetes
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from ray_nodes import free_port, kill_tree
from runs import eventually

RAY_CLUSTERS = {
    "metadata": {"name": "rayclusters.ray.io"},
    "spec": {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"plural": "rayclusters", "kind": "RayCluster"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "subresources": {"status": {}},
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@contextlib.contextmanager
def api_server(folder, definition=RAY_CLUSTERS):
    """Gives a client. `folder`/kubeconfig has the contexts `admin` and `nobody`."""
    etcd, peer, port = (free_port() for _ in range(3))
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "key.pem").write_bytes(key)
    (folder / "tokens.csv").write_text(
        "admin-token,admin,1,system:masters\nnobody-token,nobody,2\n"
    )
    users = ("admin", "nobody")
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    kubeconfig = {
        "current-context": "admin",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": user, "user": {"token": f"{user}-token"}} for user in users],
        "contexts": [
            {"name": user, "context": {"cluster": "test", "user": user}} for user in users
        ],
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    commands = [
        f"etcd --data-dir=etcd --listen-client-urls=http://127.0.0.1:{etcd} "
        f"--advertise-client-urls=http://127.0.0.1:{etcd} --listen-peer-urls=http://127.0.0.1:{peer}",
        f"kube-apiserver --etcd-servers=http://127.0.0.1:{etcd} --secure-port={port} --cert-dir=. "
        "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        "--token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer=test "
        "--service-account-key-file=key.pem --service-account-signing-key-file=key.pem "
        "--service-cluster-ip-range=127.1.0.0/24 --disable-admission-plugins=ServiceAccount",
    ]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            stack.callback(
                kill_tree, subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            )

        def connect():
            with contextlib.suppress(Exception):
                client = kubernetes.config.new_client_from_config(str(folder / "kubeconfig"))
                kubernetes.client.CoreV1Api(client).read_namespace("default")
                return client

        client = eventually(connect)
        kubernetes.client.ApiextensionsV1Api(client).create_custom_resource_definition(definition)
        yield client
