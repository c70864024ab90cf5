"""Reserving CPUs and GPUs on a Ray cluster, for one or several worker groups to use.

A pool is a Ray placement group for each node that it asks for, with a bundle for each process.
"""

import time
from collections.abc import Sequence
from typing import Any

from rllib_lite.cluster.connecting import is_connected
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.errors import CapacityError

_RAY_UNITS = 1e4
"""Ray counts a CPU or a GPU in steps of 0.0001."""


class RayResourcePool:
    """CPUs and GPUs for a number of worker processes.

    Nothing is reserved until a group uses the pool, and it is freed when the last group closes.
    If Ray is not running, an embedded one is started, and lasts until the process ends.

    Args:
        process_on_nodes: `[4, 2]` is four processes on one node and two on one node.
        use_gpu: Reserve a GPU for each process.
        max_colocate_count: How many groups may share each process's CPUs and GPU.
        cpus_per_process: The CPUs to reserve for each process. With a GPU it may be 0.
        timeout: How many seconds to wait for resources that others are using.
    """

    def __init__(
        self,
        process_on_nodes: Sequence[int],
        use_gpu: bool = False,
        *,
        max_colocate_count: int = 10,
        cpus_per_process: float = 1,
        timeout: float = 5,
    ) -> None:
        if not process_on_nodes or any(not isinstance(n, int) or n < 1 for n in process_on_nodes):
            raise ValueError(
                f"process_on_nodes is {process_on_nodes}; give counts of 1 or more, such as [4]"
            )
        self.process_on_nodes = list(process_on_nodes)
        self.use_gpu = use_gpu
        self._bundle: dict[str, float] = {}
        """The resources of one process."""
        if cpus_per_process:
            self._bundle["CPU"] = cpus_per_process
        if use_gpu:
            self._bundle["GPU"] = int(use_gpu)
        if cpus_per_process < 0 or not self._bundle:
            raise ValueError(f"cpus_per_process is {cpus_per_process}; give more than 0")
        self._max_groups = max_colocate_count
        self._timeout = timeout
        self._placements: list[Any] = []
        self._group_count = 0
        self.stop_flag = StopFlag()
        """Interrupts the waits of the pool and of its groups. Several pools may be given one."""

    @property
    def world_size(self) -> int:
        """The number of processes on all nodes together."""
        return sum(self.process_on_nodes)

    def _add_group(self) -> list[dict[str, Any]]:
        """Add a group, reserving the resources for the first. Returns each actor's options."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        if self._group_count == self._max_groups:
            raise CapacityError(
                f"the pool already holds {self._group_count} groups; close one or raise "
                "max_colocate_count"
            )
        if not self._placements:
            self._reserve()
        self._group_count += 1
        share = {"num_cpus": self._share_of("CPU"), "num_gpus": self._share_of("GPU")}
        actor_options = []
        for placement, count in zip(self._placements, self.process_on_nodes, strict=True):
            for bundle_index in range(count):
                strategy = PlacementGroupSchedulingStrategy(placement, bundle_index)
                actor_options.append({"scheduling_strategy": strategy, **share})
        return actor_options

    def _share_of(self, resource: str) -> float:
        """An actor's part of its bundle. All of it would leave a second group waiting for ever."""
        share = self._bundle.get(resource, 0) / self._max_groups
        return int(share * _RAY_UNITS) / _RAY_UNITS

    def _leave(self) -> None:
        """Remove a group, freeing the resources after the last."""
        self._group_count -= 1
        if not self._group_count:
            self._free()

    def _reserve(self) -> None:
        import ray

        if not is_connected():
            EMBEDDED.start()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        capacities = [self._processes_that_fit(node) for node in nodes]
        node_amounts = ", ".join(self._amounts(node) for node in nodes)
        # Ray waits for ever on a request that cannot fit, so rule the hopeless ones out first.
        exceeds_every_node = max(self.process_on_nodes) > max(capacities, default=0)
        if exceeds_every_node or self.world_size > sum(capacities):
            raise CapacityError(f"{self._request()}, but the cluster's nodes have {node_amounts}")
        try:
            for count in self.process_on_nodes:
                bundles = [dict(self._bundle) for _ in range(count)]
                self._placements.append(ray.util.placement_group(bundles, "STRICT_PACK"))
            is_placed = self._wait_until_placed()
        except BaseException:
            self._free()
            raise
        if not is_placed:
            self._free()
            raise CapacityError(
                f"{self._request()}, but found no room in {self._timeout:g} s: the cluster's nodes "
                f"have {node_amounts}, of which {self._amounts(ray.available_resources())} are free"
            )

    def _processes_that_fit(self, node: dict[str, float]) -> int:
        # The small addend keeps a quotient such as 0.3 / 0.1 from being rounded down to 2.
        return min(int(node.get(name, 0) / amount + 1e-9) for name, amount in self._bundle.items())

    def _wait_until_placed(self) -> bool:
        deadline = time.monotonic() + self._timeout
        for placement in self._placements:
            while not placement.wait(1):
                self.stop_flag.check()
                EMBEDDED.check()
                if time.monotonic() > deadline:
                    return False
        return True

    def _free(self) -> None:
        import ray

        placements = self._placements
        self._placements = []
        # A placement group that is merely dropped keeps its resources.
        if EMBEDDED.reachable():
            for placement in placements:
                ray.util.remove_placement_group(placement)

    def _request(self) -> str:
        """What the pool asks for, in words."""
        total = {name: amount * self.world_size for name, amount in self._bundle.items()}
        return f"asked for {self._amounts(total)}, as {self.process_on_nodes} processes per node"

    def _amounts(self, resources: dict[str, float]) -> str:
        """The kinds of `resources` that the pool uses, in words: "4 CPUs and 2 GPUs"."""
        return " and ".join(f"{resources.get(name, 0):g} {name}s" for name in self._bundle)
