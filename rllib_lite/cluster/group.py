"""A group of workers that one controller calls as if it were one object.

Each worker is a Ray actor in a `RayResourcePool`, and gets the environment variables that
`torch.distributed` expects. The names follow verl's, so that its users find their way.
"""

import functools
import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from rllib_lite.cluster.dispatch import (
    Arguments,
    Dispatch,
    Registration,
    gather,
    registrations,
    scatter,
)
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.pool import RayResourcePool
from rllib_lite.cluster.waiting import Awaited, next_done, wait_for
from rllib_lite.cluster.worker import Host, Worker
from rllib_lite.errors import did_you_mean

SYSTEM_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "RAY_LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
"""The environment variables that a group sets in each worker."""


class RayClassWithInitArgs:
    """A `Worker` subclass, with or without `@ray.remote`, and its constructor's arguments."""

    def __init__(self, cls: Any, *args: Any, **kwargs: Any) -> None:
        self.cls = getattr(cls, "__ray_actor_class__", cls)
        self.args = args
        self.kwargs = kwargs
        if not (isinstance(self.cls, type) and issubclass(self.cls, Worker)):
            raise TypeError(f"cls is {self.cls!r}; give a subclass of rllib_lite.cluster.Worker")


class RayWorkerGroup:
    """Starts one worker for each process of a pool. docs/worker-groups.md has examples.

    Each method that the worker class marks with `@register` becomes a method of the group.

    Args:
        resource_pool: The CPUs and GPUs that the workers run on.
        ray_cls_with_init: The worker class and its constructor's arguments.
        name_prefix: The workers' name in errors and in `ps`. By default that of their class.
        worker_env: More environment variables for each worker.
        world_size: Start only this many workers, in the pool's first places.
        timeout: The deadline in seconds of the start and of each later synchronous call. The
            attribute can be set anew between calls.
    """

    def __init__(
        self,
        resource_pool: RayResourcePool,
        ray_cls_with_init: RayClassWithInitArgs,
        name_prefix: str | None = None,
        worker_env: Mapping[str, str] | None = None,
        *,
        world_size: int | None = None,
        timeout: float | None = None,
    ) -> None:
        self._pool = resource_pool
        self._cls = ray_cls_with_init.cls
        self._hosts: list[Any] = []
        """One Ray actor for each rank. Each holds a worker."""
        self._open = False
        self.name_prefix = name_prefix or self._cls.__name__
        self.world_size = resource_pool.world_size if world_size is None else world_size
        self.timeout = timeout
        variables = {name: str(value) for name, value in (worker_env or {}).items()}
        taken = [name for name in variables if name in SYSTEM_VARIABLES]
        if taken:
            raise ValueError(
                f"worker_env would override {', '.join(taken)}, which the group sets; leave it out"
            )
        if not 1 <= self.world_size <= resource_pool.world_size:
            raise ValueError(f"world_size is {world_size}; give 1 to {resource_pool.world_size}")
        for name, registration in registrations(self._cls).items():
            if hasattr(self, name):
                raise ValueError(f"a group has its own {name}; rename {self._cls.__name__}.{name}")
            setattr(self, name, functools.partial(self._dispatch, name, registration))
        try:
            self._start(ray_cls_with_init, variables)
        except BaseException:
            self.close()
            raise

    def _start(self, worker: RayClassWithInitArgs, variables: dict[str, str]) -> None:
        import ray

        actor_options = self._pool._add_group()[: self.world_size]
        self._open = True
        # Ray titles an actor's process by its class, so `ps` shows the group's name.
        class_name = re.sub(r"\W", "_", self.name_prefix)
        actor_class: Any = ray.remote(type(class_name, (Host,), {}))
        runtime_env = {"runtime_env": {"env_vars": variables}} if variables else {}
        for options in actor_options:
            self._hosts.append(actor_class.options(**options, **runtime_env).remote())
        self._set_system_variables()
        self._wait(
            [host.build.remote(worker.cls, *worker.args, **worker.kwargs) for host in self._hosts]
        )

    def _set_system_variables(self) -> None:
        """Tell each actor its ranks, which depend on where Ray put it, and where rank 0 is."""
        locations = self._wait([host.locate.remote() for host in self._hosts])
        # Nodes on one machine share an address, so neighbours go by node id.
        node_ids = [node_id for node_id, _, _ in locations]
        _, master_address, master_port = locations[0]
        for rank, host in enumerate(self._hosts):
            local_rank = node_ids[:rank].count(node_ids[rank])
            local_size = node_ids.count(node_ids[rank])
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": str(self.world_size),
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(local_size),
                "RAY_LOCAL_WORLD_SIZE": str(local_size),
                "MASTER_ADDR": str(master_address),
                "MASTER_PORT": str(master_port),
            }
            host.set_environment.remote(variables)

    def execute_all_async(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call every worker with the same arguments. Returns Ray's references in rank order."""
        return self._send(method, [Arguments(args, kwargs)] * self.world_size)

    def execute_all_sync(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call every worker with the same arguments. Returns their results in rank order."""
        return self._wait(self.execute_all_async(method, *args, **kwargs))

    def execute_rank_zero_async(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call rank 0 alone. Returns Ray's reference to its result."""
        return self._send(method, [Arguments(args, kwargs)])[0]

    def execute_rank_zero_sync(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call rank 0 alone. Returns its result."""
        return self._wait([self.execute_rank_zero_async(method, *args, **kwargs)])[0]

    def execute_as_free(
        self, method: str, calls: Iterable[Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        """Give each list of arguments to the next free worker.

        Yields each call's position and result as it finishes. `calls` is read as workers free up.
        """
        self._check(method)
        unsent = enumerate(calls)
        free_ranks = list(reversed(range(self.world_size)))  # Taken from the end: rank 0 first.
        pending: dict[Any, Awaited] = {}
        rank_and_position = {}
        while True:
            for position, args in itertools.islice(unsent, len(free_ranks)):
                rank = free_ranks.pop()
                future = self._hosts[rank].call.remote(method, *args).future()
                deadline = time.monotonic() + (self.timeout or math.inf)
                pending[future] = Awaited(self._name(rank), deadline)
                rank_and_position[future] = (rank, position)
            if not pending:
                return
            future = next_done(pending, self._pool.stop_flag)
            del pending[future]
            rank, position = rank_and_position.pop(future)
            free_ranks.append(rank)
            yield position, future.result()

    def close(self) -> None:
        """End the workers, frozen ones too, and free the pool unless another group uses it."""
        import ray

        hosts = self._hosts
        self._hosts = []
        if EMBEDDED.reachable():
            for host in hosts:
                ray.kill(host)
        if self._open:
            self._open = False
            self._pool._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _dispatch(
        self, method: str, registration: Registration, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a registered method as its mode says."""
        if registration.mode is Dispatch.BROADCAST:
            return self.execute_all_sync(method, *args, **kwargs)
        if registration.mode is Dispatch.RANK_ZERO:
            return self.execute_rank_zero_sync(method, *args, **kwargs)
        refs = self._send(method, scatter(registration, Arguments(args, kwargs), self.world_size))
        return gather(self._wait(refs))

    def _send(self, method: str, calls: Sequence[Arguments]) -> list[Any]:
        """Start one call on each worker from rank 0 on, until `calls` run out."""
        self._check(method)
        return [
            host.call.remote(method, *call.args, **call.kwargs)
            for host, call in zip(self._hosts, calls, strict=False)
        ]

    def _check(self, method: str) -> None:
        if not self._open:
            raise RuntimeError(f"the group {self.name_prefix} is closed")
        if not callable(getattr(self._cls, method, None)):
            hint = did_you_mean(method, dir(self._cls))
            raise AttributeError(f"{self._cls.__name__} has no method {method}.{hint}")

    def _wait(self, refs: Sequence[Any]) -> list[Any]:
        named_refs = {self._name(rank): ref for rank, ref in enumerate(refs)}
        return wait_for(named_refs, self.timeout, self._pool.stop_flag)

    def _name(self, rank: int) -> str:
        return f"{self.name_prefix} rank {rank}"
