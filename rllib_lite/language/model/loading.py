"""Loading a Hugging Face model and its tokenizer, and deciding its precision and context length.

Files come from the local cache if they are there, and no code from the hub is run.
"""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import torch
import transformers

from rllib_lite.config import Config
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError

_NO_CONTEXT_LIMIT = 2**31


def load_tokenizer(name: str) -> Any:
    """The tokenizer of the model `name`, which is a folder or a name on the hub."""
    return _from_pretrained(transformers.AutoTokenizer, name)


def load_settings(name: str) -> Any:
    """The Hugging Face config of the model `name`, without its weights."""
    return _from_pretrained(transformers.AutoConfig, name)


def dtype_on(device: str, config: LanguageConfig) -> torch.dtype:
    """The precision of the base model's weights. Those that are trained stay in float32."""
    is_half = config.dtype == "bfloat16" or (config.dtype == "auto" and device == "cuda")
    return torch.bfloat16 if is_half and config.lora_rank else torch.float32


def plays_in_bfloat16(config: Config, language: LanguageConfig, device: str) -> bool:
    """Whether a collector on `device` holds a model whose weights are all trained in bfloat16."""
    is_chosen = device == "cuda" and language.dtype == "auto" and not language.lora_rank
    return is_chosen and config.computes_in_bfloat16(device)


def longrope_switch(settings: Any) -> int | None:
    """For a model with LongRoPE, the length beyond which it encodes positions in another way."""
    rope = getattr(settings.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def context_limit(settings: Any, asked: int | None) -> int:
    """The most tokens in a context. `asked` is `language.max_context`."""
    model_limit = getattr(settings.get_text_config(), "max_position_embeddings", None)
    run_limit = asked or longrope_switch(settings)
    limits = [limit for limit in (model_limit, run_limit) if limit]
    return min(limits, default=_NO_CONTEXT_LIMIT)


def load_model(name: str, dtype: torch.dtype | None, max_context: int | None = None) -> Any:
    """Load a model so that its output for a context is the same in sampling as in training.

    Dropout is turned off. `max_context` is `language.max_context`, which decides the position
    encoding of a model with LongRoPE. Without a `dtype`, the weights have that of their files, and
    are only mapped from them.
    """
    # On H100 and later, torch prefers cuDNN for masked attention. That is reported to corrupt
    # generation, and to give NaN gradients at some lengths (pytorch #193893 and #196678).
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = load_settings(name)
    switch = longrope_switch(config)
    if switch and context_limit(config, max_context) > switch:
        # LongRoPE would change the encoding of a whole batch once any row passes the switch.
        rope = config.get_text_config().rope_parameters
        rope["short_factor"] = rope["long_factor"]
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    auto_class = transformers.AutoModelForCausalLM
    model = _from_pretrained(auto_class, name, config=config, dtype=dtype or "auto")
    return model.eval()


def check_room_beside_vllm(model: torch.nn.Module) -> None:
    """Refuse a GPU that is too full for `model`. Ray does not know what a server has taken."""
    needed = sum(weight.nbytes for weight in model.parameters() if not weight.is_cuda)
    free, total = torch.cuda.mem_get_info()
    if free < needed:
        raise InputError(
            f"the learner's GPU has {free / 2**30:.1f} of {total / 2**30:.1f} GiB free, and the "
            f"model needs {needed / 2**30:.1f}. If vLLM runs there, lower its "
            "--gpu-memory-utilization, or give the two other GPUs with CUDA_VISIBLE_DEVICES"
        )


def locate(name: str) -> str:
    """Where the base model that a checkpoint names is now.

    A folder that has moved with its project is found by the end of its path, from the working
    directory.
    """
    stored = Path(name)
    if not stored.is_absolute() or stored.is_dir():
        return name
    for start in range(1, len(stored.parts)):
        folder = Path(*stored.parts[start:])
        if folder.is_dir():
            return str(folder.absolute())
    raise InputError(
        f"this run's base model was in {name}, which is gone; put it back, or work in the folder "
        f"that now holds {stored.name}"
    )


def fingerprint(model: Any, tokenizer: Any, dtype: torch.dtype) -> str:
    """A digest of the template and the first values of every weight, to tell releases apart.

    The values are first rounded to `dtype`. With bfloat16, a model has the same fingerprint
    whether it was loaded in that or in float32.
    """
    digest = hashlib.sha256(f"{len(tokenizer)} {tokenizer.chat_template}".encode())
    for _, weight in sorted(model.named_parameters()):
        first = weight.detach().flatten()[:256]
        digest.update(first.to(dtype).float().numpy().data)
    return digest.hexdigest()[:32]


def _from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Load from the local cache if possible, so that a run does not change with the hub."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options["trust_remote_code"] = False
    with contextlib.suppress(Exception):
        cached = auto_class.from_pretrained(name, local_files_only=True, **options)
        # Without its files a tokenizer loads all the same, with next to no vocabulary.
        is_tokenizer = auto_class is transformers.AutoTokenizer
        if not is_tokenizer or cached.encode("a", add_special_tokens=False):
            return cached
    try:
        return auto_class.from_pretrained(name, **options)
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"language.model {name} cannot be loaded as a causal model: {cause}"
        ) from None
