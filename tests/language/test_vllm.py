"""Generating on a vLLM server: a stand-in, and under `make vllm` the real one."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from below_flow import train, train_to
from program_runs import QUICK, program_config
from runs import COMMAND, IN_PROCESS, eventually, metrics
from tiny_models import text_config
from vllm_servers import Real, StandIn

from rllib_lite import load_config, load_policy
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.config.sections.rollout import RolloutConfig
from rllib_lite.errors import InputError, RunError
from rllib_lite.language.engines.base import Request
from rllib_lite.language.engines.vllm.settings import serve_command, urls_of_collector
from rllib_lite.storage.checkpoints import read_weights
from rllib_lite.storage.history import History
from rllib_lite.workers.agents import agent_for

SHORT = (*IN_PROCESS, "iterations=2", "evaluation.every=null", "evaluation.final_episodes=1")
PROGRAMS = Path(__file__).parents[2] / "examples/programs"
ALL_WEIGHTS = ("language.lora_rank=null", "algorithm.learning_rate=0.02", "learner.bf16=true")
PROOF_REQUESTS = 4 * 8  # Two adapters of zeros and one for each kind of layer, on eight prompts.


def served(folder, url, *overrides):
    own = ("language.engine=vllm", f"language.vllm.url={url}", "language.max_turns=2")
    own += ("language.lora_modules=[v_proj, up_proj]", "algorithm.learning_rate=0.1")
    return text_config(folder, *SHORT, *own, *overrides)


@pytest.mark.parametrize("legal", [False, True])
def test_each_adapter_is_served_and_a_restart_is_survived(tiny, tmp_path, legal):
    settings = f"env.kwargs.legal={legal}", f"language.legal_only={legal}"
    shared = f"language.vllm.adapter_dir={tmp_path / 'adapters'}"
    with StandIn(tiny(), restart_at=PROOF_REQUESTS + 3) as server:
        train(served(tiny(), server.url + "/v1", shared, *settings), tmp_path / "run")
    assert len(server.loaded) == len(set(server.loaded)) + 1  # One again, after the restart.
    assert server.adapters == {}
    assert not any((tmp_path / "adapters").iterdir())
    for line in metrics(tmp_path / "run"):  # The second is of an adapter that has moved far.
        assert 1e-4 < line["log_prob_gap"] < 0.1
        assert line["approx_kl"] < 1e-9 < line["staleness"]
    assert isinstance(load_policy(tmp_path / "run").act("Room", {"legal_actions": ["a"]}), str)


def test_an_agent_program_is_answered_by_the_server(tiny, tmp_path):
    with StandIn(tiny()) as server:
        own = ("language.engine=vllm", f"language.vllm.url={server.url}", "iterations=1", QUICK)
        train(program_config(tiny(), "one_call", *SHORT, *own), tmp_path)
    (line,) = metrics(tmp_path)
    assert line["info.model_calls"] == 1
    assert 1e-4 < line["log_prob_gap"] < 0.1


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
    with pytest.raises(RunError, match=r"(?s)has not answered for 0.1 s.*--enable-lora"):
        train(served(tiny(), server.url, "language.vllm.wait_seconds=0.1"), tmp_path / "a")
    with StandIn(tiny(), offset=1) as server, pytest.raises(InputError, match="is no rounding"):
        train(served(tiny(), server.url), tmp_path / "a")


@pytest.mark.parametrize(
    ("ignores", "message"),
    [
        (["lora_"], "loads an adapter and then ignores it"),
        (["up_proj"], r"ignores the adapter's layers up_proj.*lora_modules=\[v_proj\]"),
    ],
)
def test_a_server_that_ignores_the_adapter_is_refused_before_any_episode(
    tiny, tmp_path, ignores, message
):
    with StandIn(tiny(), ignores=ignores) as server, pytest.raises(InputError, match=message):
        train(served(tiny(), server.url), tmp_path)
    assert server.adapters == {}
    assert not (tmp_path / "rollouts").exists()


def test_layers_get_the_names_that_the_server_knows_and_requests_leave_it_no_choice(tiny, tmp_path):
    with StandIn(tiny(), root="model.language_model") as server:
        train(served(tiny(), server.url, "language.stop=[v, w, x, y, z]"), tmp_path)
    assert metrics(tmp_path)[1]["log_prob_gap"] < 0.1
    last = server.requests[-1]
    assert (last["presence_penalty"], last["frequency_penalty"], len(last["stop"])) == (0, 0, 4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("language.lora_rank=600", "vLLM serves at most 512"),
        ("language.temperature=0.001", "vLLM samples at 0.01 or more"),
        ("language.max_context=300", "takes 200 tokens, and language.max_context is more"),
        ("language.max_new_tokens=200", "no room for a prompt"),
    ],
)
def test_what_the_server_would_reject_is_refused_at_the_start(tiny, tmp_path, setting, message):
    with StandIn(tiny(), limit=200) as server, pytest.raises(InputError, match=message):
        train(served(tiny(), server.url, setting), tmp_path)
    assert server.count == 0


def test_the_command_for_a_server_leaves_the_learner_room_and_suits_the_run():
    spec = {"lora": {"r": 12}, "max_context": 4096, "precision": "bfloat16"}
    command = serve_command(LanguageConfig(model="my model"), spec, RolloutConfig(workers=3))
    assert "serve 'my model' " in command
    assert "--max-lora-rank 16 --max-loras 3 " in command
    assert "--gpu-memory-utilization 0.4" in command
    command = serve_command(
        LanguageConfig(model="m"), spec | {"lora": None}, RolloutConfig(gpus="own")
    )
    assert command.startswith(
        "VLLM_SERVER_DEV_MODE=1 vllm serve m --host 127.0.0.1 --dtype bfloat16"
    )
    assert "--gpu-memory-utilization 0.92" in command


def test_whole_weights_reach_several_servers_and_one_that_restarts(tiny, tmp_path):
    with (
        StandIn(tiny(), dev_mode=True) as first,
        StandIn(tiny(), dev_mode=True, restart_at=7) as second,
    ):
        shared = f"language.vllm.adapter_dir={tmp_path / 'weights'}"
        train(served(tiny(), f"[{first.url}, {second.url}]", shared, *ALL_WEIGHTS), tmp_path / "a")
        # The probe, then the weights of two collections and of two evaluations.
        assert (first.reloads, second.reloads) == (5, 6)
        assert min(first.count, second.count) > 7
        assert {path.suffix for path in (tmp_path / "weights").iterdir()} <= {".lock"}
        with pytest.raises(InputError, match="an adapter needs the base model's"):
            train(served(tiny(), first.url), tmp_path / "b")
    # The restart comes in the second collection, where the base model would be far off.
    assert all(1e-4 < line["log_prob_gap"] < 0.1 for line in metrics(tmp_path / "a"))


@pytest.mark.parametrize(
    ("server_settings", "message"),
    [
        ({}, r"(?s)cannot be given new weights.*VLLM_SERVER_DEV_MODE=1"),
        ({"dev_mode": True, "ignores": ["up_proj"]}, r"keeps 2 of its own, such as \S*up_proj"),
        ({"dev_mode": True, "ignores": ["lm_head"]}, "then samples from others"),
    ],
)
def test_whole_weights_that_do_not_arrive_are_found_out(tiny, tmp_path, server_settings, message):
    with StandIn(tiny(), **server_settings) as server, pytest.raises(InputError, match=message):
        train(served(tiny(), server.url, *ALL_WEIGHTS), tmp_path)
    assert not (tmp_path / "rollouts").exists()


def test_two_users_of_a_server_take_turns(tiny, tmp_path):
    def policy():
        history = History.of(tmp_path)
        state = read_weights(history.storage, history.checkpoint().weights)
        return agent_for(config).policies.playing_policy(state, "cpu", 0)

    request = Request(prompt=(5, 6), max_tokens=2)
    with StandIn(tiny(), dev_mode=True) as server, ThreadPoolExecutor(1) as pool:
        config = served(tiny(), server.url, *ALL_WEIGHTS)
        train_to(0, config, tmp_path)
        first, second = policy().engine, policy().engine
        expected = first.generate([request])
        reloads = server.reloads
        waiting = pool.submit(second.generate, [request])
        assert wait([waiting], 0.5).not_done
        assert server.reloads == reloads
        first.forget()
        assert waiting.result(60) == expected
        pool.submit(second.forget)


def test_a_baseline_that_the_runs_server_cannot_play_is_refused_at_the_start(tiny, tmp_path):
    train_to(0, served(tiny(), "http://127.0.0.1:1"), tmp_path / "adapter")
    baseline = f"evaluation.baseline={tmp_path / 'adapter'}"
    with pytest.raises(InputError, match="one vLLM server cannot play both"):
        train(served(tiny(), "http://127.0.0.1:1", *ALL_WEIGHTS, baseline), tmp_path / "run")


def test_a_server_and_its_learner_round_whole_weights_alike(tiny, tmp_path):
    config = served(tiny(), "http://127.0.0.1:1", *ALL_WEIGHTS, "learner.bf16=false")
    assert [config.computes_in_bfloat16(device) for device in ("cpu", "cuda")] == [False, True]
    message = r"(?s)holds its weights as bfloat16.*--dtype float32"
    with StandIn(tiny(), dev_mode=True) as server, pytest.raises(InputError, match=message):
        train(load_config(config, f"language.vllm.url={server.url}"), tmp_path)


def test_an_adapter_is_served_by_several_servers(tiny, tmp_path):
    with StandIn(tiny()) as first, StandIn(tiny()) as second:
        train(served(tiny(), f"[{first.url}, {second.url}]", "iterations=1"), tmp_path)
    assert min(first.count, second.count) > PROOF_REQUESTS
    assert first.adapters == second.adapters == {}


def test_collectors_share_out_the_servers():
    urls = [f"http://127.0.0.1:{port}" for port in (1, 2, 3)]
    adapter = LanguageConfig(model="m", vllm={"url": urls})
    whole = LanguageConfig(model="m", vllm={"url": urls}, lora_rank=None)
    assert [urls_of_collector(whole, rank, 2) for rank in (0, 1)] == [urls[::2], urls[1:2]]
    assert urls_of_collector(adapter, 3, 4) == urls
    with pytest.raises(InputError, match="each of the 4 collectors needs a vLLM server"):
        urls_of_collector(whole, 3, 4)


def untied_copy(name, folder):
    """On a CPU, vLLM does not reload an output layer that is tied to the embeddings."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.config.tie_word_embeddings = False
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_the_probe_finds_the_stale_output_layer_of_a_real_server(tmp_path):
    settings = ("bandit-llm", *SHORT, "language.engine=vllm", "language.lora_rank=null")
    settings += ("language.max_new_tokens=8",)
    server = Real(load_config(*settings).language.model, tmp_path / "vllm.log", whole_weights=True)
    server.start()
    try:
        with pytest.raises(InputError, match="tied to the embeddings"):
            train(load_config(*settings, f"language.vllm.url={server.url}"), tmp_path / "run")
    finally:
        server.kill()


@pytest.mark.slow
@pytest.mark.parametrize("whole_weights", [False, True], ids=["adapter", "all weights"])
def test_a_run_learns_through_a_real_server_that_is_killed_on_the_way(tmp_path, whole_weights):
    model = load_config("bandit-llm").language.model
    huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.*"])
    (tmp_path / "judge.py").write_text(
        "def questions(): return [{'prompt': f'Is {n} a lucky number?'} for n in range(48)]\n"
        "def denies(answer, problem): return answer.startswith('No')\n"
    )
    if whole_weights:
        model = untied_copy(model, tmp_path / "model")
    server = Real(model, tmp_path / "vllm.log", whole_weights=whole_weights)
    run = tmp_path / "run"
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
    if whole_weights:
        own += ("language.lora_rank=null", "algorithm.learning_rate=3e-5")
        own += ("learner.sharding=fsdp", "learner.workers=2")
    server.start()
    command = [*COMMAND, "train", "run.yaml", *own, "--run-dir", run, "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as training:
        try:
            eventually(lambda: (run / "rollouts/000002.arrow").exists() or training.poll(), 600)
            if not whole_weights:  # Wait until it is collecting.
                eventually(lambda: len(server.cards()) > 1 or training.poll(), 120)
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
    # With an adapter the server rounds to bfloat16. At first, that is all that differs.
    assert gaps[0] < 0.06
    assert max(gaps) < (0.001 if whole_weights else 0.25)


@pytest.mark.slow
def test_the_lookup_program_learns_through_a_real_server(tmp_path):
    def trained(*arguments):
        command = [*COMMAND, "train", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, cwd=PROGRAMS))

    start, run = tmp_path / "start", tmp_path / "run"
    trained("lookup-warmup", "--run-dir", start)
    # Without these two, a CPU that lacks AVX-512 takes hours.
    options = ("--dtype float32", "--block-size 32")
    server = Real(load_config("lookup-llm").language.model, tmp_path / "vllm.log", *options)
    own = ("language.engine=vllm", f"language.vllm.url={server.url}", "iterations=12")
    server.start()
    try:
        summary = trained("tool_loop.yaml", *own, "--from", start, "--run-dir", run)
    finally:
        server.kill()
    before = metrics(run)[0]["start_eval_success"]
    print(f"held out: {before:.0%} to {summary['eval_success']:.0%}")
    assert summary["eval_success"] >= before + 0.25
