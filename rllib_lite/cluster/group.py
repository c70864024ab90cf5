"""A group of workers that one controller calls as if it were one object."""

import functools
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from rllib_lite.cluster.dispatch import Call, Dispatch, Registration, gather, registrations, scatter
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.pool import RayResourcePool
from rllib_lite.cluster.waiting import next_done, wait_for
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


class RayClassWithInitArgs:
    """A `Worker` subclass, with or without `@ray.remote`, and its constructor's arguments."""

    def __init__(self, cls: Any, *args: Any, **kwargs: Any) -> None:
        self.cls = getattr(cls, "__ray_actor_class__", cls)
        self.args, self.kwargs = args, kwargs
        if not (isinstance(self.cls, type) and issubclass(self.cls, Worker)):
            raise TypeError(f"cls is {self.cls!r}; give a subclass of rllib_lite.cluster.Worker")


class RayWorkerGroup:
    """One worker in each slot of a pool, or in its first `world_size` slots.

    `timeout` is the deadline in seconds of the start and of each later synchronous call. It can
    be set anew between calls. docs/worker-groups.md has examples.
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
        self._pool, self._cls = resource_pool, ray_cls_with_init.cls
        self._hosts: list[Any] = []
        self._open = False
        self.name_prefix = name_prefix or self._cls.__name__
        self.world_size = resource_pool.world_size if world_size is None else world_size
        self.timeout = timeout
        variables = {name: str(value) for name, value in (worker_env or {}).items()}
        if taken := [name for name in variables if name in SYSTEM_VARIABLES]:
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

        slots = self._pool._join()[: self.world_size]
        self._open = True
        # Ray titles an actor's process by its class, so `ps` shows the group's name.
        actor: Any = ray.remote(type(re.sub(r"\W", "_", self.name_prefix), (Host,), {}))
        runtime_env = {"runtime_env": {"env_vars": variables}} if variables else {}
        for slot in slots:
            self._hosts.append(actor.options(**slot, **runtime_env).remote())
        places = self._wait([host.locate.remote() for host in self._hosts])
        # Nodes on one machine share an address, so neighbours go by node id.
        nodes = [node for node, _, _ in places]
        _, address, port = places[0]
        for rank, (host, node) in enumerate(zip(self._hosts, nodes, strict=True)):
            local_rank, local_size = nodes[:rank].count(node), nodes.count(node)
            values = (rank, self.world_size, local_rank, local_size, local_size, address, port)
            host.set_environment.remote(dict(zip(SYSTEM_VARIABLES, map(str, values), strict=True)))
        self._wait([h.build.remote(worker.cls, *worker.args, **worker.kwargs) for h in self._hosts])

    def execute_all_async(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call every worker with the same arguments. Returns Ray's references in rank order."""
        return self._send(method, [(args, kwargs)] * self.world_size)

    def execute_all_sync(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._wait(self.execute_all_async(method, *args, **kwargs))

    def execute_rank_zero_async(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._send(method, [(args, kwargs)])[0]

    def execute_rank_zero_sync(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._wait([self.execute_rank_zero_async(method, *args, **kwargs)])[0]

    def execute_as_free(
        self, method: str, calls: Iterable[Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        """Give each list of arguments to the next free worker.

        Yields each call's position and result as it finishes. `calls` is read as workers free up.
        """
        self._check(method)
        waiting, free = enumerate(calls), list(reversed(range(self.world_size)))
        pending: dict[Any, tuple[str, float]] = {}
        owners = {}
        while True:
            while free and (call := next(waiting, None)):
                rank = free.pop()
                future = self._hosts[rank].call.remote(method, *call[1]).future()
                pending[future] = self._name(rank), time.monotonic() + (self.timeout or math.inf)
                owners[future] = rank, call[0]
            if not pending:
                return
            future = next_done(pending, self._pool.stop_flag)
            del pending[future]
            rank, position = owners.pop(future)
            free.append(rank)
            yield position, future.result()

    def close(self) -> None:
        """End the workers, frozen ones too, and free the pool unless another group uses it."""
        import ray

        hosts, self._hosts = self._hosts, []
        for host in hosts if EMBEDDED.reachable() else ():
            ray.kill(host)
        if self._open:
            self._open = False
            self._pool._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _dispatch(self, method: str, how: Registration, /, *args: Any, **kwargs: Any) -> Any:
        if how.mode is Dispatch.BROADCAST:
            return self.execute_all_sync(method, *args, **kwargs)
        if how.mode is Dispatch.RANK_ZERO:
            return self.execute_rank_zero_sync(method, *args, **kwargs)
        return gather(self._wait(self._send(method, scatter(how, (args, kwargs), self.world_size))))

    def _send(self, method: str, calls: Sequence[Call]) -> list[Any]:
        self._check(method)
        pairs = zip(self._hosts, calls, strict=False)
        return [host.call.remote(method, *args, **kwargs) for host, (args, kwargs) in pairs]

    def _check(self, method: str) -> None:
        if not self._open:
            raise RuntimeError(f"the group {self.name_prefix} is closed")
        if not callable(getattr(self._cls, method, None)):
            hint = did_you_mean(method, dir(self._cls))
            raise AttributeError(f"{self._cls.__name__} has no method {method}.{hint}")

    def _wait(self, refs: Sequence[Any]) -> list[Any]:
        return wait_for(
            {self._name(rank): ref for rank, ref in enumerate(refs)},
            self.timeout,
            self._pool.stop_flag,
        )

    def _name(self, rank: int) -> str:
        return f"{self.name_prefix} rank {rank}"
