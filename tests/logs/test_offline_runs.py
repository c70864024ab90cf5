import json
import shutil

import gymnasium as gym
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from below_flow import retrain, train, train_to
from minari.data_collector import EpisodeBuffer
from runs import cli, metrics, off_policy, offline, small

from rllib_lite import load_policy
from rllib_lite.data import Batch
from rllib_lite.errors import InputError
from rllib_lite.jobs.exports import export_rollouts
from rllib_lite.pipeline.folders import default_run_dir
from rllib_lite.reports.curve import draw_curve
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.storage.history import History

PENDULUM = "env={id: Pendulum-v1, max_episode_steps: 10}"
LEARNS = "algorithm.updates=150", "algorithm.learning_rate=5e-3", "algorithm.minibatch_size=64"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Of its 60 episodes, 56 are whole. Most lie in two batches."""
    folder = tmp_path_factory.mktemp("source")
    train(small(PENDULUM, recipe="pendulum-ppo"), folder)
    return folder


@pytest.fixture(autouse=True)
def minari_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def joined(folder, pattern):
    return Batch.concat([Batch.read(path) for path in sorted(folder.glob(pattern))])


def choices(path, count=400):
    """Two steps. The first action is 1 in a quarter of the episodes, and pays only at the end."""
    first, second = np.arange(count) % 4 == 0, np.arange(2 * count) % 2 == 1
    columns = {
        "episode": np.arange(count).repeat(2),
        "obs": second * (2.0 * first.repeat(2) - 1),
        "action": first.repeat(2) * 1,
        "reward": second * first.repeat(2) * 1.0,
        "terminated": second,
    }
    pq.write_table(pa.table(columns), path)
    return path


def test_a_runs_rollouts_become_whole_episodes_and_some_are_held_out(source, tmp_path):
    train(offline(source), tmp_path)
    training, held_out = (joined(tmp_path, f"offline/{own}*") for own in ("training", "held-out"))
    assert (len(training), len(held_out)) == (54, 6)
    ours, theirs = joined(tmp_path, "offline/*"), joined(source, "rollouts/*")
    assert sorted(ours.lengths.tolist()) == [4] * 4 + [10] * 56
    assert sorted(ours.steps["reward"].tolist()) == sorted(theirs.steps["reward"].tolist())
    assert ours.steps["action"].abs().max() == 2 < theirs.steps["action"].abs().max()
    whole = theirs.rows["episode_return"][theirs.rows["end"] == 1].sort().values
    assert torch.equal(ours.rows["episode_return"].sort().values[:56], whole)
    assert metrics(tmp_path)[0]["logged_steps"] == training.num_steps


def test_without_an_environment_a_run_has_a_held_out_loss_and_no_return(source, tmp_path):
    summary = train(offline(source), run := tmp_path / "run")
    assert (summary["status"], summary["eval_return"]) == ("finished", None)
    assert summary["held_out_loss"] == metrics(run)[-1]["held_out_loss"] > 0
    assert "no return" in summary["reason"]
    assert load_policy(run).action_space == gym.make("Pendulum-v1").action_space
    assert draw_curve(History.of(run)).startswith(b"\x89PNG")
    write_report([run], tmp_path / "report.html")
    assert "no environment, so no return" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match=r"judged by its return, which needs an env\.id"):
        retrain(offline(source), tmp_path / "job")
    later = train(offline(source, "evaluation.env.id=Pendulum-v1"), run)
    assert (later["weights_digest"], later["eval_return"] < 0) == (summary["weights_digest"], True)


@pytest.mark.parametrize(
    ("name", "more", "action"),
    [
        ("bc", "seed=0", 0),
        ("bc", "filter.ratio=0.25", 1),
        ("iql", "algorithm.critic_hidden=[16]", 1),
    ],
)
def test_cloning_follows_the_most_and_the_others_follow_the_best(tmp_path, name, more, action):
    train(offline(choices(tmp_path / "log.parquet"), *LEARNS, more, name=name), tmp_path / "run")
    assert load_policy(tmp_path / "run").act([0]) == action


def test_the_filter_ranks_only_whole_episodes(source, tmp_path):
    train(offline(source, "filter.ratio=0.25"), tmp_path)
    best = joined(tmp_path, "offline/training*").rows["episode_return"]
    best = best[best.isfinite()].sort().values[-12:]
    line = metrics(tmp_path)[0]
    assert (line["groups"], line["groups_kept"]) == (54, 12)
    assert line["kept_score_mean"] == pytest.approx(best.mean().item())


def test_data_larger_than_its_room_is_read_in_parts_and_resumes_exactly(tmp_path):
    rng, count = np.random.default_rng(0), 6000
    obs = pa.FixedSizeListArray.from_arrays(rng.random(count * 128), 128)
    columns = {"episode": np.arange(count) // 50, "obs": obs, "action": rng.random(count)}
    pq.write_table(pa.table(columns), path := tmp_path / "log.parquet")  # Cloning needs no reward.
    config = offline(
        path, "offline.memory_mib=1", "iterations=4", "model.normalize_observations=true"
    )
    whole = train(config, tmp_path / "whole")
    assert all(1500 < line["logged_steps"] < 2**20 / 512 for line in metrics(tmp_path / "whole"))
    for iteration in (1, 3):
        train_to(iteration, config, tmp_path / "parts")
    assert train(config, tmp_path / "parts")["weights_digest"] == whole["weights_digest"]


def test_a_run_goes_on_with_its_own_copy_and_refuses_other_data(tmp_path, caplog):
    config = offline(path := choices(tmp_path / "log.parquet"), name="iql")
    whole, folder = train(config, tmp_path / "whole"), default_run_dir(config)
    train_to(1, config, run := tmp_path / "run")
    next(run.glob("offline/training*")).write_bytes(b"")
    train_to(1, config, run)
    assert "Reading the data again" in caplog.text
    choices(path, 404)
    assert default_run_dir(config) != folder
    with pytest.raises(InputError, match=r"other data: offline\.data, .* has changed"):
        train(config, run)
    path.unlink()
    assert train(config, run)["weights_digest"] == whole["weights_digest"]


def test_several_runs_are_one_data_set_and_must_have_its_spaces(source, tmp_path, caplog):
    other = shutil.copytree(source, tmp_path / "other")
    (other / "rollouts/000003.arrow").unlink()
    train(offline("", f"offline.data=[{source}, {other}]"), tmp_path / "run")
    both = joined(tmp_path / "run", "offline/*")
    assert (both.num_steps, both.lengths.max()) == (11 * 96, 10)
    assert "1 of the 6 batches of" in caplog.text
    with pytest.raises(InputError, match=r"has the observation_space Box.*and this run Box"):
        train(offline(source, "env.id=CartPole-v1"), tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    rescaled = (
        "env.wrappers=[{'gymnasium.wrappers:RescaleAction': {min_action: -1, max_action: 1}}]"
    )
    with pytest.raises(InputError, match=r"has the action_space Box\(-2.0, 2.0"):
        train(offline(source, PENDULUM, rescaled), tmp_path / "refused")
    with pytest.raises(InputError, match=r"offline\.action_space is for tables"):
        train(offline(source, "offline.action_space.n=2"), tmp_path / "refused")


@pytest.mark.parametrize(
    "env", ["{id: 'simulators:Doors', action_mask: true}", "{id: 'simulators:Car'}"]
)
def test_masks_and_nested_spaces_carry_over(tmp_path, env):
    train(small(f"env={env}", "iterations=2"), tmp_path / "source")
    summary = train(offline(tmp_path / "source", f"env={env}", name="iql"), tmp_path / "run")
    assert 0 < summary["held_out_loss"] < 9


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_from_carries_the_policy_on_into_online_training(source, tmp_path, name, caplog):
    train(offline(source, *LEARNS), cloned := tmp_path / "cloned")
    network = "model={hidden: [16], activation: relu}", "algorithm.learning_rate=1e-9"
    config = off_policy(name, *network) if name == "sac" else small(PENDULUM, *network)
    train(config, tmp_path / "online", cloned)
    obs = joined(source, "rollouts/*").steps["obs"].numpy()
    before, after = (load_policy(own).act(obs) for own in (cloned, tmp_path / "online"))
    assert np.abs(before).max() > 0.1
    np.testing.assert_allclose(
        after, 2 * np.tanh(before / 2) if name == "sac" else before, atol=0.05
    )
    assert ("clipped there and squashed by tanh here" in caplog.text) == (name == "sac")


def test_minari_loads_our_export(source):
    done = cli("export", source, "pendulum/mine-v0", "--minari", "--json")
    assert json.loads(done.stdout)["steps"] == 576
    data, env = minari.load_dataset("pendulum/mine-v0"), gym.make("Pendulum-v1")
    assert (data.total_episodes, data.action_space) == (60, env.action_space)
    episode, first = data[0], Batch.read(source / "rollouts/000001.arrow")
    replayed = [env.reset(seed=int(first.rows["seed"][0]))[0]]
    replayed += [env.step(action)[0] for action in episode.actions]
    np.testing.assert_array_equal(episode.observations, replayed)
    assert (episode.truncations.tolist(), episode.terminations.any()) == (
        [False] * 9 + [True],
        False,
    )
    for name, message in (("pendulum/mine-v0", "exists; give another id"), ("../x", "is no id")):
        with pytest.raises(InputError, match=message):
            export_rollouts(source, name)


@pytest.mark.parametrize(
    "env", ["'toy_envs:Spot'", "'simulators:Doors', kwargs: {where: obs}, action_mask: true"]
)
def test_images_and_nested_spaces_go_through_minari_unchanged(tmp_path, env):
    train(small(f"env={{id: {env}}}", "iterations=1"), source := tmp_path / "source")
    export_rollouts(source, "mine-v0")
    # Minari numbers the episodes anew, so others would be held out.
    same = f"env={{id: {env}}}", "env.action_mask=false", "offline.holdout=0"
    runs = [
        train_to(2, offline(own, *same), tmp_path / str(n))
        for n, own in enumerate((source, "mine-v0"))
    ]
    assert runs[0]["weights_digest"] == runs[1]["weights_digest"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_data_set_that_minari_wrote_is_trained_on(tmp_path):
    env, episodes = gym.make("CartPole-v1", max_episode_steps=60), []
    for seed in range(12):
        obs, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            following, *outcome, _ = env.step(action := int(obs[-1][2] + obs[-1][3] > 0))
            obs.append(following)
            steps.append((action, *outcome))
        episodes.append(EpisodeBuffer(None, seed, None, obs, *map(list, zip(*steps, strict=True))))
    minari.create_dataset_from_buffers("cartpole/steady-v0", episodes, env)
    for name, data in enumerate(("cartpole/steady-v0", tmp_path / "minari/cartpole/steady-v0")):
        summary = train(offline(data, *LEARNS, "env.id=CartPole-v1"), tmp_path / str(name))
        assert summary["eval_return"] > 150
