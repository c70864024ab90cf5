"""Worker processes that are forked from one loaded child."""

import os
import signal
import subprocess
import sys
import time

import cloudpickle
import psutil
import pytest
from runs import eventually
from victims import is_alive

from rllib_lite import kernels
from rllib_lite.errors import ClusterError
from rllib_lite.workers.hosts.forks import Fork, LoadedProcesses

ORPHAN = "sleep 60 > /dev/null & echo $!"


def call(fork, function):
    return fork.start(cloudpickle.dumps(lambda state: function()), 60)()


def test_each_run_gets_a_clean_fork_of_one_child_until_that_is_lost():
    with LoadedProcesses() as loaded:
        first = Fork(loaded)
        child = psutil.Process(call(first, os.getppid))
        call(first, lambda: setattr(sys, "left_behind", True))
        simulator = psutil.Process(
            call(first, lambda: int(subprocess.check_output(ORPHAN, shell=True)))
        )
        call(first, lambda: kernels.why_unavailable("acting"))
        first.close()
        eventually(lambda: not is_alive(simulator), 10)

        second = Fork(loaded)
        assert call(second, lambda: (os.getppid(), hasattr(sys, "left_behind"))) == (
            child.pid,
            False,
        )
        assert call(second, lambda: "rllib_lite.kernels.acting" in sys.modules)
        first.close()  # Each role of a run closes the process.
        with pytest.raises(ClusterError, match="signal 15"):
            call(second, lambda: signal.raise_signal(signal.SIGTERM))
        second.close()

        busy = Fork(loaded)
        fork = psutil.Process(call(busy, os.getpid))
        busy.start(cloudpickle.dumps(lambda state: time.sleep(60)), 60)
        busy.close()
        eventually(lambda: not (is_alive(fork) or is_alive(child)), 10)
