import numpy as np
import pytest
from below_flow import train, train_to
from runs import IN_PROCESS

from rllib_lite import load_config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.native import make_slots
from rllib_lite.envs.slots import SeparateSlots


@pytest.mark.slow
def test_a_vector_form_with_other_spaces_gives_way_to_separate_copies():
    slots = make_slots(EnvFactory.find(load_config("cartpole-ppo", "env.id=ALE/Pong-v5").env), 2)
    assert (type(slots), slots.obs[0].shape) == (SeparateSlots, (2, 210, 160, 3))


def test_evaluation_plays_whole_games_unclipped():
    factory = EnvFactory.of_run(load_config("pong-ppo", "env.id=ALE/SpaceInvaders-v5"))

    def game(env):
        obs, _ = env.reset(seed=0)
        assert (obs.shape, obs.dtype) == ((4, 84, 84), np.uint8)
        rewards, terminated = [], False
        while not terminated:
            _, reward, terminated, _, info = env.step(1)
            rewards.append(reward)
        return max(rewards), info["lives"]

    assert game(factory.make()) == (1, 0)
    assert game(factory.for_evaluation.make())[0] >= 5


@pytest.mark.slow
def test_pong_resumes_exactly(tmp_path, caplog):
    short = ("iterations=2", "rollout.envs=2", "rollout.steps=8", "algorithm.epochs=1")
    quick = ("evaluation.final_episodes=1", "evaluation.max_episode_steps=2")
    config = load_config("pong-ppo", *IN_PROCESS, *short, *quick)
    train_to(1, config, tmp_path / "a")
    assert len({train(config, tmp_path / name)["weights_digest"] for name in "ab"}) == 1
    assert "not exact" not in caplog.text
