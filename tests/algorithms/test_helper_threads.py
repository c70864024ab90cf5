"""The threads that help with a kernel."""

import os

import pytest

from rllib_lite.algorithms.backends.helper_threads import HelperThreads


@pytest.fixture
def cores():
    """The cores that this thread may use. It gets them all back after the test."""
    allowed = os.sched_getaffinity(0)
    yield allowed
    os.sched_setaffinity(0, allowed)


def cores_of_a_helper(helpers):
    return helpers.start([lambda: os.sched_getaffinity(0)])[0].result()


def test_a_helper_leaves_one_core_to_its_caller(cores):
    helpers = HelperThreads(1)
    cores_of_a_helper(helpers)  # This starts the thread.
    assert len(cores_of_a_helper(helpers)) == max(len(cores) - 1, 1)
    assert os.sched_getaffinity(0) == cores


def test_a_helper_shares_the_only_core(cores):
    only_core = {min(cores)}
    os.sched_setaffinity(0, only_core)
    helpers = HelperThreads(1)
    assert [cores_of_a_helper(helpers), cores_of_a_helper(helpers)] == [only_core, only_core]
