"""Sampling, losses, evaluation, adapters and memory of a language model."""

import json
import logging
import math
import shutil

import peft
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import transformers
from below_flow import evaluate, train, train_to
from builders import trainer_for
from runs import IN_PROCESS, metrics
from talk import PROMPTS, SEEN, prompted
from tiny_models import CHAT, save_model, text_collector, text_config

from rllib_lite import load_config, load_policy
from rllib_lite.agents.memory_plan import fullest
from rllib_lite.algorithms.ppo import SequenceLoss
from rllib_lite.algorithms.samples import Prediction
from rllib_lite.base.intervals import pass_at, variance_ratio
from rllib_lite.errors import InputError
from rllib_lite.jobs.exports import export_run
from rllib_lite.language.conversation.dialogue import Dialogue
from rllib_lite.language.engines import cache
from rllib_lite.language.engines.in_process import drawn
from rllib_lite.language.examples import example_in
from rllib_lite.language.model import loading
from rllib_lite.language.model.loading import dtype_on
from rllib_lite.pipeline.folders import default_run_dir
from rllib_lite.pipeline.verdict.pairing import read_scores
from rllib_lite.storage.history import History
from rllib_lite.workers import hardware
from rllib_lite.workers.agents import agent_for

SHORT = (*IN_PROCESS, "iterations=2", "evaluation.final_episodes=2", "evaluation.episodes=2")
TOKENS = torch.tensor([[5, 6, 7]])


def test_an_answer_ends_with_a_stop_string(tiny):
    settings = "language.stop=[END, ';']", "rollout.envs=6"
    batch = prompted(tiny(), "talk:length", *settings, says=["a END b;"]).collect(1, 0)
    assert (SEEN[0][0], batch[0].steps["loss_mask"].sum()) == ("a END", 5)
    assert not batch.rows["info", "cut_answers"].any()


def test_top_p_by_hand():
    probs, draws = torch.tensor([[0.1, 0.5, 0.3, 0.1]]), torch.tensor([[0, 0.61, 0.63, 0.99, -1.0]])
    assert drawn(probs, draws.double(), 1).tolist() == [[0, 2, 2, 3, 1]]
    assert drawn(probs, draws.double(), 0.7).tolist() == [[1, 1, 2, 2, 1]]


def test_a_tiny_top_p_is_greedy(tiny):
    batch = prompted(
        tiny(), "talk:length", "language.top_p=1e-6", "language.max_new_tokens=5"
    ).collect(1, 0)
    assert len(set(batch.text["answer"])) == 1


def test_arguments_reach_the_chat_template(tmp_path):
    folder = save_model("llama", tmp_path, "{{ mood }}" + CHAT.replace("CONTENT", "m.content"))
    collector = prompted(
        folder, "talk:length", "language.chat_template_kwargs.mood=glad", says="ab"
    )
    tokens = collector.collect(1, 0)[0].steps["action"].tolist()
    assert collector.player.policy.chat.decode(tokens).startswith("glad<s>")
    with pytest.raises(InputError, match="has mod, which the model's chat template does not use"):
        prompted(folder, "talk:length", "language.chat_template_kwargs.mod=glad")


def test_gspo_by_hand():
    log_probs, zeros = torch.tensor([0.3, -0.1, 0.5], requires_grad=True), torch.zeros(3)
    columns = {"log_prob": zeros, "advantage": torch.ones(3), "episode": torch.tensor([7, 7, 2])}
    terms = SequenceLoss(0.2, 0.2, 0, 0)(Prediction(log_probs, zeros, zeros), columns)
    terms["loss"].sum().backward()
    assert terms["loss"].tolist() == pytest.approx([-math.exp(0.1), -math.exp(0.1), -1.2])
    assert log_probs.grad.tolist() == pytest.approx([-math.exp(0.1), -math.exp(0.1), 0])


def updated(config, change=lambda batch: None):
    collector = text_collector(config)
    change(batch := collector.collect(1, 0))
    trainer = trainer_for(config, collector.player.policy)
    return trainer.update(batch, 1), trainer.algorithm.optimizer.gradient


def test_gspo_sees_an_episode_of_several_rows_whole(tiny):
    def stale(batch):
        batch.steps["log_prob"] += torch.linspace(-1, 1, batch.num_steps).mul(99).sin() / 2

    settings = "algorithm.ratio=sequence", "language.history=0"
    whole, pieces, by_step = (
        updated(text_config(tiny(), *settings, more), stale)[1]
        for more in (
            "language.token_budget=9999",
            "language.token_budget=40",
            "algorithm.ratio=step",
        )
    )
    torch.testing.assert_close(whole, pieces, rtol=1e-3, atol=1e-5)
    assert (whole - by_step).abs().max() > 1e-3


def test_cut_answers_are_marked_and_can_be_kept_out_of_the_loss(tiny):
    def only_group_0_is_cut(batch):
        assert batch.rows["info", "cut_answers"].sum() > 0
        batch.rows["info", "cut_answers"][:] = batch.rows["group_id"] == 0

    masked = text_config(tiny(), "language.mask_cut_answers=true", "rollout.envs=6")
    collector = text_collector(plain := text_config(tiny(), "rollout.envs=6"))
    batch, trainer = collector.collect(1, 0), trainer_for(plain, collector.player.policy)
    trainer.update(batch[batch.rows["group_id"] == 1], 1)
    expected = trainer.algorithm.optimizer.gradient
    torch.testing.assert_close(
        updated(masked, only_group_0_is_cut)[1], expected, rtol=1e-3, atol=1e-5
    )
    assert updated(masked, lambda b: b.rows["info", "cut_answers"].fill_(1))[0]["updates"] == 0


def test_what_a_run_shows_of_itself(tiny, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt,letter\nSay,e\nTell,t\nAsk,?\n")
    rewards = "env.kwargs.reward=[tiny_models:has_letter, talk:length]"
    settings = f"env.problems={tmp_path / 'a.csv'}", rewards, "algorithm.warmup_iterations=4"
    settings += ("algorithm.learning_rate=3e-4",)
    train(text_config(tiny(), *SHORT, *settings, env=PROMPTS), run := tmp_path / "run")
    first, second = metrics(run)
    assert [first["learning_rate"], second["learning_rate"]] == [7.5e-5, 1.5e-4]
    assert first["cut_rate"] > 0.5
    assert "episodes had an answer that was cut off" in caplog.text
    (start,) = (run / "evaluations").glob("000000-*")
    assert first["start_eval_return"] == pytest.approx(read_scores(start).mean())
    assert "start_eval_return" not in second
    assert History.of(run).points("eval_return") == [(0, first["start_eval_return"])]

    scored = evaluate(run, samples=6)
    rows = pq.read_table(scored["results"]).to_pylist()
    assert [(row["problem_id"], row["sample"]) for row in rows[5:7]] == [(0, 5), (1, 0)]
    for row in rows:
        assert row["info.length"] == len(row["answer"].strip()) + 0.5
        assert json.loads(row["transcript"])[-1]["content"] == row["answer"]
    solved = {row["problem_id"] for row in rows if row["success"]}
    assert scored["info"]["info.pass@6"] == pytest.approx(len(solved) / 3)
    assert scored["info"]["info.pass@1"] == pytest.approx(scored["success_rate"])
    assert (scored["episodes"], len(read_scores(scored["results"]))) == (18, 3)
    assert 0 < scored["success_rate"] < len(solved) / 3


def test_pass_at_k_and_the_variance_ratio_by_hand():
    assert [pass_at(k, 4, 1) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert pass_at(2, 4, 2) == pytest.approx(5 / 6)
    # The variances 0, 0, 0 and 4 have the mean 1 and the standard deviation 3 ** 0.5.
    assert (variance_ratio(4, 4, 16), variance_ratio(4, 0, 0)) == (3**0.5, 0)


def test_steering_reaches_the_language_settings(tiny, tmp_path):
    train_to(1, text_config(tiny(), *SHORT), tmp_path)
    train(text_config(tiny(), *SHORT, "language.kl_coef=0.1"), tmp_path)
    assert ["reference_kl" in line for line in metrics(tmp_path)] == [False, True]


def test_from_a_peft_adapter_to_one(tiny, tmp_path):
    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(tiny())

    shape = {"r": 3, "lora_alpha": 5, "use_rslora": True, "target_modules": ["q_proj", "up_proj"]}
    theirs = peft.get_peft_model(base(), peft.LoraConfig(**shape, init_lora_weights=False))
    theirs.save_pretrained(adapter := tmp_path / "adapter")
    config = text_config(
        tiny(), *SHORT, f"language.adapter={adapter}", "algorithm.learning_rate=0.1"
    )
    train_to(0, config, tmp_path / "begun")
    torch.testing.assert_close(
        load_policy(tmp_path / "begun").model(TOKENS).logits, theirs(TOKENS).logits
    )

    train_to(1, config, run := tmp_path / "run")
    with pytest.raises(InputError, match="does not fit"):
        train(load_config(config, f"language.model={tiny('mixture')}"), tmp_path / "other")
    with pytest.raises(InputError, match=r"decides language.lora_rank"):
        train(load_config(config, "language.lora_rank=4"), tmp_path / "other")
    before = default_run_dir(config)
    (adapter / "adapter_config.json").write_text(json.dumps(shape | {"peft_type": "LORA"}))
    assert default_run_dir(config) != before
    shutil.rmtree(adapter)
    train(config, run)
    export_run(run, tmp_path / "out", adapter=True)
    logits = peft.PeftModel.from_pretrained(base(), tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(logits, load_policy(run).model(TOKENS).logits)
    assert (logits - theirs(TOKENS).logits).abs().max() > 0.1


def test_an_adapter_with_whole_layers_keeps_the_model_in_float32(tiny, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    peft.get_peft_model(base, peft.LoraConfig(modules_to_save=["lm_head"])).save_pretrained(
        tmp_path
    )
    settings = f"language.adapter={tmp_path}", "language.dtype=bfloat16"
    policy = text_collector(text_config(tiny(), *settings)).player.policy
    assert {own.dtype for own in policy.parameters()} == {torch.float32}


def test_an_example_is_trained_on_its_answers_alone(tiny):
    chat_setup = text_collector(text_config(tiny())).player.policy.chat_setup
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate("abcd")
    ]
    for row, learned in (
        ({"messages": turns}, "b</s>d</s>"),
        ({"prompt": turns[:3], "completion": turns[3:]}, "d</s>"),
        ({"prompt": "a", "completion": 42}, "42</s>"),
    ):
        (dialogue := Dialogue(chat_setup)).replay(*example_in(row))
        (sequence,) = dialogue.sequences
        tokens = torch.tensor(sequence.tokens)[torch.tensor(sequence.sampled)]
        assert chat_setup.chat.decode(tokens.tolist()) == learned
        assert sequence.text + "\n" == chat_setup.chat.render(
            dialogue.transcript(), prompting=False
        )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "with id 0: it has text; give messages"),
        ({"messages": [{"role": " User", "content": "a"}]}, "no answer of the assistant"),
        ({"prompt": "a", "completion": " "}, "its completion is empty"),
        ({"prompt": "a", "completion": "b" * 99}, "more than 50 tokens"),
    ],
)
def test_a_bad_example_is_named(tiny, tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    settings = {
        "offline": {"data": str(tmp_path / "a.jsonl"), "holdout": 0},
        "language": {"model": str(tiny()), "max_context": 50},
        "algorithm": {"type": "bc"},
    }
    with pytest.raises(InputError, match=message):
        train(load_config(settings, *IN_PROCESS), tmp_path / "run")


def test_frozen_weights_in_bfloat16(tiny, tmp_path):
    config = text_config(tiny(), *SHORT, "algorithm.estimator=gae", "language.kl_coef=0.1")
    assert [dtype_on(on, config.language) for on in ("cpu", "cuda")] == [
        torch.float32,
        torch.bfloat16,
    ]
    train_to(1, config, tmp_path)
    train(load_config(config, "language.dtype=bfloat16"), tmp_path)
    assert 1e-4 < metrics(tmp_path)[1]["log_prob_gap"] < 0.1
    policy = load_policy(tmp_path)
    assert {p.dtype == torch.float32 for p in policy.parameters() if not p.requires_grad} == {False}
    assert {own.dtype for own in policy.state_dict().values()} == {torch.float32}
    assert policy.network.shares

    history = History.of(tmp_path)
    weights = safetensors.torch.load(history.storage.read(history.checkpoint().weights))
    assert all(name.startswith("policy.") for name in weights)


@pytest.mark.parametrize(("reward", "most"), [("talk:length", 2**31), (None, 1)])
def test_finished_caches_do_not_pile_up(tiny, monkeypatch, reward, most):
    monkeypatch.setattr(cache, "_MOST_KEPT_BYTES", most)
    collector = (
        prompted(tiny(), reward, "language.max_new_tokens=5")
        if reward
        else text_collector(text_config(tiny()))
    )
    monkeypatch.setattr(engine := collector.player.policy.engine, "forget", lambda: None)
    collector.collect(1, 0)
    assert len(engine._contexts._finished) == (0 if reward else 1)


def test_a_collectors_model_is_on_the_device_only_in_its_turn():
    moves = []
    model = type("Model", (), {"to": lambda self, device: moves.append(device)})()
    with pytest.raises(KeyError), hardware.taking_turns("meta", model):
        raise KeyError
    assert moves == ["meta", "cpu"]


@pytest.mark.parametrize(("device", "warnings"), [("auto", 1), ("cpu", 0)])
def test_a_large_model_on_the_cpu_is_warned_of(
    tiny, tmp_path, monkeypatch, caplog, device, warnings
):
    monkeypatch.setattr(hardware, "_LARGE_MODEL", 1000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with caplog.at_level(logging.WARNING):
        train_to(0, text_config(tiny(), *SHORT, f"learner.device={device}"), tmp_path)
    assert caplog.text.count("is trained on the CPU") == warnings


@pytest.mark.parametrize("kind", ["mixture", "experts"])
def test_a_mixtures_router_and_experts_get_no_adapter(tiny, tmp_path, kind):
    train_to(1, text_config(tiny(kind), *SHORT), tmp_path)
    assert metrics(tmp_path)[0]["log_prob_gap"] < 1e-4
    names = load_policy(tmp_path).state_dict()
    assert any("q_proj" in name for name in names)
    assert not any(part in name for name in names for part in (".router.", ".gate.", ".experts."))


@pytest.mark.parametrize(("asked", "limit"), [("null", 64), (200, 200)])
def test_longrope_encodes_positions_in_one_way_throughout(tiny, tmp_path, asked, limit):
    train_to(1, text_config(tiny("longrope"), *SHORT, f"language.max_context={asked}"), tmp_path)
    assert metrics(tmp_path)[0]["log_prob_gap"] < 1e-4
    assert load_policy(tmp_path).network.max_context == limit
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_model_that_samples_otherwise_than_it_trains_is_stopped(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "longrope_switch", lambda settings: None)
    with pytest.raises(InputError, match="which is no rounding"):
        train_to(1, text_config(tiny("longrope"), *SHORT), tmp_path)


def test_a_gpu_that_a_server_has_filled_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (100, 80 * 2**30))
    loading.check_room_beside_vllm(torch.nn.Linear(2, 2))
    with pytest.raises(InputError, match="--gpu-memory-utilization"):
        loading.check_room_beside_vllm(torch.nn.Linear(20, 20))


def test_the_estimate_of_a_7b_model(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)  # 6.74 billion weights.
    memory = fullest(agent_for(text_config(tmp_path, "language.max_context=100")).checks.memory())
    assert memory["a collector's weights"] == pytest.approx(2 * 6.74e9 + 4 * 20e6, rel=1e-3)
    assert memory["its key-value cache"] == 5 * 100 * 32 * 2 * 4096 * 2
