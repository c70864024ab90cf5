import numpy as np
import pytest

from rllib_lite.envs.order_execution import OrderExecution, synthetic_orders
from rllib_lite.errors import InputError

ORDER = {"quantity": 100, "prices": [10, 11], "volumes": [1000, 500]}


def play(problem, action):
    env, over, total = OrderExecution(), False, 0.0
    seen = [env.reset(options={"problem": problem})[0]]
    while not over:
        obs, reward, over, _, _ = env.step(np.array([action], np.float32))
        assert env.observation_space.contains(obs)
        seen.append(obs)
        total += reward
    return total, seen


def test_the_return_is_the_gain_on_twap_in_basis_points():
    # TWAP gets 50 * 10 * 0.995 + 50 * 11 * 0.99 = 1042, and selling at once 100 * 10 * 0.99 = 990.
    assert play(ORDER, 1)[0] == pytest.approx((990 - 1042) / 1000 * 1e4)
    assert play(ORDER | {"prices": "[10, 11]"}, 1)[0] == pytest.approx(-520)
    assert play(next(synthetic_orders()), 0)[0] == pytest.approx(0, abs=1e-9)


def test_no_observation_shows_a_bar_that_is_not_over():
    order = next(synthetic_orders())
    other = order | {name: order[name][:5] + [1.0] * 8 for name in ("prices", "volumes")}
    np.testing.assert_equal(play(order, 0.3)[1][:6], play(other, 0.3)[1][:6])


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (None, "set env.problems"),
        ({"size": 1}, "no quantity, only size"),
        (ORDER | {"quantity": "many"}, "quantity is 'many'"),
        (ORDER | {"prices": [10, None]}, "prices is"),
        (ORDER | {"volumes": [1]}, "2 prices and 1 volumes"),
    ],
)
def test_a_bad_order_is_explained(problem, message):
    with pytest.raises(InputError, match=message):
        OrderExecution().reset(options={"problem": problem})
