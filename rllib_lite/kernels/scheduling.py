"""Sharing many updates among any number of threads, without a lock.

An update has phases, each cut into fixed jobs. A thread takes a job only when it can begin, so one
that is held up between jobs is not waited for.
"""

from numpy import ndarray

from rllib_lite.kernels.compiling import inner
from rllib_lite.kernels.vectors import count_up, count_up_from, give_way, read_counter

TAKEN, DONE, HALTED, COUNTERS = 0, 16, 32, 48
"""Jobs that have been taken, those that are done, and whether no further update is to begin."""


@inner
def next_job(counters: ndarray, phases: tuple[int, ...], updates: int) -> tuple[int, int, int]:
    """Its update, its phase and its number in that, or an update of -1 once all is done.

    `phases` has the number of jobs in each. The caller does the job, and then calls `finish`.
    """
    while True:
        done, ticket = read_counter(counters, DONE), read_counter(counters, TAKEN)
        (update, job), phase = divmod(ticket, sum(phases)), 0
        if update == updates or (job == 0 and read_counter(counters, HALTED)):
            if done == ticket:
                return -1, 0, 0
            give_way()
            continue
        while job >= phases[phase]:
            job, phase = job - phases[phase], phase + 1
        if done < ticket - job:
            give_way()
        elif count_up_from(counters, TAKEN, ticket):
            return update, phase, job


@inner
def finish(counters: ndarray) -> None:
    count_up(counters, DONE)
