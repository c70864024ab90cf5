"""The settings of a language-model agent."""

from typing import Literal

from pydantic import Field

from rllib_lite.config.kinds import Operating, Steering
from rllib_lite.config.section import Section


class LanguageConfig(Section):
    model: str = Field(min_length=1)
    """A Hugging Face causal language model, by name or folder."""
    engine: Literal["transformers"] = "transformers"
    """What generates the answers."""
    lora_rank: int | None = Field(8, ge=1)
    """The rank of the LoRA adapter. null fine-tunes all weights."""
    lora_alpha: float = Field(16, gt=0)
    """The adapter's output is scaled by lora_alpha / lora_rank."""
    lora_modules: tuple[str, ...] = ()
    """Names of the layers that get an adapter. By default all linear ones but the last."""
    system_prompt: str | None = None
    """By default whatever the chat template puts there."""
    think: bool = False
    """Answers take the form `<think>...</think><answer>...</answer>`."""
    actions_per_turn: int = Field(1, ge=1)
    """Most actions in one answer."""
    legal_only: bool = False
    """Let the model sample nothing but the environment's `legal_actions`."""
    unreadable_penalty: float = Field(0.1, ge=0)
    """Taken from the reward of a turn whose answer cannot be read."""
    max_turns: int = Field(10, ge=1)
    """An episode is truncated after this many answers."""
    max_new_tokens: int = Field(64, ge=1)
    """Most tokens of free text in one answer."""
    max_context: int | None = Field(None, ge=2)
    """An episode is truncated when its context would pass this. By default the model's limit."""
    history: int | None = Field(None, ge=0)
    """How many earlier turns the model sees. null shows all."""
    temperature: float = Field(1.0, gt=0)
    """Logits are divided by this, in sampling and in training alike."""
    invalid_reward: Steering[Literal["error", "exclude"]] = "error"
    """What a reward of None, NaN or infinity does to its episode."""
    kl_coef: Steering[float] = Field(0.0, ge=0)
    """Weight of the KL divergence from the untrained model."""
    token_budget: Operating[int] = Field(512, ge=1)
    """Most tokens in one forward pass of training. A longer row gets a pass of its own."""
    gradient_checkpointing: Operating[bool] = False
    """Recompute activations in the backward pass, to save memory."""
    share_prefixes: Operating[bool] = True
    """Compute tokens that episodes have in common once, if the architecture allows it."""
