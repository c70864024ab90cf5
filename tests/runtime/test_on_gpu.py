"""Whole runs through the stage functions, for a host that has a GPU but neither Ray nor Prefect."""

import pytest
from builders import CUDA
from runs import IN_PROCESS, metrics, small
from tiny_models import text_config

from rllib_lite import load_config, load_policy
from rllib_lite.runtime import stages
from rllib_lite.runtime.outcome import Outcome
from rllib_lite.runtime.run import open_run

pytestmark = pytest.mark.parametrize("device", [CUDA])


def train_until(config, root, last):
    with open_run(config, root) as run:
        if run.store.progress is None:
            run.begin(stages.initialize(run))
        while (checkpoint := run.checkpoint).iteration < last:
            persisted = stages.persist(run, collected := stages.collect(run, checkpoint))
            batches = [persisted.batch]
            selection = stages.filter(run, collected.iteration, batches)
            if run.config.dynamics:
                fitted = stages.fit(run, checkpoint, batches)
                checkpoint = checkpoint.model_copy(update={"state": fitted.state})
                batches = [stages.imagine(run, checkpoint, batches).batch]
            trained = stages.train(run, checkpoint, batches, selection)
            run.commit(Outcome([collected], [persisted], selection, trained), None)
        return stages.evaluate(run, last, run.checkpoint.state, 25).mean_return


def assert_resumes(config, folder):
    train_until(config, folder / "whole", 4)
    for last in (2, 4):
        train_until(config, folder / "parts", last)
    whole, parts = (load_policy(folder / name).state_dict() for name in ("whole", "parts"))
    assert max(float((whole[name] - parts[name]).abs().max()) for name in whole) < 1e-3


@pytest.mark.parametrize(
    "recipe", ["pendulum-ppo", "cartpole-grpo", "cartpole-novel-lstm", "pendulum-dyna"]
)
def test_a_resumed_run_ends_on_the_same_weights(tmp_path, recipe, device):
    assert_resumes(
        small(f"learner.device={device}", "rollout.overlap=true", recipe=recipe), tmp_path
    )


@pytest.mark.parametrize(
    "more",
    [
        ("language.kl_coef=0.1",),
        ("language.legal_only=true", "env.kwargs.legal=true", "algorithm.estimator=gae"),
        ("language.lora_rank=null", "language.share_prefixes=false"),
        ("language.gradient_checkpointing=true", "learner.bf16=true"),
    ],
)
def test_a_language_model_samples_and_learns_on_the_gpu(tmp_path, tiny, more, device):
    config = text_config(tiny(), *IN_PROCESS, f"learner.device={device}", *more)
    train_until(config, tmp_path, 2)
    for line in metrics(tmp_path):
        assert line["log_prob_gap"] < (0.1 if config.learner.bf16 else 1e-4)
        assert line["grad_norm"] > 0


def test_cartpole_is_learned(tmp_path, device):
    config = load_config("cartpole-ppo", *IN_PROCESS, f"learner.device={device}")
    assert train_until(config, tmp_path, config.iterations) >= 475
