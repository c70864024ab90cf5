"""TRL's own reward functions, through `GRPOTrainer` and through us. `make trl` runs this."""

import json
import os

import numpy as np
import pytest
import transformers
from talk import PROMPTS
from tiny_models import text_collector, text_config

from rllib_lite.language.engines.drafts import Draft
from rllib_lite.problems.table import Problem

pytestmark = pytest.mark.slow

REWARDS = """
from trl import rewards
from trl.rewards import accuracy_reward, reasoning_accuracy_reward, think_format_reward

cosine = rewards.get_cosine_scaled_reward(max_len=60)
repetition = rewards.get_repetition_penalty_reward()
overlong = rewards.get_soft_overlong_punishment(max_completion_len=50, soft_punish_cache=30)
"""
NAMES = ["accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"]
NAMES += ["cosine", "repetition", "overlong"]
ROW = {"prompt": [{"role": "user", "content": "2+2?"}], "solution": r"\frac{8}{2}"}
TEXTS = [
    r"<think>two and two</think>It is \boxed{4}</s>",
    r"<think>\boxed{4}?</think>No: \boxed{5}</s>",
    r"\boxed{4}</s>",
    "<think>" + "ha " * 30,
]
MOST_TOKENS = 60


class Replays:
    def __init__(self, chat, completions):
        self.chat = chat
        self.completions = completions

    def generate(self, requests):
        drafts = [Draft(request, self.chat) for request in requests]
        for draft, tokens in zip(drafts, self.completions, strict=True):
            for token in tokens:
                draft.take(token, -1.0, 0.0)
        return [draft.answer for draft in drafts]

    def forget(self):
        pass


def through_trl(folder, functions, completions, tmp_path):
    """Each function's rewards, [completions, functions], in one step of the real trainer."""
    import datasets
    import trl

    recorded = []

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, *arguments, **options):
            return completions, None, None

        def _calculate_rewards(self, *arguments):
            recorded.append(super()._calculate_rewards(*arguments))
            return recorded[-1]

    settings = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        num_generations=len(completions),
        per_device_train_batch_size=len(completions),
        max_completion_length=MOST_TOKENS,
        max_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    data = datasets.Dataset.from_list([ROW])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    Trainer(str(folder), functions, settings, data, processing_class=tokenizer).train()
    return recorded[0].numpy()


def test_trls_functions_give_the_same_numbers(tiny, tmp_path, monkeypatch):
    assert os.environ["HF_HUB_OFFLINE"] == "1"  # Or TRL reports its use to the hub.
    (tmp_path / "of_trl.py").write_text(REWARDS)
    monkeypatch.syspath_prepend(tmp_path)
    import of_trl

    settings = (
        f"env.kwargs.reward={json.dumps([f'of_trl:{name}' for name in NAMES])}",
        f"rollout={{groups: 1, group_size: {len(TEXTS)}}}",
        f"language.max_new_tokens={MOST_TOKENS}",
    )
    collector = text_collector(text_config(tiny(), *settings, env=PROMPTS), [Problem("1", ROW)])
    policy = collector.player.policy
    completions = [list(policy.chat.encode(text)[:MOST_TOKENS]) for text in TEXTS]
    policy.engine = Replays(policy.chat, completions)
    rows = collector.collect(1, 0).rows
    ours = np.stack([rows["info", name].numpy() for name in NAMES], axis=1)

    theirs = through_trl(tiny(), [getattr(of_trl, name) for name in NAMES], completions, tmp_path)
    assert (np.ptp(theirs, axis=0) > 0).all()
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    np.testing.assert_allclose(rows["episode_return"], np.nansum(theirs, axis=1), rtol=1e-5)
