"""The update alone, each fast path beside its plain one. Needs neither Ray, Prefect nor a download.

The language model has SmolLM2-135M's shape and random weights.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import torch

from rllib_lite import load_config
from rllib_lite.algorithms.backends.autograd import AutogradBackend
from rllib_lite.algorithms.trainer import Trainer
from rllib_lite.base.peers import Peers
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import nest
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.policies.policy import Policy
from rllib_lite.workers.agents import agent_for

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}


def trainer(config: Config, policy: torch.nn.Module, device: str, plain: bool = False) -> Trainer:
    on = torch.device(device)
    policy = policy.to(on)
    backend = (
        AutogradBackend(policy, config, on)
        if plain
        else agent_for(config).policies.backend(policy, on)
    )
    return Trainer(config, policy, backend, on, Peers())


def compare(name: str, plain: Trainer, fast: Trainer, batch: Batch, repeats: int) -> None:
    """They alternate, after one update each that is not timed. An update ends on a wait."""
    seconds: dict[Trainer, list[float]] = {plain: [], fast: []}
    for _ in range(repeats + 1):
        for learner, own in seconds.items():
            started = time.perf_counter()
            learner.update(batch, 1)
            own.append(time.perf_counter() - started)
    slow, quick = (statistics.median(own[1:]) for own in seconds.values())
    print(f"| {name} | {slow * 1e3:,.0f} ms | {quick * 1e3:,.0f} ms | {slow / quick:.1f} |")


def network(recipe: str, device: str) -> None:
    config = load_config(recipe, "rollout.workers=1")
    factory = EnvFactory.find(config.env)
    policies = [Policy.for_run(config, factory.spaces()) for _ in range(3)]
    collector = agent_for(config).policies.collector(policies[0], factory, 0, None)
    collector.restore(None)
    plain, fast = (
        trainer(config, policies[1], device, plain=True),
        trainer(config, policies[2], device),
    )
    compare(f"`{recipe}`", plain, fast, collector.collect(1, 0), 15)


def save_random_model(folder: str) -> None:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.BPE({"</s>": 0, "a": 1}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    transformers.logging.disable_progress_bar()
    settings = transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)


def answers(groups: int, size: int, prompt: int, answer: int) -> Batch:
    rng, count, length = np.random.default_rng(0), groups * size, prompt + answer
    prompts = rng.integers(SHAPE["vocab_size"], size=(groups, prompt)).repeat(size, 0)
    tokens = np.hstack([prompts, rng.integers(SHAPE["vocab_size"], size=(count, answer))])
    sampled, zeros = np.tile(np.arange(length) >= prompt, count), torch.zeros(count * length)
    rows: dict[Any, Any] = {"group_id": np.arange(count) // size, "episode_id": np.arange(count)}
    steps: dict[Any, Any] = {"action": tokens.ravel(), "loss_mask": sampled, "entropy": zeros}
    steps["log_prob"] = zeros - np.log(SHAPE["vocab_size"])
    steps["reward"] = (rng.random(count * length) * sampled).astype(np.float32)
    return Batch(
        nest(rows | {"end": np.zeros(count, np.int8)}, count),
        nest(steps, count * length),
        torch.arange(count + 1) * length,
        {"allowed_tokens": np.array(["{}"] * count, object)},
    )


def language(folder: str, device: str, shape: tuple[int, int, int, int], budget: int) -> None:
    from rllib_lite.language.policy import LanguagePolicy

    learners = []
    for shared in ("false", "true"):
        config = load_config(
            "countdown-llm",
            f"language={{model: {folder}, share_prefixes: {shared}, token_budget: {budget}}}",
            "algorithm.minibatch_size=1000000",
        )
        learners.append(trainer(config, LanguagePolicy(config.language, False), device))
    name = "135M, {} groups of {}, {} + {} tokens".format(*shape)
    compare(name, *learners, answers(*shape), 3 if device == "cuda" else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    on = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"| one iteration's updates, on {on} | plain | fast | ratio |\n|---|---|---|---|")
    for recipe in ("cartpole-wide", "cartpole-narrow"):
        network(recipe, device)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder)
        language(folder, device, (4, 16, 72, 4), 4096 if device == "cuda" else 512)
        if device == "cuda":
            language(folder, device, (16, 16, 512, 32), 4096)


if __name__ == "__main__":
    main()
