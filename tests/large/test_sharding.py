"""Sharded learners train as one plain learner does, on the batches of its run."""

import shutil

import pytest
import torch
import transformers
from below_flow import evaluate, train, train_to
from ranks import on_learners, repeat_updates
from runs import IN_PROCESS, metrics
from talk import warm_up
from tiny_models import text_config

from rllib_lite import load_config, load_policy
from rllib_lite.base.sharding import is_sharded, local_part, rows_of_shard
from rllib_lite.errors import InputError
from rllib_lite.jobs.exports import export_run
from rllib_lite.storage import storage_at
from rllib_lite.storage.checkpoints import read_state, read_weights
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import is_run_file
from rllib_lite.workers.batches import load_batch

SHORT = ("iterations=2", "evaluation.every=null", "evaluation.final_episodes=2")
FULL = ("language.lora_rank=null", "algorithm.learning_rate=1e-3")
UNEVEN = ("language.token_budget=150", "algorithm.minibatch_size=40", "rollout.groups=3")
"""Minibatches of one or two groups, in passes that do not come out even among the learners."""
WITH_EVERYTHING = ("language.kl_coef=0.1", "algorithm.estimator=gae", "algorithm.entropy_coef=0.1")
TOKENS = torch.tensor([[5, 6, 7]])
SLOW = pytest.mark.slow


def sharded(config, learners, *overrides):
    return load_config(config, "learner.sharding=fsdp", f"learner.workers={learners}", *overrides)


def plain_run(config, folder):
    """The run of one plain learner, and a copy of its folder for other learners to write to."""
    train_to(config.iterations, load_config(config, *IN_PROCESS), folder / "plain")
    return folder / "plain", storage_at(shutil.copytree(folder / "plain", folder / "sharded"))


def assert_ends_like(run, storage, checkpoint):
    history = History.of(run)
    first = read_weights(history.storage, history.checkpoint("first").weights).tensors
    expected = read_state(history.storage, history.checkpoint().state).tensors
    found = read_state(storage, checkpoint.state).tensors
    assert found.keys() == expected.keys()
    moved = max(float((expected[name] - first[name]).abs().max()) for name in first)
    assert moved > 5e-4
    for name in expected:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-3, atol=moved / 100)


@pytest.mark.parametrize(
    ("learners", "kind", "settings"),
    [
        (2, "llama", (*UNEVEN, *WITH_EVERYTHING)),
        (3, "gpt2", (*UNEVEN, *WITH_EVERYTHING, *FULL)),
        # Rank 2 has fewer rows than there are learners, and one pass takes the whole batch.
        (3, "llama", ("language.lora_rank=2", "language.token_budget=9999")),
        # An episode's rows stay in one piece, which takes several passes.
        (2, "llama", (*FULL, *UNEVEN, "algorithm.ratio=sequence", "language.history=0")),
        (2, "llama", (*FULL, "rollout.overlap=true", "language.gradient_checkpointing=true")),
        pytest.param(3, "experts", (*FULL, *UNEVEN), marks=SLOW),
        pytest.param(2, "mixture", UNEVEN, marks=SLOW),
        pytest.param(2, "alibi", (*FULL, *UNEVEN), marks=SLOW),
        pytest.param(2, "sliding", (*UNEVEN, "language.kl_coef=0.1"), marks=SLOW),
        pytest.param(2, "recurrent", (*FULL, "language.max_turns=1"), marks=SLOW),
    ],
)
def test_sharded_learners_end_like_a_plain_one(tiny, tmp_path, learners, kind, settings):
    config = text_config(tiny(kind), *SHORT, *settings)
    run, storage = plain_run(config, tmp_path)
    results = on_learners(sharded(config, learners), storage, repeat_updates, run, None, 2)
    checkpoint, lines = results[0]
    assert all(result == results[0] for result in results)
    assert len(checkpoint.weights.shards) == learners
    assert all(is_run_file(file.path) for file in checkpoint.files)
    assert_ends_like(run, storage, checkpoint)
    for line, expected in zip(lines, metrics(run), strict=True):
        assert line == pytest.approx({name: expected[name] for name in line}, rel=1e-2, abs=1e-4)


def test_sharded_learners_clone_like_a_plain_one(tiny, tmp_path):
    config = load_config(warm_up(tiny()), "iterations=2", "algorithm.updates=2")
    config = load_config(config, "algorithm.learning_rate=1e-3", "offline.holdout=0.3")
    run, storage = plain_run(config, tmp_path)
    (checkpoint, lines), *_ = on_learners(sharded(config, 3), storage, repeat_updates, run, None, 2)
    assert_ends_like(run, storage, checkpoint)
    assert lines[-1]["held_out_loss"] == pytest.approx(metrics(run)[-1]["held_out_loss"], 1e-4)


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("toy_algorithms:TorchAdam", marks=SLOW)])
def test_a_checkpoint_goes_on_with_any_number_of_learners(tiny, tmp_path, algorithm):
    config = text_config(tiny(), *SHORT, *FULL, "iterations=4", f"algorithm.type={algorithm}")
    run, storage = plain_run(config, tmp_path)
    checkpoint = None
    for iteration, learners in enumerate((3, 2, 1, 2), 1):
        work = (repeat_updates, run, checkpoint, iteration)
        (checkpoint, _), *_ = on_learners(sharded(config, learners), storage, *work)
    assert_ends_like(run, storage, checkpoint)


def test_an_unwritten_optimiser_is_rebuilt_exactly(tiny, tmp_path):
    config = text_config(tiny(), *SHORT, *FULL, "iterations=4")
    run, storage = plain_run(config, tmp_path)
    seldom = sharded(config, 2, "storage.checkpoint_share=1e-9")
    (third, _), _ = on_learners(seldom, storage, repeat_updates, run, None, 3)
    assert (third.learner, third.rebuild.iteration, len(third.rebuild.updates)) == ((), 1, 2)
    (resumed, _), _ = on_learners(seldom, storage, repeat_updates, run, third, 4)
    (undisturbed, _), _ = on_learners(seldom, storage, repeat_updates, run, None, 4)
    assert resumed == undisturbed
    assert resumed.learner


def held_and_scored(learner, source):
    """How many numbers of each kind this learner holds, and how many tokens it puts through."""
    history = History.of(source)
    first = learner.initialize(history.inputs)
    trainer = learner.change(first.state)
    policy = trainer.learner.policy
    with policy.reference() as reference:
        models = {"policy": policy.model, "reference": reference.model}
    held = {name: sum(local_part(p).numel() for p in m.parameters()) for name, m in models.items()}
    moments = trainer.algorithm.optimizer.state_dict().values()
    held["optimiser"] = sum(local_part(each).numel() for each in moments if is_sharded(each)) / 2

    tokens = []
    for model in models.values():
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_hook(lambda m, inputs, out: tokens.append(inputs[0].numel()))
    steps = trainer.learner.prepare(load_batch(history.storage, history.progress(1).batches))
    trainer.learner.log_probs(steps)
    return held, sum(tokens)


@pytest.mark.slow
def test_each_learner_holds_and_scores_only_its_share(tiny, tmp_path):
    settings = (*FULL, *WITH_EVERYTHING, "rollout.groups=6", "language.token_budget=150")
    config = text_config(tiny(), *SHORT, "iterations=1", *settings)
    run, storage = plain_run(config, tmp_path)
    ((whole, all_tokens),) = on_learners(sharded(config, 1), storage, held_and_scored, run)
    for held, tokens in on_learners(sharded(config, 2), storage, held_and_scored, run):
        assert held == dict.fromkeys(held, whole["policy"] / 2)
        assert tokens < 0.65 * all_tokens


@SLOW
def test_bfloat16_keeps_float32_master_weights(tiny, tmp_path):
    config = text_config(tiny(), *SHORT, *FULL, "language.kl_coef=0.1")
    run, storage = plain_run(config, tmp_path)
    half = sharded(config, 2, "learner.bf16=true")
    (checkpoint, lines), _ = on_learners(half, storage, repeat_updates, run, None, 2)
    assert 1e-4 < lines[0]["log_prob_gap"] < 0.1
    stored = read_state(storage, checkpoint.state).tensors
    assert {stored[name].dtype for name in stored if "model." in name} == {torch.float32}


def test_the_rows_of_shards_are_torchs():
    for rows in range(1, 12):
        for shards in range(1, 6):
            chunks = [chunk.tolist() for chunk in torch.arange(rows).chunk(shards)]
            chunks += [[]] * (shards - len(chunks))
            assert [list(rows_of_shard(rows, rank, shards)) for rank in range(shards)] == chunks


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("cartpole-ppo", "learner.sharding=fsdp"), "no language model"),
        (("cartpole-ppo", "rollout.gpus=own"), "no language model"),
        (("bandit-llm", "learner.sharding=fsdp"), "give the number of GPUs"),
    ],
)
def test_sharding_that_cannot_be_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_config(*settings)


@SLOW
@pytest.mark.parametrize("settings", [FULL, ("algorithm.learning_rate=0.01",)], ids=["all", "lora"])
def test_a_whole_run_on_ray(tiny, tmp_path, ray_cluster, settings):
    """Three learners begin, two go on, and the result is used in every way."""
    config = text_config(tiny(), *SHORT, *settings, "iterations=3", "rollout.workers=0")
    config = load_config(config, "learner.device=cpu", "rollout.overlap=true")
    train(load_config(config, *IN_PROCESS), plain := tmp_path / "plain")
    train_to(2, sharded(config, 3), run := tmp_path / "run")
    summary = train(sharded(config, 2), run)
    assert (summary["status"], list(summary["compared_with"])) == ("finished", ["start"])
    expected = load_policy(plain).model(TOKENS).logits
    torch.testing.assert_close(load_policy(run).model(TOKENS).logits, expected, rtol=0, atol=1e-2)

    export_run(run, tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported(TOKENS).logits, load_policy(run).model(TOKENS).logits)
    assert evaluate(run, 2)["mean_return"] == summary["eval_return"]

    rival = load_config(config, *IN_PROCESS, "iterations=0", f"evaluation.baseline={run}")
    started = train(rival, tmp_path / "started", run / "checkpoints/000003/state.safetensors")
    assert started["eval_return"] == summary["eval_return"]
    assert started["compared_with"]["baseline"]["score"] == summary["eval_return"]
    for folder in (run, tmp_path / "started"):
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        assert [name for name in names if not is_run_file(name)] == []
