import pytest
import torch
from builders import CUDA, batch_of, trainer_for
from tiny_models import text_collector, text_config

from rllib_lite.algorithms.advantages import gae
from rllib_lite.base.peers import Peers
from rllib_lite.data.fields import End
from rllib_lite.language.backend import sampled_steps

LEGAL = ("env.kwargs.legal=true", "language.legal_only=true", "language.actions_per_turn=2")
PPO = ("algorithm.estimator=gae", "language.kl_coef=0.1", "algorithm.entropy_coef=0.1")
PLAIN = "language.share_prefixes=false"


class Iteration:
    """One collection and one update, with how many tokens and logits each computed."""

    def __init__(self, folder, *overrides, device="cpu", peers=None):
        config = text_config(folder, "algorithm.max_grad_norm=null", *overrides)
        collector = text_collector(config)
        self.policy = policy = collector.player.policy
        self.trainer = trainer_for(config, policy, device, peers)
        tokens, logits = [], []
        for module, sizes in (
            (policy.model.get_input_embeddings(), tokens),
            (policy.model.get_output_embeddings(), logits),
        ):
            module.register_forward_hook(
                lambda m, a, out, own=sizes: own.append(out[..., 0].numel())
            )
        assert policy.network.has_known_logits  # Its trial is not to be counted.
        tokens.clear()
        self.batch = collector.collect(1, 0)
        self.generated = sum(tokens)
        tokens.clear(), logits.clear()
        self.metrics = self.trainer.update(self.batch, 1)
        self.trained, self.logits = sum(tokens), sum(logits)
        self.gradient = self.trainer.algorithm.optimizer.gradient


def assert_same_gradient(one, other):
    assert one.abs().max() > 1e-3
    torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-4 * one.abs().max().item())


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "rewriting"])
@pytest.mark.parametrize(
    "settings",
    [PPO, (*LEGAL, "language.lora_rank=null", "language.kl_coef=0.1")],
    ids=["free", "legal"],
)
def test_the_shared_path_equals_the_plain_one(tiny, kind, settings, device):
    shared, plain = (
        Iteration(tiny(kind), *settings, *more, device=device) for more in ((), [PLAIN])
    )
    assert (shared.policy.network.shares, plain.policy.network.shares) == (True, False)
    assert shared.batch.rows["episode_length"].max() > 1
    assert shared.batch.steps["action"].tolist() == plain.batch.steps["action"].tolist()
    torch.testing.assert_close(
        *(one.batch.steps["log_prob"] for one in (shared, plain)), rtol=0, atol=1e-4
    )
    assert max(shared.metrics["log_prob_gap"], plain.metrics["log_prob_gap"]) < 1e-4
    assert shared.metrics == pytest.approx(plain.metrics, rel=1e-3, abs=1e-4)
    assert shared.metrics["reference_kl"] > 0
    assert_same_gradient(shared.gradient, plain.gradient)
    assert shared.generated < plain.generated
    assert shared.trained < plain.trained


def test_a_prefix_is_computed_once_and_logits_only_where_there_is_loss(tiny):
    one_group = ("rollout.groups=1", "rollout.group_size=5")
    shared, plain = (Iteration(tiny(), *one_group, *more) for more in ((), [PLAIN]))
    prompt = int(shared.batch[0].steps["loss_mask"].int().argmax())
    assert shared.trained <= shared.batch.num_steps - 4 * prompt
    # The cache lasts across turns, so generation too sees each token once, padding aside.
    assert shared.generated <= 5 * int(shared.batch.lengths.max()) - 4 * prompt + 10
    assert shared.logits < plain.logits == plain.batch.steps["loss_mask"].sum()


@pytest.mark.parametrize("kind", ["sliding", "alibi", "recurrent"])
def test_an_architecture_that_takes_no_tree_uses_the_plain_path(tiny, kind):
    done = Iteration(tiny(kind), *LEGAL, "language.lora_rank=null", "language.max_turns=2")
    assert not done.policy.network.shares
    assert done.metrics["log_prob_gap"] < 1e-4


def test_how_the_work_is_split_changes_no_gradient(tiny):
    settings = (*PPO, "algorithm.loss_average=episode")
    whole = Iteration(tiny(), *settings).gradient
    small = (*settings, "language.token_budget=40", "language.gradient_checkpointing=true")

    def agree(totals):  # Gradients stay apart. Only the check that states are equal is answered.
        if totals.dtype == torch.float64 and totals.shape == (2,):
            totals.fill_(totals.sum())

    parts = [Iteration(tiny(), *small, peers=Peers(rank, 2, agree)).gradient for rank in (0, 1)]
    assert_same_gradient(whole, sum(parts))
    assert all(part.any() for part in parts)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_bfloat16_keeps_the_gap_small(tiny, device):
    assert 0 < Iteration(tiny(), "learner.bf16=true", device=device).metrics["log_prob_gap"] < 0.1


def test_gae_skips_the_context():
    # One episode in two rows, with three sampled tokens. The first reward is on a forced token.
    mask = [False, True, False, False, True, True]
    zeros = dict.fromkeys(("action", "log_prob", "entropy"), [0.0] * 6)
    rows = [[0, 0, 1], [0, 0, 8]]
    batch = batch_of(rows, ends=[End.CUT, End.TRUNCATED], episodes=[0, 0], loss_mask=mask, **zeros)
    sampled = sampled_steps(batch)
    assert (len(sampled), sampled.steps["reward"].tolist()) == (1, [1, 0, 8])
    _, targets = gae(sampled, sampled.steps["reward"], torch.zeros(3), torch.ones(1), 0.5, 1.0)
    assert targets.tolist() == [3, 4, 8]


def test_with_lora_the_state_is_the_adapter_and_the_reference_is_without_it(tiny):
    done = Iteration(tiny())
    assert all("lora_" in name for name in done.policy.state_dict())
    tokens, base = torch.tensor([[5, 6, 7]]), text_collector(text_config(tiny())).player.policy
    untrained = base.model.unload()(tokens).logits[0, -1] / 0.8
    with done.policy.reference() as reference:
        torch.testing.assert_close(reference.run([2], input_ids=tokens)[0][0], untrained)


def test_a_batch_without_a_sampled_token_is_no_update(tiny):
    assert Iteration(tiny(), "language.max_context=5", *PPO).metrics["updates"] == 0
