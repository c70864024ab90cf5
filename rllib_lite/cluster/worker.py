"""The remote side of a `RayWorkerGroup`: the base class of workers, and the actor round each."""

import os
import socket
from typing import Any


class Worker:
    """Base of the classes that a `RayWorkerGroup` runs. Both fields are set before `__init__`."""

    rank: int = 0
    world_size: int = 1


class Host:
    """The Ray actor that holds one worker.

    A worker's local rank depends on where Ray put it, so the process starts first and the user's
    class is imported and built only when its environment is complete.
    """

    def locate(self) -> tuple[str, str, int]:
        """The node's id, its address and a free port on it."""
        import ray

        address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family) as probe:
            probe.bind((address, 0))
            return ray.get_runtime_context().get_node_id(), address, probe.getsockname()[1]

    def set_environment(self, variables: dict[str, str]) -> None:
        """Set environment variables in the actor's process."""
        os.environ.update(variables)

    def build(self, _cls: type[Worker], *args: Any, **kwargs: Any) -> None:
        """Construct the worker, with its `rank` and `world_size` set before its `__init__` runs."""
        worker = _cls.__new__(_cls)
        vars(worker).update(rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
        _cls.__init__(worker, *args, **kwargs)
        self._worker = worker

    def call(self, _method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the worker. The underscore keeps `_method` apart from its keywords."""
        return getattr(self._worker, _method)(*args, **kwargs)
