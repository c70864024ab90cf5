"""Reserved room on a cluster, which one or several worker groups then use."""

import time
from collections.abc import Sequence
from typing import Any

from rllib_lite.cluster.connecting import is_connected
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.errors import CapacityError


class RayResourcePool:
    """EnvSlots for processes: `[4, 2]` is four on one node and two on one node.

    Nothing is reserved until a group uses the pool, and it is freed when the last group closes.
    Up to `max_colocate_count` groups share each slot's CPU and GPU. If Ray is not running, an
    embedded one is started, and lasts until the process ends.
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
        self.process_on_nodes, self.use_gpu = list(process_on_nodes), use_gpu
        self._slot = {name: n for name, n in (("CPU", cpus_per_process), ("GPU", +use_gpu)) if n}
        if cpus_per_process < 0 or not self._slot:
            raise ValueError(f"cpus_per_process is {cpus_per_process}; give more than 0")
        self._most_groups, self._timeout = max_colocate_count, timeout
        self._placements: list[Any] = []
        self._groups = 0
        self.stop_flag = StopFlag()

    @property
    def world_size(self) -> int:
        return sum(self.process_on_nodes)

    def _join(self) -> list[dict[str, Any]]:
        """Add a group. Returns the actor options for each slot."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        if self._groups == self._most_groups:
            raise CapacityError(
                f"the pool already holds {self._groups} groups; close one or raise "
                "max_colocate_count"
            )
        if not self._placements:
            self._reserve()
        self._groups += 1
        # Whole slots would leave a second group waiting for ever. Ray counts in steps of 0.0001.
        share = {
            f"num_{name.lower()}s": int(self._slot.get(name, 0) / self._most_groups * 1e4) / 1e4
            for name in ("CPU", "GPU")
        }
        return [
            {"scheduling_strategy": PlacementGroupSchedulingStrategy(placement, index), **share}
            for placement, count in zip(self._placements, self.process_on_nodes, strict=True)
            for index in range(count)
        ]

    def _leave(self) -> None:
        self._groups -= 1
        if not self._groups:
            self._free()

    def _reserve(self) -> None:
        import ray

        if not is_connected():
            EMBEDDED.start()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = [
            min(int(node.get(name, 0) / amount + 1e-9) for name, amount in self._slot.items())
            for node in nodes
        ]
        # Ray waits for ever on a request that cannot fit, so rule the hopeless ones out first.
        if max(self.process_on_nodes) > max(room, default=0) or self.world_size > sum(room):
            has = ", ".join(self._amounts(node) for node in nodes)
            raise CapacityError(f"{self._request()}, but the cluster's nodes have {has}")
        try:
            for count in self.process_on_nodes:
                bundles = [dict(self._slot) for _ in range(count)]
                self._placements.append(ray.util.placement_group(bundles, "STRICT_PACK"))
            placed = self._wait_until_placed()
        except BaseException:
            self._free()
            raise
        if not placed:
            self._free()
            raise CapacityError(
                f"{self._request()}, but found no room in {self._timeout:g} s: the cluster's nodes "
                f"have {', '.join(self._amounts(node) for node in nodes)}, of which "
                f"{self._amounts(ray.available_resources())} are free"
            )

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

        placements, self._placements = self._placements, []
        # A placement group that is merely dropped keeps its resources.
        for placement in placements if EMBEDDED.reachable() else ():
            ray.util.remove_placement_group(placement)

    def _request(self) -> str:
        total = {name: amount * self.world_size for name, amount in self._slot.items()}
        return f"asked for {self._amounts(total)}, as {self.process_on_nodes} processes per node"

    def _amounts(self, resources: dict[str, float]) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}s" for name in self._slot)
