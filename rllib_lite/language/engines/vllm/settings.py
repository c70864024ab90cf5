"""What a vLLM server accepts, and the command that starts one for a run.

This needs no torch, so a config can be checked before anything slow is imported.
"""

import shlex
from typing import Any

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.config.sections.rollout import RolloutConfig
from rllib_lite.errors import InputError
from rllib_lite.storage.state_files import PolicySpec

MOST_STOP_STRINGS = 4
"""The most stop strings that are sent with a request."""
_RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The only values that the server takes for its largest LoRA rank."""
_LEAST_TEMPERATURE = 0.01
"""The server raises a lower one to this, and would then sample another policy than ours."""
_UNSERVED_FEATURES = ("use_dora", "modules_to_save", "bias", "lora_bias", "trainable_token_indices")


def check_servable(config: LanguageConfig, lora: dict[str, Any]) -> None:
    """Refuse what no server would take. `lora` has the adapter's settings, as PEFT names them."""
    if lora["r"] and lora["r"] > _RANK_LIMITS[-1]:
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


def urls_of_collector(config: LanguageConfig, rank: int, collectors: int) -> list[str]:
    """The servers that the collector `rank` uses: its share of them, or all if they are too few.

    Only adapters can share a server. Whole weights would replace each other there.
    """
    urls = config.vllm.urls
    if len(urls) >= collectors:
        return urls[rank::collectors]
    if not config.lora_rank:
        raise InputError(
            f"with all weights trained, each of the {collectors} collectors needs a vLLM server of "
            f"its own, and language.vllm.url has {len(urls)}; give more, or fewer workers"
        )
    return urls


def serve_command(config: LanguageConfig, spec: PolicySpec, rollout: RolloutConfig) -> str:
    """The shell command that starts a server for the policy `spec`, which error messages show.

    The server gets room for an adapter for each collector, since by default those would take turns.
    """
    if spec["lora"]:
        variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True"
        rank = spec["lora"]["r"]
        rank_limit = next((limit for limit in _RANK_LIMITS if limit >= rank), rank)
        options = f"--enable-lora --max-lora-rank {rank_limit} --max-loras {rollout.collectors}"
    else:
        variable = "VLLM_SERVER_DEV_MODE=1"
        options = f"--dtype {spec['precision']}"
    return (
        f"{variable} vllm serve {shlex.quote(config.model)} --host 127.0.0.1 {options} "
        f"--max-model-len {spec['max_context']} "
        f"--gpu-memory-utilization {rollout.server_gpu_share} --logprobs-mode processed_logprobs"
    )
