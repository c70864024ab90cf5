"""How several learners find each other. They share nothing but a network."""

import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist

from rllib_lite.algorithms.learner import Peers


def meet_peers(device: str, rank: int, size: int, timeout: float) -> Peers:
    if size == 1:
        return Peers()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    family, patience = (
        socket.AF_INET6 if ":" in host else socket.AF_INET,
        timedelta(seconds=timeout),
    )
    # Both would otherwise go by the machine's name, which may stand for any address or none.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if interface := interface_towards(host, family):
            os.environ.setdefault(name, interface)
    # Our own socket, since torch's would listen on every interface.
    listening = None if rank else socket.create_server((host, port), family=family).detach()
    store = dist.TCPStore(
        host, port, size, not rank, patience, master_listen_fd=listening, use_libuv=False
    )
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
    return Peers(rank, size, dist.all_reduce)


def interface_towards(host: str, family: socket.AddressFamily) -> str | None:
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # Picks a route, and sends nothing.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, each in interfaces if own in [one.address for one in each]), None)
