"""Counting the connected Ray cluster's nodes, CPUs and GPUs, and running checks on each node."""

from collections.abc import Callable, Sequence
from typing import Any

from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.cluster.waiting import wait_for


def gpu_count() -> int:
    """The number of GPUs in the cluster, whether or not they are in use."""
    import ray

    return int(ray.cluster_resources().get("GPU", 0))


def cpu_count() -> int:
    """The number of CPUs in the cluster, whether or not they are in use."""
    import ray

    return int(ray.cluster_resources().get("CPU", 0))


def free_cpu_count() -> int:
    """The number of CPUs in the cluster that nothing has reserved."""
    import ray

    return int(ray.available_resources().get("CPU", 0))


def node_count() -> int:
    """The number of live nodes, the head among them, or 0 if the head does not answer."""
    import ray

    try:
        return sum(node["Alive"] for node in ray.nodes())
    except Exception:
        return 0


def try_on_nodes(
    steps: Sequence[Callable[[], object]], timeout: float, stop_flag: StopFlag
) -> dict[str, tuple[int, str]]:
    """Call `steps` in order on each node that can hold a worker, unless the only one is here.

    For each node where one fails, by its name, returns that step's position and its error. Being
    unpickled is part of a step, so an earlier one can prepare the import path for a later one.
    `timeout` is the seconds to wait for all nodes, and `stop_flag` ends that wait early.
    """
    import ray
    from ray.util.client import ray as client
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Nested, so that it is sent by value and runs on a node that lacks this package too.
    def attempt(pickles: list[bytes]) -> tuple[int, str] | None:
        import pickle

        for position, step in enumerate(pickles):
            try:
                pickle.loads(step)()
            except Exception as error:
                return position, f"{type(error).__name__}: {error}"
        return None

    nodes = [node for node in ray.nodes() if node["Alive"]]
    addresses = [node["NodeManagerAddress"] for node in nodes]
    if not client.is_connected() and addresses == [ray.util.get_node_ip_address()]:
        return {}
    pickles = [ray.cloudpickle.dumps(step) for step in steps]
    remote_attempt: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(attempt)
    refs = {}
    for node in nodes:
        if "CPU" in node["Resources"] or "GPU" in node["Resources"]:
            name = "node {NodeManagerHostname} ({NodeManagerAddress}, {NodeID:.8})".format(**node)
            on_this_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            refs[name] = remote_attempt.options(scheduling_strategy=on_this_node).remote(pickles)
    failures = wait_for(refs, timeout, stop_flag)
    return {name: failure for name, failure in zip(refs, failures, strict=True) if failure}
