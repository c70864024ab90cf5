"""The order in which training plays the problems of a data set."""

from hypothesis import given
from hypothesis import strategies as st

from rllib_lite.base.seeds import shuffled_problem


def epoch(seed, number, count):
    """The indices of the problems, in the order in which epoch `number` plays them."""
    return [shuffled_problem(seed, number * count + place, count) for place in range(count)]


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 300))
def test_an_epoch_plays_each_row_once(seed, number, count):
    assert sorted(epoch(seed, number, count)) == list(range(count))


def test_the_order_depends_on_the_seed_and_the_epoch():
    orders = [epoch(0, 0, 50), epoch(0, 1, 50), epoch(1, 0, 50), list(range(50))]
    assert len({tuple(order) for order in orders}) == 4
