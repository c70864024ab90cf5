"""What a vLLM server accepts, and the command that starts one for a run.

This needs no torch, so a config can be checked before anything slow is imported.
"""

import shlex
from typing import Any

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError

MOST_STOP_STRINGS = 4
"""The most stop strings that are sent with a request."""
_RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The only values that the server takes for its largest LoRA rank."""
_LEAST_TEMPERATURE = 0.01
"""The server raises a lower one to this, and would then sample another policy than ours."""
_GPU_SHARE = 0.4
"""Left to itself the server takes 92% of the first GPU, on which Ray also puts the learner."""
_UNSERVED_FEATURES = ("use_dora", "modules_to_save", "bias", "lora_bias", "trainable_token_indices")


def check_servable(config: LanguageConfig, lora: dict[str, Any]) -> None:
    """Refuse what no server would take. `lora` has the adapter's settings, as PEFT names them."""
    if lora["r"] > _RANK_LIMITS[-1]:
        raise InputError(
            f"the adapter's rank is {lora['r']}, and vLLM serves at most {_RANK_LIMITS[-1]}; lower "
            "language.lora_rank"
        )
    for feature in _UNSERVED_FEATURES:
        if lora.get(feature) and lora[feature] != "none":
            raise InputError(
                f"language.adapter has {feature}, which vLLM does not serve; give a plain LoRA "
                "adapter, or set language.engine=transformers"
            )
    if config.temperature < _LEAST_TEMPERATURE:
        raise InputError(
            f"language.temperature is {config.temperature:g}, and vLLM samples at "
            f"{_LEAST_TEMPERATURE} or more; raise it"
        )


def serve_command(config: LanguageConfig, rank: int, max_context: int, collectors: int) -> str:
    """The shell command that starts a server for this run, which error messages show.

    `rank` is the adapter's. The server gets room for an adapter for each of the `collectors`, since
    by default their adapters would take turns.
    """
    rank_limit = next((limit for limit in _RANK_LIMITS if limit >= rank), rank)
    return (
        f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve {shlex.quote(config.model)} "
        f"--host 127.0.0.1 --enable-lora --max-lora-rank {rank_limit} "
        f"--max-loras {max(collectors, 1)} --max-model-len {max_context} "
        f"--gpu-memory-utilization {_GPU_SHARE} --logprobs-mode processed_logprobs"
    )
