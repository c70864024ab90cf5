"""Logs of a task whose returns are known by hand.

An episode has 8 days. Each day shows a signal from -1 to 1, and the right action is 1 if that is
positive. The right action earns 2 on a positive signal and 1 on a negative one, and the wrong
action loses as much. So always being right earns 12, and always taking action 1 earns 4.
"""

import numpy as np

DAYS = 8
COLUMNS = "offline.columns.obs=[day, signal]"


def coin_log(episodes, right_if_up=0.7, right_if_down=0.7, first_id=0, days=DAYS):
    """The columns of a table of steps, whose policy is right with the given probabilities."""
    rng = np.random.default_rng(first_id)
    count = episodes * days
    signal = rng.uniform(-1, 1, count)
    is_up = signal > 0
    is_right = rng.random(count) < np.where(is_up, right_if_up, right_if_down)
    day = np.arange(count) % days
    return {
        "episode": first_id + np.arange(count) // days,
        "day": day,
        "signal": signal,
        "action": (is_up == is_right).astype(int),
        "reward": np.where(is_up, 2, 1) * np.where(is_right, 1, -1) + rng.normal(0, 0.1, count),
        "done": day == days - 1,
    }


def always_one(obs):
    return 1


def opening_with_two(obs):
    return 2 if obs[0] == 0 else 1


def needs_a_dict(obs):
    return obs["signal"]
