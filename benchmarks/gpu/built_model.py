"""A language model with random weights, built from a config, for a machine that cannot download."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_SIZES = {
    # Those of Qwen2.5-0.5B.
    "cuda": {"hidden_size": 896, "intermediate_size": 4864, "layers": 24, "vocabulary": 151_936},
    "cpu": {"hidden_size": 112, "intermediate_size": 256, "layers": 2, "vocabulary": 1024},
}


def save_model(folder: Path, device: str) -> Path:
    """Save a model of a size that suits `device` into `folder`, with a tokenizer."""
    sizes = _SIZES[device]
    _tokenizer(sizes["vocabulary"]).save_pretrained(folder)
    settings = transformers.LlamaConfig(
        vocab_size=sizes["vocabulary"],
        hidden_size=sizes["hidden_size"],
        intermediate_size=sizes["intermediate_size"],
        num_hidden_layers=sizes["layers"],
        num_attention_heads=14,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(settings).to(torch.bfloat16).save_pretrained(folder)
    return folder


def _tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """It encodes text a character at a time. Its other tokens, which are numbers, fill it up."""
    words = ["<s>", "</s>", "\n", *map(chr, range(32, 127))]
    words += [f" {number}" for number in range(size - len(words))]
    ids = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges=[]))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )


def prompts() -> list[dict[str, Any]]:
    """Problems whose prompts have about as many tokens as the estimate of memory assumes."""
    return [{"prompt": f"Request {n}: " + "Name some even numbers. " * 9} for n in range(64)]


def even_share(answer: str, problem: dict[str, Any]) -> float:
    """A reward that differs between the answers of a random model."""
    return sum(character in "02468" for character in answer) / max(len(answer), 1)
