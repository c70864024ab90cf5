import copy
from itertools import permutations, product

import numpy as np
import pytest

from rllib_lite.envs.text.bandit import Bandit, training_names, unseen_names
from rllib_lite.envs.text.base import MOVES
from rllib_lite.envs.text.countdown import Countdown
from rllib_lite.envs.text.frozen_lake import FrozenLake
from rllib_lite.envs.text.session import Session
from rllib_lite.envs.text.sokoban import Sokoban
from rllib_lite.problems.table import Problem


def shortest_win(env, seed, limit):
    """By playing every way, breadth first."""
    seen, frontier = {env.reset(seed=seed)[0]}, [env]
    for moves in range(1, limit + 1):
        following = []
        for before, move in product(frontier, MOVES):
            obs, reward, over, _, _ = (after := copy.deepcopy(before)).step(move)
            if reward:
                return moves
            if not over and obs not in seen:
                seen.add(obs)
                following.append(after)
        frontier = following
    return None


@pytest.mark.parametrize("seed", range(10))
def test_generated_levels_can_be_solved(seed):
    assert shortest_win(Sokoban(size=6, boxes=1 + seed % 2, depth=6), seed, 6)
    assert shortest_win(FrozenLake(size=4, holes=7), seed, 16) >= 2
    numbers, target = Countdown().reset(seed=seed)[0].removeprefix("Numbers: ").split(". Target: ")
    (env := Countdown()).reset(seed=seed)
    forms = ("({}{}{}){}{}", "{}{}({}{}{})")
    tries = product(forms, permutations(numbers.split(", ")), "+-*", "+-*")
    assert any(env.step(f.format(a, x, b, y, c))[1] == 1 for f, (a, b, c), x, y in tries), target


def test_the_lakes_words_agree_with_its_map():
    (env := FrozenLake(size=3, holes=2)).reset(seed=0)
    env._player, env._goal, env._holes = (1, 0), (0, 2), [(1, 1), (2, 2)]
    assert env.step("left")[:3] == ("_ _ G\nP O _\n_ _ O", 0, False)
    env._view = "words"
    assert env.step("left")[0] == "Holes: right. Goal: right, up."
    assert env.step("right")[1:3] == (0, True)


def test_the_bandit_pays_each_member_of_a_group_by_its_own_luck():
    problem = Problem("a", next(training_names()))
    sessions = [Session(Bandit(), 7, problem, luck) for luck in range(2000)]
    assert np.mean([one.step("Trader") for one in sessions]) == pytest.approx(0.25, abs=0.03)
    assert Session(Bandit(), 7, problem, 0).step("Teacher") == 0.1
    names = [
        {row[arm] for row in rows() for arm in ("safe", "risky")}
        for rows in (training_names, unseen_names)
    ]
    assert not names[0] & names[1]


@pytest.mark.parametrize(
    ("answer", "reward"),
    [
        ("8 / (3 - 8 / 3) = 24", 1),
        ("8 + 8 + 3 + 3", 0.1),
        ("8 * 3", 0),
        ("8 / (3 - 3) + 8", None),
        ("8 ** 8 ** 33", None),
        ("__import__('os').getpid()", None),
        ("(" * 199, None),
    ],
)
def test_countdown_parses_and_never_runs(answer, reward):
    (env := Countdown()).reset(options={"problem": {"numbers": [3, 8, 3, 8], "target": 24}})
    _, paid, _, _, info = env.step(answer)
    assert (paid, info.get("unreadable", False)) == (reward or 0, reward is None)
