"""Tiny random language models, saved as a user's folder would be, and text environments."""

import math

import tokenizers
import torch
import transformers

from rllib_lite import load_config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.base import TextEnv
from rllib_lite.language.policy import LanguagePolicy
from rllib_lite.workers.agents import agent_for

CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ CONTENT }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SIZES = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 1}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
KINDS = {
    "llama": (transformers.LlamaConfig(**LLAMA), CHAT.replace("CONTENT", "m.content")),
    "gpt2": (transformers.GPT2Config(**SIZES), None),
    "rewriting": (
        transformers.LlamaConfig(**LLAMA),
        CHAT.replace("CONTENT", "'...' if m.role == 'assistant' and not loop.last else m.content"),
    ),
    "sliding": (
        transformers.MistralConfig(**LLAMA, sliding_window=120, max_position_embeddings=512),
        None,
    ),
    "alibi": (transformers.BloomConfig(**SIZES), None),
    "mixture": (
        transformers.Llama4TextConfig(
            **LLAMA, head_dim=8, intermediate_size_mlp=48, num_local_experts=2
        ),
        None,
    ),
    "experts": (
        transformers.Qwen3MoeConfig(
            **LLAMA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
        ),
        None,
    ),
    "longrope": (
        transformers.Phi3Config(
            **LLAMA,
            pad_token_id=0,
            max_position_embeddings=512,
            original_max_position_embeddings=64,
            rope_parameters={
                "rope_type": "longrope",
                "factor": 8.0,
                "short_factor": [1.0] * 4,
                "long_factor": [8.0] * 4,
            },
        ),
        None,
    ),
    "recurrent": (transformers.MambaConfig(**SIZES, state_size=4), None),
}


def save_model(kind, folder, own_template=None):
    """Its tokenizer has merges, so sampled tokens are often not those of their own text."""
    config, template = KINDS[kind]
    letters = ["\n", *map(chr, range(32, 127)), "\u200b"]
    merges = [(a, b) for a in "aeht u" for b in "enrst"][:29]
    words = ["<s>", "</s>", *letters, *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, merges))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=own_template or template,
    )
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def text_config(folder, *overrides, env="tiny_models:Doors"):
    settings = {
        "env": {"id": env},
        "rollout": {"mode": "groups", "groups": 2, "group_size": 3, "envs": 5},
        "language": {"model": str(folder), "max_new_tokens": 6, "max_turns": 3, "temperature": 0.8},
        "algorithm": {"estimator": "grpo", "epochs": 1, "minibatch_size": 9999},
        "evaluation": {"episodes": 10},
    }
    return load_config(settings, *overrides)


def text_collector(config, problems=None):
    """Its policy's adapter and value head are not zero, as after some training."""
    policy = LanguagePolicy(config.language, config.algorithm.has_critic)
    rng = torch.Generator().manual_seed(0)
    for tensor in policy.state_dict().values():
        tensor += 0.03 * torch.randn(tensor.shape, generator=rng)
    return agent_for(config).policies.collector(policy, EnvFactory.find(config.env), 0, problems)


class Doors(TextEnv):
    """Pays for an answer by its first letter. Ends at the door "out", or after three steps."""

    def __init__(self, legal=False, obs="Room", invalid=None):
        self.obs, self.invalid = obs, invalid
        self.info = {"legal_actions": ["north", "north east", "south", "out"]} if legal else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.padding = 0, "!" * (seed % 7)
        return f"{self.obs} {seed}{self.padding}", self.info | {"instructions": "Pick a door."}

    def step(self, action):
        self.steps += 1
        reward = ord(action[0]) % 4 / 3
        if self.invalid and self.np_random.random() < 0.3:
            reward = {"none": None, "nan": math.nan}[self.invalid]
        return (
            f"Step {self.steps}{self.padding}",
            reward,
            action == "out" or self.steps == 3,
            False,
            self.info,
        )


def has_letter(answer, problem):
    return problem["letter"] in answer


def always_wrong(answer, problem):
    return -1.0
