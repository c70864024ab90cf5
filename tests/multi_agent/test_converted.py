"""The fast path for converted games plays what PettingZoo's own adapter does."""

import pytest
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper, OrderEnforcingWrapper, aec_to_parallel
from small_tasks.games import Scripted

from rllib_lite.errors import EnvError, InputError
from rllib_lite.multi_agent.games.converted import ConvertedGame, is_converted
from rllib_lite.multi_agent.games.parallel import ParallelGame
from rllib_lite.multi_agent.games.trial import random_steps


def converted(movers, rewards, leaves_after=None):
    env = Scripted(list(movers), rewards, leaves_after)
    env.metadata = {"is_parallelizable": True}
    env.render_mode = None
    return aec_to_parallel(env)


def with_one_that_leaves():
    rewards = [{"a": 1}, {"a": 2, "c": 4}, {"b": 8}, {"c": 16}, {"b": 32, "c": 64}]
    return converted("abcbc", rewards, leaves_after={"a": 3})


def played(game):
    """All that two random episodes show, as plain values."""
    shown = []
    for seed in range(2):
        for turns, outcome in random_steps(game, seed):
            shown.append([(turn.agent, turn.obs[0].tolist()) for turn in turns])
            shown.append(outcome.rewards)
            shown += [(d.agent, d.is_terminated, d.obs[0].tolist()) for d in outcome.departures]
    return shown


@pytest.mark.parametrize("make", [simple_spread_v4.parallel_env, with_one_that_leaves])
def test_the_episodes_are_those_of_the_adapter(make):
    assert is_converted(make())
    assert played(ConvertedGame(make(), None, None)) == played(ParallelGame(make(), None, None))


def test_a_step_sums_the_rewards_of_its_moves():
    steps = random_steps(ConvertedGame(with_one_that_leaves(), None, None), seed=0)
    rewards = [outcome.rewards for _, outcome in steps]
    assert rewards == [{"a": 3, "b": 8, "c": 4}, {"b": 32, "c": 80}]


def test_a_wrapper_round_the_adapter_is_never_skipped():
    assert not is_converted(BaseParallelWrapper(with_one_that_leaves()))


class StandsStill(OrderEnforcingWrapper):
    def step(self, action):
        super().step(None if action is None else 0)


def test_a_wrapper_that_does_more_than_check_is_never_skipped():
    def make():
        return aec_to_parallel(OrderEnforcingWrapper(StandsStill(simple_spread_v4.env())))

    episodes = played(ConvertedGame(make(), None, None))
    assert episodes == played(ParallelGame(make(), None, None))
    assert episodes != played(ConvertedGame(simple_spread_v4.parallel_env(), None, None))


def test_a_trial_keeps_the_checks_of_pettingzoo():
    game = ConvertedGame(simple_spread_v4.parallel_env(), None, None)
    game.is_on_trial = True
    game.reset(seed=0)
    with pytest.raises(EnvError, match="action is not in action space"):
        game.step([5, 0, 0])


@pytest.mark.parametrize(
    ("movers", "leaves_after", "message"),
    [
        ("aab", {}, "gave the turn to a where b was due.*without aec_to_parallel"),
        ("abc", {"a": 1}, "a, which is done, where b was due; let agents leave only when all"),
    ],
)
def test_agents_that_move_out_of_turn_are_refused(movers, leaves_after, message):
    game = ConvertedGame(converted(movers, [{}, {}, {}], leaves_after), None, None)
    with pytest.raises(InputError, match=message):
        list(random_steps(game, seed=0))
