"""What real GPUs need: an estimate for each, cards of their own, and an export in parts."""

import json
import os

import peft
import pytest
import torch
import transformers
from below_flow import train, train_to
from runs import IN_PROCESS
from tiny_models import text_config

from rllib_lite import load_config, load_policy
from rllib_lite.agents.memory_plan import GIB, fullest, plan_lines
from rllib_lite.cli.printing import summary_text
from rllib_lite.cluster.kuberay import _client_address
from rllib_lite.jobs.exports import export_run
from rllib_lite.language.model import writing
from rllib_lite.pipeline.opening import open_run
from rllib_lite.storage.checkpoints import read_weights
from rllib_lite.storage.history import History
from rllib_lite.workers import collector, hardware
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.provisioning import reservation_of

QWEN = {"vocab_size": 152_064, "max_position_embeddings": 32_768}
MODELS = {
    "countdown-7b": {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
    | {"num_attention_heads": 28, "num_key_value_heads": 4},
    "countdown-32b-lora": {"hidden_size": 5120, "intermediate_size": 27_648}
    | {"num_hidden_layers": 64, "num_attention_heads": 40, "num_key_value_heads": 8},
}
"""The published sizes of the recipes' models, Qwen2.5-7B-Instruct and Qwen2.5-32B-Instruct."""
SHORT = (*IN_PROCESS, "iterations=1", "evaluation.every=null", "evaluation.final_episodes=2")
TOKENS = torch.tensor([[5, 6, 7]])


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("model") for name in MODELS}
    for name, sizes in MODELS.items():
        transformers.Qwen2Config(**QWEN, **sizes).save_pretrained(folders[name])
    return lambda name, *more: load_config(name, f"language.model={folders[name]}", *more)


def plan_of(config):
    return agent_for(config).checks.memory()


@pytest.mark.parametrize(
    ("name", "weights"), [("countdown-7b", 7.6e9), ("countdown-32b-lora", 33e9)]
)
def test_the_recipes_fit_eight_cards(recipe, name, weights):
    plan = plan_of(recipe(name))
    learners, servers = plan["cards"]
    assert (learners["count"], servers["count"], plan["fits"]) == (6, 2, True)
    assert servers["parts"]["the server's weights"] == pytest.approx(2 * weights, rel=0.01)
    assert plan_lines(plan, "cuda")[-1].startswith("That fits 8 GPUs of 79 GiB")


def test_a_plan_that_does_not_fit_says_what_would(recipe):
    one_card = ("learner={device: cuda}", "rollout.gpus=shared", "language.engine=transformers")
    config = recipe("countdown-7b", *one_card)
    plan = plan_of(config)
    (card,) = plan["cards"]
    assert card["parts"]["gradients and optimiser"] == pytest.approx(12 * 7.6e9, rel=0.01)
    assert not plan["fits"]
    assert "learner.sharding=fsdp" in plan["changes"]
    assert plan_lines(plan, "cuda")[-1] == f"It would fit with {' '.join(plan['changes'])}"
    assert plan_of(load_config(config, *plan["changes"]))["fits"]
    for change in plan["changes"]:
        if "workers" not in change:  # Without that, sharding is refused.
            fewer = [other for other in plan["changes"] if other != change]
            assert not plan_of(load_config(config, *fewer))["fits"]


def test_a_model_that_no_card_holds_gets_no_false_advice(recipe):
    plan = plan_of(recipe("countdown-32b-lora", "learner.gpu_gib=24"))
    assert (plan["fits"], plan["changes"]) == (False, [])


def test_the_estimate_for_logits_does_not_grow_with_a_row(recipe):
    short, long = (
        plan_of(
            recipe("countdown-7b", "language.max_context=null", f"language.max_new_tokens={tokens}")
        )["cards"][0]["parts"]
        for tokens in (2000, 30_000)
    )
    assert short["logits"] == long["logits"] < 3 * GIB
    assert short["activations"] < long["activations"]


def test_collectors_share_the_learners_cards_or_have_their_own(recipe):
    settings = ("language.engine=transformers", "rollout.workers=2")
    own = recipe("countdown-7b", *settings)
    shared = recipe("countdown-7b", *settings, "rollout.gpus=shared")
    assert [reservation_of(config, apart=False).gpus for config in (own, shared)] == [8, 6]
    roles = [(card["role"], card["count"]) for card in plan_of(shared)["cards"]]
    assert roles == [("a learner and a collector", 2), ("a learner", 4)]
    assert "a collector's weights" in fullest(plan_of(shared))


def test_a_server_on_the_learners_card_counts_with_all_that_it_reserves(recipe):
    parts = fullest(plan_of(recipe("countdown-7b", "rollout.gpus=shared")))
    server = parts["the server's weights"] + parts["its key-value cache, at the least"]
    assert server == pytest.approx(0.4 * 79 * GIB)


def visible_gpus(role):
    return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "cards"), [("shared", 1), ("own", 2)])
def test_ray_gives_the_roles_their_cards(tiny, tmp_path, ray_cluster, gpus, cards):
    config = text_config(tiny(), "rollout.workers=1", "learner.workers=1", f"rollout.gpus={gpus}")
    with open_run(config, tmp_path) as run:
        seen = run.workers.collectors.all(visible_gpus) + run.workers.learners.all(visible_gpus)
    assert len(set(seen) - {""}) == cards


@pytest.mark.parametrize(("gpus", "turns"), [("shared", 3), ("own", 0)])
def test_the_model_stays_on_its_card_through_an_evaluation(
    tiny, tmp_path, monkeypatch, gpus, turns
):
    ended = []

    def end_turn(device, borrowed):
        ended.extend([borrowed] if borrowed else [])

    for module in (hardware, collector):
        monkeypatch.setattr(module, "end_turn", end_turn)
    settings = ("evaluation.final_episodes=60", "language.max_turns=1", f"rollout.gpus={gpus}")
    train(text_config(tiny(), *SHORT, *settings), tmp_path)
    assert len(ended) == turns  # One collection, and two evaluations of three chunks each.


def test_a_collector_on_a_gpu_holds_trained_weights_as_the_learners_compute(tiny, tmp_path):
    config = text_config(tiny(), *SHORT, "language.lora_rank=null")
    train_to(0, config, tmp_path)
    history = History.of(tmp_path)
    state = read_weights(history.storage, history.checkpoint().weights)

    def dtypes(device, *settings):
        policies = agent_for(load_config(config, *settings)).policies
        return {weight.dtype for weight in policies.playing_policy(state, device, 0).parameters()}

    sharded = ("learner.sharding=fsdp", "learner.workers=2")
    assert dtypes("cuda", *sharded) == {torch.bfloat16}
    assert dtypes("cuda") == dtypes("cpu", *sharded) == {torch.float32}


@pytest.mark.parametrize("kind", ["gpt2", "experts"])
@pytest.mark.parametrize("rank", ["null", 8])
def test_an_export_in_parts_loads_in_plain_transformers(tiny, tmp_path, monkeypatch, kind, rank):
    monkeypatch.setattr(writing, "_FILE_BYTES", 1)
    settings = (f"language.lora_rank={rank}", "algorithm.learning_rate=0.01")
    train_to(1, text_config(tiny(kind), *SHORT, *settings), run := tmp_path / "run")
    export_run(run, out := tmp_path / "out")
    assert len(list(out.glob("model-*.safetensors"))) > 3
    index = json.loads((out / "model.safetensors.index.json").read_text())
    base = transformers.modeling_utils.load_state_dict(tiny(kind) / "model.safetensors")
    assert index["weight_map"].keys() == base.keys()
    logits = transformers.AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits
    torch.testing.assert_close(logits, load_policy(run).model(TOKENS).logits)
    assert (logits - load_policy(run, checkpoint="first").model(TOKENS).logits).abs().max() > 0.01


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("gpt2", {"modules_to_save": ["lm_head"]}),
        ("gpt2", {"trainable_token_indices": [5, 6]}),
        ("gpt2", {"bias": "all"}),
        ("llama", {"use_dora": True}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_any_adapter_is_merged_into_a_model_stored_in_bfloat16(tiny, tmp_path, kind, shape):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny(kind), dtype=torch.bfloat16)
    base.save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(tiny(kind)).save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(**shape, init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(tmp_path / "adapter")
    settings = (f"language.adapter={tmp_path / 'adapter'}", "algorithm.learning_rate=0.01")
    train_to(1, text_config(tmp_path / "base", *SHORT, *settings), run := tmp_path / "run")
    export_run(run, tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = load_policy(run).model(TOKENS).logits
    torch.testing.assert_close(exported(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_language_model_is_offered_for_export_as_a_folder(tiny, tmp_path):
    summary = train_to(0, text_config(tiny(), *SHORT), tmp_path)
    assert summary_text(summary | {"status": "finished"}).endswith(" exported-model")


@pytest.mark.parametrize(
    ("head", "port"),
    [
        ({}, 31234),
        ({"serviceType": "NodePort"}, 10002),
        ({"serviceType": "LoadBalancer"}, 10002),
        ({"headService": {"spec": {"type": "NodePort"}}}, 10002),
        (
            {
                "headService": {
                    "spec": {"type": "NodePort", "ports": [{"name": "client", "port": 80}]}
                }
            },
            80,
        ),
    ],
)
def test_a_head_with_node_ports_is_reached_on_its_services_own_port(head, port):
    container = {"ports": [{"name": "client", "containerPort": 10002}]}
    cluster = {
        "spec": {"headGroupSpec": head | {"template": {"spec": {"containers": [container]}}}},
        "status": {
            "state": "ready",
            "head": {"serviceIP": "10.0.0.7"},
            "endpoints": {"client": "31234"},
        },
    }
    assert _client_address(cluster, nodes=1) == f"ray://10.0.0.7:{port}"
