"""A language run that is given only a model, its problems and a reward."""

import json

import pyarrow.parquet as pq
import pytest
import torch
from below_flow import train, train_to
from builders import trainer_for
from runs import IN_PROCESS, metrics
from tiny_models import text_collector, text_config

from rllib_lite import load_config
from rllib_lite.config.sections.algorithms import ESTIMATORS
from rllib_lite.storage.history import History

SMALL = (*IN_PROCESS, "language.max_new_tokens=8", "rollout.groups=2")


@pytest.fixture
def least(tiny, tmp_path):
    def config(count, *overrides):
        problems = tmp_path / f"{count}.jsonl"
        problems.write_text("\n".join(json.dumps({"prompt": f"Say {n}"}) for n in range(count)))
        env = {"problems": str(problems), "kwargs": {"reward": "graders:always_one"}}
        return load_config({"env": env, "language": {"model": str(tiny())}}, *overrides)

    return config


def test_the_defaults_are_those_of_the_field(least):
    config = least(1, "rollout.group_size=16")
    algorithm = config.algorithm
    assert (config.rollout.mode, config.rollout.envs) == ("groups", 8 * 16)
    assert (algorithm.estimator, algorithm.gamma, algorithm.gae_lambda) == ("grpo", 1, 1)
    assert (algorithm.epochs, algorithm.max_grad_norm) == (1, 1)
    assert config.language.max_new_tokens == 512
    assert algorithm.minibatch_size >= config.rollout.envs * 512
    full = load_config(config, "language.lora_rank=null")
    assert full.algorithm.learning_rate < algorithm.learning_rate / 5


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_rewards_leave_the_weights_as_they_are(least, tmp_path, estimator):
    train_to(2, least(4, *SMALL, f"algorithm.estimator={estimator}"), tmp_path / "run")
    history = History.of(tmp_path / "run")
    assert history.checkpoint().weights_digest == history.checkpoint("first").weights_digest


def test_equal_rewards_do_not_let_momentum_move_the_weights(tiny):
    config = text_config(tiny())
    collector = text_collector(config)
    policy = collector.player.policy
    batch = collector.collect(1, 0)
    trainer = trainer_for(config, policy)
    assert trainer.update(batch, 1)["grad_norm"] > 0
    before = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    batch.steps["reward"].zero_()
    trainer.update(batch, 2)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)


def test_some_problems_are_held_out_and_the_first_weights_play_them_once(least, tmp_path, caplog):
    summary = train(least(100, *SMALL, "iterations=1"), tmp_path / "run")
    data = History.of(tmp_path / "run").data
    assert 10 < data.evaluation.count == 100 - data.training.count < 30
    first, final, start = sorted((tmp_path / "run/evaluations").iterdir())
    assert pq.read_table(first)["problem_id"] == pq.read_table(final)["problem_id"]
    assert start.read_bytes() == first.read_bytes()
    assert summary["compared_with"]["start"]["result"] == "unclear"
    assert "also occur in training" not in caplog.text
    assert metrics(tmp_path / "run")[0]["cut_rate"] > 0.2
    assert "had an answer that was cut off" in caplog.text


@pytest.mark.parametrize(("count", "share"), [(49, None), (50, 0.2), (10_000, 0.01)])
def test_the_share_that_is_held_out(least, count, share):
    assert least(1).evaluation.holdout_of(lambda: count) == share


def test_a_model_is_scored_without_training_and_can_be_trained_afterwards(least, tmp_path):
    scored = train(least(6, *SMALL, "iterations=0"), tmp_path / "run")
    assert (scored["status"], scored["eval_return"]) == ("finished", 1)
    assert (scored["compared_with"], scored["diagnosis"]) == ({}, [])
    assert not (tmp_path / "run/rollouts").exists()
    assert train(least(6, *SMALL, "iterations=0"), tmp_path / "run") == scored
    assert train(least(6, *SMALL, "iterations=1"), tmp_path / "run")["iteration"] == 1


def test_a_model_that_is_only_scored_plays_all_problems(least):
    assert least(100, "iterations=0").evaluation.holdout is None


def test_a_config_of_the_last_release_keeps_its_defaults(least):
    config = least(1, "version=1")
    assert (config.algorithm.estimator, config.algorithm.max_grad_norm) == ("gae", 0.5)
    assert (config.language.max_new_tokens, config.language.unreadable_penalty) == (64, 0.1)
    assert (config.rollout.envs, config.evaluation.holdout) == (8, None)


def test_another_language_run_is_a_baseline(least, tmp_path):
    scored = (*SMALL, "iterations=0", "env.kwargs.reward=graders:sum_of_characters")
    other = train(least(4, *scored, "language.system_prompt=Be brief."), tmp_path / "other")
    config = least(4, *scored, f"evaluation.baseline={tmp_path / 'other'}")
    baseline = train(config, tmp_path / "run")["compared_with"]["baseline"]
    assert baseline["score"] == pytest.approx(other["eval_return"])
