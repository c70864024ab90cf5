"""The rendezvous of several learners, after which they can sum their gradients.

They share nothing but a network. Rank 0 serves a small key-value store, through which
`torch.distributed` exchanges their addresses.
"""

import os
import socket
import threading
import time
from datetime import timedelta
from multiprocessing.managers import BaseManager
from typing import Any, cast

import psutil
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rllib_lite.base.peers import ALONE, Peers

_POLL_SECONDS = 0.02


class _RendezvousStore(dist.Store):
    """A dict that rank 0 serves at `address`, to those who know the secret `key`.

    torch's own `TCPStore` lets anyone in, and asks DNS about each client, even on loopback.
    """

    def __init__(self, address: tuple[str, int], key: str, serves: bool, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        entries: dict[str, bytes] = {}

        class Manager(BaseManager):
            """A class for this store alone, since `register` changes the class."""

        Manager.register("entries", lambda: entries)
        manager: Any = Manager(address, key.encode())
        self._entries: Any = entries
        if serves:
            threading.Thread(target=manager.get_server().serve_forever, daemon=True).start()
        else:
            self._entries = self._poll(lambda: _remote_entries(manager))

    def set(self, key: str, value: Any) -> None:
        """Publish `value` to all learners."""
        self._entries.update({key: value.encode() if isinstance(value, str) else bytes(value)})

    def get(self, key: str) -> bytes:
        """Wait until some learner has set `key`, and return its value."""
        return self._poll(lambda: self._entries.get(key))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        """Wait until all `keys` are set. The store's own timeout holds, not this one."""
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        """Whether all `keys` are set."""
        return all(self._entries.get(key) is not None for key in keys)

    def _poll(self, attempt: Any) -> Any:
        """The first result of `attempt()` that is not None."""
        deadline = time.monotonic() + self._timeout
        while True:
            result = attempt()
            if result is not None:
                return result
            if time.monotonic() > deadline:
                raise TimeoutError("the other learners did not come")
            time.sleep(_POLL_SECONDS)


_STORES: list[_RendezvousStore] = []
"""Every store of this process, since torch does not keep the Python half of one alive."""


def _remote_entries(manager: Any) -> Any:
    """A proxy for rank 0's dict, or None if rank 0 is not listening yet."""
    try:
        manager.connect()
    except ConnectionRefusedError:
        return None
    return manager.entries()


def meet_peers(
    key: str, device: str, rank: int, size: int, timeout: float, *, shards: bool = False
) -> Peers:
    """Join the process group of all learners, at the address in MASTER_ADDR and MASTER_PORT.

    Args:
        key: A secret that all the learners have.
        device: "cuda" to exchange through NCCL. Otherwise gloo is used.
        rank: This learner's number, from 0.
        size: The number of learners.
        timeout: How many seconds to wait for the others, now and in each later exchange.
        shards: Whether the learners are going to shard the model among them.
    """
    if size == 1:
        return ALONE
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    # gloo and NCCL would otherwise go by the machine's name, which may stand for any address.
    interface = interface_towards(host)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store = _RendezvousStore((host, port), key, serves=rank == 0, timeout=timeout)
    _STORES.append(store)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    # Not `init_device_mesh`, which picks the GPU by LOCAL_RANK. Ray shows each learner only one.
    world = cast(dist.ProcessGroup, dist.group.WORLD)
    mesh = DeviceMesh.from_group(world, device) if shards else None
    return Peers(rank, size, dist.all_reduce, mesh)


def interface_towards(host: str) -> str | None:
    """The name of the network interface through which this machine reaches `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # Picks a route, and sends nothing.
        local_address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == local_address for entry in addresses):
            return name
    return None
