"""Running the members of a sweep or a search at the same time, as far as there is room.

Each member is a thread of the flow's process. The threads mostly wait, since the collecting and
the training happen in the members' workers.
"""

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from rllib_lite.cluster.stopping import StopFlag

T = TypeVar("T")
_POLL_SECONDS = 0.2


class Room(NamedTuple):
    """An amount of capacity: what one job needs, or what all jobs together may use."""

    runs: int
    cpus: int
    gpus: int


def side_by_side(
    jobs: Sequence[tuple[Callable[[], T], Room]], room: Room, stop_flag: StopFlag
) -> list[T]:
    """Run each job in a thread, and return their results in the order of `jobs`.

    Args:
        jobs: Each function with the capacity that it needs. They begin in this order, and one
            that needs more than `room` runs alone.
        room: The capacity that the running jobs share.
        stop_flag: A flag that the jobs check wherever they wait. It is set if this thread is
            interrupted or a job raises, and the running jobs are then waited for.
    """
    futures: list[Future[T]] = []
    running: dict[Future[T], Room] = {}
    threads: list[threading.Thread] = []

    def record_thread() -> None:
        threads.append(threading.current_thread())

    def wait_for_a_job() -> None:
        done, _ = concurrent.futures.wait(running, _POLL_SECONDS, "FIRST_COMPLETED")
        for future in done:
            del running[future]
            future.result()  # Raises the job's error.

    # A pool's threads last to the end, as they must: Ray's daemons die with the thread that
    # started them.
    with ThreadPoolExecutor(room.runs, "member", initializer=record_thread) as pool:
        try:
            for job, needs in jobs:
                while running and not _fits([*running.values(), needs], room):
                    wait_for_a_job()
                # The context tells Prefect which flow run the job's subflow belongs to.
                future = pool.submit(contextvars.copy_context().run, job)
                futures.append(future)
                running[future] = needs
            while running:
                wait_for_a_job()
        except BaseException as error:
            # A Cancel or a Pause must reach the jobs as what it is. An error must not, since
            # they would take it for their own.
            stop_flag.set(KeyboardInterrupt() if isinstance(error, Exception) else error)
            pool.shutdown(wait=False, cancel_futures=True)
            # The pool would not wait for a thread that it was starting when the interrupt came.
            for thread in threads:
                thread.join()
            raise
    return [future.result() for future in futures]


def _fits(needs: Collection[Room], room: Room) -> bool:
    return (
        sum(need.runs for need in needs) <= room.runs
        and sum(need.cpus for need in needs) <= room.cpus
        and sum(need.gpus for need in needs) <= room.gpus
    )
