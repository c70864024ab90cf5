"""Sharing a series of updates among any number of threads, without a lock.

An update has phases, each cut into a fixed number of jobs. All jobs are numbered in order, and
threads claim them through atomic counters. A job can be claimed only once all earlier phases are
done, so a thread that is held up between jobs is never waited for.
"""

from numpy import ndarray

from rllib_lite.kernels.compiling import inner
from rllib_lite.kernels.vectors import (
    atomic_increment,
    atomic_read,
    compare_and_increment,
    sched_yield,
)

# Positions in the array of counters, which lie on separate cache lines.
_CLAIMED = 0  # How many jobs have been claimed.
_DONE = 16  # How many jobs are done.
_HALTED = 32  # Above zero if no further update is to begin.
_WAITS_BEFORE_YIELDING = 20_000
"""About 0.2 ms. Another process on the core, however nice, would keep it ten times as long."""
COUNTERS = 48
"""The length of the int64 array of zeros that the threads of one call share."""


@inner
def _wait(waits: int) -> int:
    """Wait a moment for other threads, after so many earlier `waits`. Returns their new number."""
    if waits >= _WAITS_BEFORE_YIELDING:
        sched_yield()
    return waits + 1


@inner
def next_job(
    counters: ndarray, jobs_per_phase: tuple[int, ...], updates: int
) -> tuple[int, int, int]:
    """Wait for a job that can begin, and claim it. The caller does it, and then calls `finish_job`.

    Returns the job's update, its phase, and its number within the phase. The update is -1 once all
    `updates` are done, or the work has been halted.
    """
    waits = 0
    while True:
        done = atomic_read(counters, _DONE)
        claimed = atomic_read(counters, _CLAIMED)
        update, job = divmod(claimed, sum(jobs_per_phase))
        if update == updates or (job == 0 and atomic_read(counters, _HALTED)):
            # No job is left, but other threads may still be busy with theirs.
            if done == claimed:
                return -1, 0, 0
            waits = _wait(waits)
            continue

        phase = 0
        while job >= jobs_per_phase[phase]:
            job -= jobs_per_phase[phase]
            phase += 1
        jobs_before_phase = claimed - job
        if done < jobs_before_phase:
            waits = _wait(waits)
        elif compare_and_increment(counters, _CLAIMED, claimed):
            return update, phase, job


@inner
def finish_job(counters: ndarray) -> None:
    """Report that the job from `next_job` is done."""
    atomic_increment(counters, _DONE)


@inner
def halt(counters: ndarray) -> None:
    """Let no update begin after the present one."""
    atomic_increment(counters, _HALTED)
