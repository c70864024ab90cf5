"""Student's t against its printed tables, and the interval of a mean."""

import numpy as np
import pytest

from rllib_lite.base.intervals import mean_interval, t_bound


@pytest.mark.parametrize(
    ("confidence", "freedom", "tabled"),
    [
        (0.95, 1, 12.706),
        (0.95, 2, 4.303),
        (0.95, 30, 2.042),
        (0.99, 9, 3.250),
        (0.95, 10**6, 1.960),
    ],
)
def test_students_bounds(confidence, freedom, tabled):
    assert t_bound(confidence, freedom) == pytest.approx(tabled, abs=6e-4)


def test_the_interval_of_a_mean():
    # The standard error is 1 / sqrt(3), and 4.303 of them make 2.484.
    assert mean_interval(np.array([1.0, 2.0, 3.0])) == pytest.approx((-0.484, 4.484), abs=1e-3)
    assert mean_interval(np.array([5.0, 5.0])) == (5, 5)
    assert mean_interval(np.array([5.0])) is None
