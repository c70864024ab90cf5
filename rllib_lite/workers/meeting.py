"""How several learners find each other. They share nothing but a network."""

import os
import socket
import threading
import time
from datetime import timedelta
from multiprocessing.managers import BaseManager
from typing import Any

import psutil
import torch.distributed as dist

from rllib_lite.algorithms.learner import Peers


class _Board(dist.Store):
    """Where they post their addresses: a dict that rank 0 serves to those who know the key.

    torch's own `TCPStore` lets anyone in, and asks DNS about each client, even on loopback.
    """

    def __init__(self, address: tuple[str, int], key: str, serves: bool, timeout: float) -> None:
        super().__init__()
        self._timeout, posts = timeout, dict[str, bytes]()

        class Manager(BaseManager):
            pass

        Manager.register("posts", lambda: posts)
        manager: Any = Manager(address, key.encode())
        if serves:
            threading.Thread(target=manager.get_server().serve_forever, daemon=True).start()
        self._posts: Any = posts if serves else self._until(lambda: _connected(manager))

    def set(self, key: str, value: Any) -> None:
        self._posts.update({key: value.encode() if isinstance(value, str) else bytes(value)})

    def get(self, key: str) -> bytes:
        return self._until(lambda: self._posts.get(key))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._posts.get(key) is not None for key in keys)

    def _until(self, attempt: Any) -> Any:
        deadline = time.monotonic() + self._timeout
        while (found := attempt()) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("the other learners did not come")
            time.sleep(0.02)
        return found


_BOARDS: list[_Board] = []
"""torch does not keep the Python half of a store alive."""


def _connected(manager: Any) -> Any:
    try:
        manager.connect()
    except ConnectionRefusedError:
        return None
    return manager.posts()


def meet_peers(key: str, device: str, rank: int, size: int, timeout: float) -> Peers:
    """`key` is a secret that they all have."""
    if size == 1:
        return Peers()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Both would otherwise go by the machine's name, which may stand for any address or none.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if interface := interface_towards(host):
            os.environ.setdefault(name, interface)
    _BOARDS.append(board := _Board((host, port), key, not rank, timeout))
    backend, patience = "nccl" if device == "cuda" else "gloo", timedelta(seconds=timeout)
    dist.init_process_group(backend, store=board, rank=rank, world_size=size, timeout=patience)
    return Peers(rank, size, dist.all_reduce)


def interface_towards(host: str) -> str | None:
    with socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM
    ) as probe:
        probe.connect((host, 9))  # Picks a route, and sends nothing.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, each in interfaces if own in [one.address for one in each]), None)
