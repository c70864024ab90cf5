"""Proving that a vLLM server applies our adapters.

vLLM skips weights whose names it does not know, and says so only at debug level. A run would then
sample from the untrained model, and an adapter moves too slowly for `log_prob_gap` to show that.
So for each kind of layer, a large random adapter must change the server's log-probabilities.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from rllib_lite.errors import InputError
from rllib_lite.language.chat.template import Chat, Tokens
from rllib_lite.language.engines.vllm.adapter_slot import AdapterSlot
from rllib_lite.language.model.adapters import Lora, Weights, layer_kind, write_adapter

_ROOTS = ("model", "model.language_model")
"""Where a server may keep the layers. The second is for a model that also takes images."""
_TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back home to rest."
_PROMPTS = 8
_LEAST_CHANGE = 0.01
"""How far a trial adapter must move the likeliest token's log-probability, on average."""
_TIMES_THE_NOISE = 3
"""The change must also be this many times the difference between two runs of the same adapter."""
_OUTPUT_SIZE = 2.0
"""A trial layer's output, in units of its input."""


def proven_root(slot: AdapterSlot, chat: Chat, lora: Lora, weights: Weights) -> str:
    """The name of the module under which the server of `slot` knows the model's layers.

    Raises `InputError` unless the server applies every kind of layer of an adapter that has the
    settings `lora` and the shapes of `weights`.
    """
    server = slot.server
    tokens = chat.encode(_TEXT)
    prompts = [tokens[: len(tokens) - cut] for cut in range(min(_PROMPTS, len(tokens)))]
    kinds = sorted({layer_kind(name) for name in weights if ".lora_B." in name})

    def log_probs(root: str, kind: str | None) -> np.ndarray:
        """Serve an adapter that changes the layers of `kind`, or none, and ask the prompts."""
        slot.load(partial(write_adapter, lora, _trial_weights(lora, weights, kind), root=root))
        return _likeliest_log_probs(slot, prompts)

    try:
        unchanged = log_probs(_ROOTS[0], None)
        noise = np.abs(log_probs(_ROOTS[0], None) - unchanged).mean()
        threshold = max(_LEAST_CHANGE, _TIMES_THE_NOISE * noise)
        for root in _ROOTS:
            changes = {kind: np.abs(log_probs(root, kind) - unchanged).mean() for kind in kinds}
            applied = [kind for kind in kinds if changes[kind] > threshold]
            if applied == kinds:
                return root
            if applied:
                ignored = ", ".join(kind for kind in kinds if kind not in applied)
                raise InputError(
                    f"vLLM at {server.url} ignores the adapter's layers {ignored}. Leave them out, "
                    f"with language.lora_modules=[{', '.join(applied)}]"
                )
    finally:
        slot.unload()
    raise InputError(
        f"vLLM at {server.url} loads an adapter and then ignores it, so it would sample from the "
        "untrained model. It may know this model's layers under other names. Set "
        "language.engine=transformers, or try a newer vLLM"
    )


def _trial_weights(lora: Lora, like: Weights, kind: str | None) -> Weights:
    """An adapter that changes the layers of `kind` a great deal, and no others at all."""
    generator = torch.Generator().manual_seed(0)
    rank = lora["r"]
    scaling = lora["lora_alpha"] / (math.sqrt(rank) if lora.get("use_rslora") else rank)
    weights = {}
    for name, tensor in like.items():
        weights[name] = torch.zeros_like(tensor)
        if layer_kind(name) == kind:
            size = _OUTPUT_SIZE / scaling if ".lora_B." in name else 1.0
            fan_in = tensor.shape[-1]
            weights[name].normal_(std=size / math.sqrt(fan_in), generator=generator)
    return weights


def _likeliest_log_probs(slot: AdapterSlot, prompts: Sequence[Tokens]) -> np.ndarray:
    def first_log_prob(prompt: Tokens) -> float:
        _, log_probs = slot.complete(
            prompt=prompt,
            max_tokens=1,
            allowed_token_ids=None,
            seed=None,
            temperature=0,
            stop_token_ids=[],
        )
        return log_probs[0]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return np.array(list(pool.map(first_log_prob, prompts)))
