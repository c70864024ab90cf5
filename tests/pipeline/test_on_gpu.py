"""Whole runs through the stage functions, for a host that has a GPU but neither Ray nor Prefect."""

import pytest
from below_flow import evaluate, train_to
from builders import CUDA
from runs import IN_PROCESS, metrics, small
from tiny_models import text_config

from rllib_lite import load_config, load_policy

pytestmark = pytest.mark.parametrize("device", [CUDA])


def assert_resumes(config, folder):
    train_to(4, config, folder / "whole")
    for last in (2, 4):
        train_to(last, config, folder / "parts")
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
    train_to(2, config, tmp_path)
    for line in metrics(tmp_path):
        assert line["log_prob_gap"] < (0.1 if config.learner.bf16 else 1e-4)
        assert line["grad_norm"] > 0


def test_cartpole_is_learned(tmp_path, device):
    config = load_config("cartpole-ppo", *IN_PROCESS, f"learner.device={device}")
    train_to(config.iterations, config, tmp_path)
    assert evaluate(tmp_path, 25)["mean_return"] >= 475
