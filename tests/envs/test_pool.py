import pytest
from builders import collector_for, config_for

from rllib_lite.errors import InputError


def test_envpool_is_refused_where_seeds_or_problems_matter():
    with pytest.raises(InputError, match="EnvPool cannot reset to a given seed"):
        config_for("CartPole-v1", "env.backend=envpool", "rollout.mode=groups")


def test_envpool_plays_whole_episodes_and_restarts_the_open_ones():
    pytest.importorskip("envpool")
    config = config_for("CartPole-v1", "env.backend=envpool", "env.max_episode_steps=15")
    batch, again = ((collector := collector_for(config)).collect(1, 0) for _ in range(2))
    assert batch.steps["obs"].equal(again.steps["obs"])
    assert batch.steps["reward"].eq(1).all()
    assert batch.steps["obs"][batch.offsets[:-1]].abs().max() <= 0.05
    fell = batch.rows["final_obs"][:, 2].abs() > 0.2094
    assert fell[batch.rows["end"] == 0].all()
    assert batch.lengths[batch.rows["end"] == 1].unique().tolist() == [15]
    assert collector.restore(collector.save()) == 8
    with pytest.raises(InputError, match="EnvPool has no toy_envs:Counter"):
        collector_for(config_for("toy_envs:Counter", "env.backend=envpool"))
