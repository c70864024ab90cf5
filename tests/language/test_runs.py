"""Language models, from config to stored run."""

import json
import shutil

import pyarrow.dataset as ds
import pytest
import safetensors.torch
import torch
import transformers
from below_flow import train
from runs import IN_PROCESS, cli, metrics
from tiny_models import text_config

from rllib_lite import load_config, load_policy
from rllib_lite.errors import InputError
from rllib_lite.jobs.exports import export_run

SHORT = (*IN_PROCESS, "iterations=3", "evaluation.final_episodes=8", "algorithm.learning_rate=0.01")


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    (folder / "prompts.csv").write_text(
        "Prompt,Letter\n" + "".join(f"Say {n},k\n" for n in range(6))
    )
    settings = (
        f"env.problems={folder / 'prompts.csv'}",
        "env.kwargs.reward=tiny_models:has_letter",
        "rollout={mode: groups, groups: 4, group_size: 16, envs: 64, workers: 0}",
        "iterations=12",
        "language.unreadable_penalty=0",
        "algorithm.learning_rate=0.02",
    )
    config = text_config(tiny(), *SHORT, *settings, env="rllib_lite.envs.text.prompts:Prompts")
    return folder / "run", train(config, folder / "run")


def test_prompts_and_a_reward_function(trained):
    run_dir, summary = trained
    first, *_, last = metrics(run_dir)
    assert (first["success_rate"] < 0.2, last["success_rate"] > 0.8) == (True, True)
    assert summary["eval_success"] == 1
    assert {"unreadable_rate", "entropy", "answer_tokens", "in_group_std", "log_prob_gap"} < set(
        last
    )
    assert "k" in load_policy(run_dir).act("Say 1")
    state = safetensors.torch.load_file(run_dir / "checkpoints/000012/state.safetensors")
    assert all("lora_" in name for name in state if name.startswith("policy."))


def test_show_prints_transcripts_as_text(trained):
    shown = cli("show", trained[0]).stdout
    assert all(part in shown for part in ("best of group", "worst of group", "user      Say"))


def test_the_exported_model_is_the_trained_one(trained, tiny, tmp_path):
    export_run(trained[0], tmp_path / "merged")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")(
        "Say 1", return_tensors="pt"
    )
    merged, base = map(
        transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "merged", tiny())
    )
    logits = merged(**tokens).logits
    torch.testing.assert_close(
        logits, load_policy(trained[0]).model(**tokens).logits, rtol=0, atol=1e-4
    )
    assert (logits - base(**tokens).logits).abs().max() > 0.5
    assert len({path.stat().st_mode for path in (tmp_path / "merged").iterdir()}) == 1
    export_run(trained[0], tmp_path / "merged", adapter=True)
    assert not (tmp_path / "merged/model.safetensors").exists()
    with pytest.raises(InputError, match="add --force"):
        export_run(trained[0], tmp_path)


def test_a_run_in_parts_ends_on_the_same_weights_and_counts_exclusions(tiny, tmp_path, caplog):
    model = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    settings = (
        *SHORT,
        "algorithm.estimator=gae",
        "env.kwargs.invalid=none",
        "language.max_turns=1",
    )
    legal = ("env.kwargs.legal=true", "language.legal_only=true", "evaluation.final_episodes=20")
    config = text_config(model, *settings, *legal, "language.invalid_reward=exclude")
    whole = train(config, tmp_path / "whole")
    train(load_config(config, "iterations=1"), tmp_path / "parts")
    assert train(config, tmp_path / "parts")["weights_digest"] == whole["weights_digest"]

    lines = metrics(tmp_path / "whole")
    assert [line["episodes"] + line["excluded_episodes"] for line in lines] == [6] * 3
    stored = ds.dataset(tmp_path / "whole/rollouts", format="arrow").to_table(["transcript"])
    assert len(stored) == sum(line["episodes"] for line in lines) < 18
    assert json.loads(stored["transcript"][0].as_py())[0]["content"].startswith("Pick a door.")
    assert "of 20 evaluation episodes. Those do not count." in caplog.text

    weights = safetensors.torch.load_file(model / "model.safetensors")
    safetensors.torch.save_file({k: v + 1 for k, v in weights.items()}, model / "model.safetensors")
    with pytest.raises(InputError, match="no longer has the weights or template"):
        load_policy(tmp_path / "whole")


def test_a_collapse_of_the_spread_is_warned_of_once(tiny, tmp_path, caplog):
    tied = ("env.kwargs.legal=true", "language.max_turns=1", "iterations=5")
    train(text_config(tiny(), *SHORT, *tied), tmp_path)
    assert caplog.text.count("spread of returns within groups has collapsed") == 1


@pytest.mark.parametrize("name", ["bandit", "frozenlake", "sokoban", "countdown"])
def test_the_recipes_run(tiny, tmp_path, name):
    small = (
        "iterations=1",
        "rollout.groups=2",
        "rollout.group_size=2",
        "evaluation.final_episodes=2",
    )
    config = load_config(f"{name}-llm", *IN_PROCESS, *small, f"language.model={tiny()}")
    assert train(config, tmp_path)["status"] == "finished"
    assert metrics(tmp_path)[0]["episodes"] == 4


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("language.model=./no/such/folder", "no folder with a config.json"),
        ("env.id=CartPole-v1", "a language model needs a string"),
        ("language=null", "For text, set language.model"),
        ("language.lora_modules=[nothing]", "language.lora_modules do not suit"),
        ("language.max_context=9", "not one turn fits the context"),
        ("model.memory=gru", "model does not apply to a language model"),
    ],
)
def test_bad_settings(tiny, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        train(text_config(tiny(), *SHORT, setting), tmp_path)


def test_corrected_language_settings_get_new_first_weights(tiny, tmp_path):
    with pytest.raises(InputError, match="not one turn fits the context"):
        train(text_config(tiny(), *SHORT, "language.max_context=9"), tmp_path)
    train(text_config(tiny(), *SHORT, "language.lora_rank=2"), tmp_path)
    weights = load_policy(tmp_path).state_dict()
    assert {len(own) for name, own in weights.items() if "lora_A" in name} == {2}
    with pytest.raises(InputError, match=r"language.lora_alpha is 16(.0)? there and 64.0 here"):
        settings = ("language.lora_rank=2", "language.lora_alpha=64")
        train(text_config(tiny(), *SHORT, *settings), tmp_path / "other", tmp_path)


def test_an_episode_that_was_never_answered_has_no_score(tiny, tmp_path, caplog):
    prompts = [
        {"id": name, "prompt": "a" * 999 if "long" in name else "b"}
        for name in ("short", "long\x1b[2J")
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    env = f"env={{id: 'rllib_lite.envs.text.prompts:Prompts', problems: {tmp_path / 'a.jsonl'}}}"
    settings = ("env.kwargs.reward=tiny_models:always_wrong", "language.unreadable_penalty=0")
    config = text_config(
        tiny(), *SHORT, env, *settings, "language.actions_per_turn=1", "language.max_context=200"
    )
    assert train(config, tmp_path / "run")["eval_return"] == -1
    line = metrics(tmp_path / "run")[0]
    assert (line["episodes"], line["unanswered_episodes"], line["excluded_episodes"]) == (3, 3, 0)
    assert (
        "3 episodes got no answer, since not one turn fits the context: problem long\\x1b[2J."
        in caplog.text
    )
    assert "In an evaluation of 2, 1 episode got no answer" in caplog.text
