"""Generating on a vLLM server: a stand-in, and under `make vllm` the real one."""

import json
import subprocess

import huggingface_hub
import pytest
from below_flow import train
from runs import COMMAND, IN_PROCESS, eventually, metrics
from tiny_models import text_config
from vllm_servers import Real, StandIn

from rllib_lite import load_config, load_policy
from rllib_lite.errors import InputError, RunError

SHORT = (*IN_PROCESS, "iterations=2", "evaluation.every=null", "evaluation.final_episodes=1")


def served(folder, url, *overrides):
    own = ("language.engine=vllm", f"language.vllm.url={url}", "language.max_turns=2")
    return text_config(folder, *SHORT, *own, "algorithm.learning_rate=0.1", *overrides)


@pytest.mark.parametrize("legal", [False, True])
def test_each_adapter_is_served_and_a_restart_is_survived(tiny, tmp_path, legal):
    settings = f"env.kwargs.legal={legal}", f"language.legal_only={legal}"
    shared = f"language.vllm.adapter_dir={tmp_path / 'adapters'}"
    with StandIn(tiny(), restart_at=3) as server:
        train(served(tiny(), server.url + "/v1", shared, *settings), tmp_path / "run")
    # Three adapters, one again after the restart, and the first once more for the verdict.
    assert (len(server.loaded), len(set(server.loaded)), server.adapters) == (5, 4, {})
    assert not any((tmp_path / "adapters").iterdir())
    for line in metrics(tmp_path / "run"):  # The second is of an adapter that has moved far.
        assert 1e-4 < line["log_prob_gap"] < 0.1
        assert line["approx_kl"] < 1e-9 < line["staleness"]
    assert isinstance(load_policy(tmp_path / "run").act("Room", {"legal_actions": ["a"]}), str)


def test_importance_weights_are_truncated(tiny, tmp_path):
    def norm(offset, most):
        with StandIn(tiny(), offset=offset) as server:
            settings = f"algorithm.max_importance={most}", "iterations=1"
            train(served(tiny(), server.url, *settings), folder := tmp_path / f"{offset}-{most}")
        return metrics(folder)[0]["grad_norm"]

    # The learner finds each token e ** 0.4 = 1.49 times as likely as the server said.
    plain = norm(0, 2)
    assert [norm(0.4, 2) / plain, norm(0.4, 1.1) / plain] == pytest.approx([1.49, 1.1], rel=0.05)


def test_a_server_that_will_not_do_is_named(tiny, tmp_path):
    with StandIn(tiny("gpt2")) as server, pytest.raises(InputError, match=r"serves \S*gpt2"):
        train(served(tiny(), server.url), tmp_path / "a")
    with pytest.raises(RunError, match=r"has not answered for 0.1 s.*--enable-lora"):
        train(served(tiny(), server.url, "language.vllm.wait_seconds=0.1"), tmp_path / "a")
    with StandIn(tiny(), offset=1) as server, pytest.raises(InputError, match="is no rounding"):
        train(served(tiny(), server.url), tmp_path / "a")


@pytest.mark.slow
def test_a_run_learns_through_a_real_server_that_is_killed_on_the_way(tmp_path):
    model = load_config("bandit-llm").language.model
    huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.*"])
    (tmp_path / "judge.py").write_text(
        "def questions(): return [{'prompt': f'Is {n} a lucky number?'} for n in range(48)]\n"
        "def denies(answer, problem): return answer.startswith('No')\n"
    )
    server, run = Real(model, tmp_path / "vllm.log"), tmp_path / "run"
    settings = {
        "iterations": 8,
        "env": {"id": "rllib_lite.envs.text.prompts:Prompts", "problems": "judge:questions"},
        "rollout": {"mode": "groups", "groups": 4, "group_size": 8, "envs": 32},
        "language": {"model": model, "engine": "vllm", "max_new_tokens": 3, "temperature": 1.1},
        "algorithm": {"estimator": "grpo", "epochs": 1, "learning_rate": 1e-3},
        "evaluation": {"holdout": 0.4, "episodes": 25, "deterministic": False},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    own = "env.kwargs.reward=judge:denies", f"language.vllm.url={server.url}"
    server.start()
    command = [*COMMAND, "train", "run.yaml", *own, "--run-dir", run, "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as training:
        try:
            eventually(lambda: (run / "rollouts/000002.arrow").exists() or training.poll(), 600)
            eventually(lambda: len(server.cards()) > 1 or training.poll(), 120)  # It is collecting.
            server.kill()
            server.start()
            summary = json.loads(training.communicate(timeout=900)[0])
        finally:
            training.terminate()
            server.kill()
    lines = metrics(run)
    before, gaps = lines[0]["start_eval_success"], [line["log_prob_gap"] for line in lines]
    print(f"held out: {before:.0%} to {summary['eval_success']:.0%}; gaps {gaps}")
    assert (summary["status"], summary["iteration"]) == ("finished", 8)
    assert summary["eval_success"] >= max(before + 0.3, 0.8)
    assert max(gaps) < 0.15
