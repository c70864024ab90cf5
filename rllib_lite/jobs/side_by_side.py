"""Doing several runs at once, each in a thread of the flow's process, as far as there is room."""

import concurrent.futures
import contextvars
import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.2


class Room(NamedTuple):
    runs: int
    cpus: int
    gpus: int


def side_by_side(jobs: Sequence[tuple[Callable[[], T], Room]], room: Room) -> list[T]:
    """Each job comes with what it needs. They begin in order, and one that cannot fit goes alone.

    Whatever interrupts this thread is raised in the jobs too, which are waited for.
    """
    futures, under_way, threads = list[Future[T]](), dict[Future[T], Room](), set[int]()

    def do(job: Callable[[], T]) -> T:
        threads.add(threading.get_ident())
        try:
            return job()
        finally:
            threads.discard(threading.get_ident())

    def wait_for_one() -> None:
        done, _ = concurrent.futures.wait(under_way, _POLL_SECONDS, "FIRST_COMPLETED")
        for future in done:
            del under_way[future]
            future.result()

    def fits(needs: Room) -> bool:
        taken = map(sum, zip(needs, *under_way.values(), strict=True))
        return all(own <= most for own, most in zip(taken, room, strict=True))

    # Its threads last to the end, as they must: Ray's daemons die with the one that starts them.
    with ThreadPoolExecutor(room.runs, "member") as pool:
        try:
            for job, needs in jobs:
                while under_way and not fits(needs):
                    wait_for_one()
                futures.append(future := pool.submit(contextvars.copy_context().run, do, job))
                under_way[future] = needs
            while under_way:
                wait_for_one()
        except BaseException as stop:
            kind = type(stop) if isinstance(stop, KeyboardInterrupt) else KeyboardInterrupt
            pool.shutdown(wait=False, cancel_futures=True)
            for thread in [*threads]:
                raising = ctypes.c_ulong(thread), ctypes.py_object(kind)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(*raising)
            raise
    return [future.result() for future in futures]
