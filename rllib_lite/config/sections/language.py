"""The settings of a language-model agent, and the defaults that it gives other sections."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, FiniteFloat, JsonValue, field_validator, model_validator

from rllib_lite.base.import_strings import is_import_string
from rllib_lite.config.kinds import Operating, Steering
from rllib_lite.config.section import Section, Texts
from rllib_lite.config.sections.algorithms import AlgorithmSettings, PPOSettings
from rllib_lite.config.sections.rollout import DEFAULT_GROUP_SIZE, DEFAULT_GROUPS

FailedReward = Literal["lowest", "exclude"] | FiniteFloat
_TEMPLATE_CALL = {"messages", "conversation", "tools", "tokenize", "chat_template"}
_PROMPTS = "rllib_lite.envs.text.prompts:Prompts"
_LORA_LEARNING_RATE = 3e-4
_FULL_LEARNING_RATE = 1e-5


class CallsConfig(Section):
    concurrency: int = Field(64, ge=0, le=1024)
    """Most calls of reward functions and tools at a time, in each collector. 0 makes them one by
    one in its main thread, with no timeout."""
    timeout_seconds: float = Field(60, gt=0)
    """A call that takes longer has failed. One that scores a group has this for each answer."""
    retries: int = Field(2, ge=0, le=20)
    """How often a failed call is made again."""


class VLLMConfig(Section):
    url: str = Field("http://127.0.0.1:8000", pattern=r"^https?://[^@\s]+$")
    """Where the server listens. Its key, if it has one, is read from `VLLM_API_KEY`."""
    adapter_dir: str | None = None
    """A folder that collectors and the server see at the same path. By default a temporary one,
    for a server on the collectors' machine."""
    wait_seconds: float = Field(600, gt=0)
    """How long a server that is away is waited for."""


class LanguageConfig(Section):
    model: str = Field(min_length=1)
    """A Hugging Face causal language model, by name or folder."""
    engine: Literal["transformers", "vllm"] = "transformers"
    """What generates the answers."""
    vllm: Operating[VLLMConfig] = VLLMConfig()
    """The server of `language.engine=vllm`."""
    dtype: Operating[Literal["auto", "float32", "bfloat16"]] = "auto"
    """Of the frozen weights under an adapter. auto is bfloat16 on a GPU, and float32 on a CPU."""
    adapter: str | None = Field(None, min_length=1)
    """The folder of a PEFT LoRA adapter to start from, whose shape replaces the next three."""
    lora_rank: int | None = Field(8, ge=1)
    """The rank of the LoRA adapter. null fine-tunes all weights."""
    lora_alpha: float = Field(16, gt=0)
    """The adapter's output is scaled by lora_alpha / lora_rank."""
    lora_modules: tuple[str, ...] = ()
    """Names of the layers that get an adapter. By default all linear ones but the last."""
    system_prompt: str | None = None
    """For prompts that have none. By default whatever the chat template puts there."""
    chat_template_kwargs: dict[str, JsonValue] = Field({})
    """Arguments for the chat template, such as `enable_thinking`."""
    tools: Texts = ()
    """Functions that the model may call, each as module:function."""
    tool_form: Steering[Literal["template", "plain"]] = "template"
    """How tools are called: as the chat template has it, if it can, or as CALL name(arguments)."""
    max_tool_rounds: int = Field(4, ge=1)
    """How often the model may call tools before each answer."""
    max_result_chars: int = Field(4000, ge=1)
    """A tool's result is cut off at this length."""
    calls: Operating[CallsConfig] = CallsConfig()
    """How reward functions and tools are called."""
    think: bool = False
    """Answers take the form `<think>...</think><answer>...</answer>`."""
    actions_per_turn: int = Field(1, ge=1)
    """Most actions in one answer."""
    legal_only: bool = False
    """Let the model sample nothing but the environment's `legal_actions`."""
    unreadable_penalty: float | None = Field(None, ge=0)
    """Taken from the reward of a turn whose answer cannot be read. By default nothing in `Prompts`,
    and 0.1 in other environments."""
    max_turns: int = Field(10, ge=1)
    """An episode is truncated after this many answers."""
    max_new_tokens: int = Field(512, ge=1)
    """Most tokens of free text in one answer."""
    max_context: int | None = Field(None, ge=2)
    """An episode is truncated when its context would pass this. By default the model's limit."""
    history: int | None = Field(None, ge=0)
    """How many earlier turns the model sees. null shows all."""
    temperature: float = Field(1.0, gt=0)
    """Logits are divided by this, in sampling and in training alike."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""
    stop: Texts = ()
    """An answer ends with the first of these strings."""
    mask_cut_answers: Steering[bool] = False
    """An episode with an answer that `max_new_tokens` cut off carries no loss."""
    invalid_reward: Steering[Literal["error", "exclude"]] = "error"
    """What a reward of None, NaN or infinity does to its episode."""
    failed_reward: Steering[FailedReward] = "lowest"
    """The return of an episode whose reward function or environment keeps raising. lowest is below
    the others and at most 0. exclude leaves the episode out."""
    kl_coef: Steering[float] = Field(0.0, ge=0)
    """Weight of the KL divergence from the untrained model."""
    token_budget: Operating[int] = Field(512, ge=1)
    """Most tokens in one forward pass of training. A longer row gets a pass of its own."""
    gradient_checkpointing: Operating[bool] = False
    """Recompute activations in the backward pass, to save memory."""
    share_prefixes: Operating[bool] = True
    """Compute tokens that episodes have in common once, if the architecture allows it."""

    @property
    def is_served(self) -> bool:
        return self.engine == "vllm"

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in (name for name in names if not is_import_string(name)):
            raise ValueError(f"give module:function, such as my_tools:{name.rpartition('.')[2]}")
        return names

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.tools and self.legal_only:
            raise ValueError("language.legal_only leaves no way to call language.tools; drop one")
        if not self.lora_rank and (self.is_served or self.adapter or self.dtype == "bfloat16"):
            raise ValueError(
                "language.lora_rank is null, but vLLM, language.adapter and language.dtype are "
                "for training an adapter; leave language.lora_rank out"
            )
        if taken := sorted(_TEMPLATE_CALL & self.chat_template_kwargs.keys()):
            raise ValueError(f"language.chat_template_kwargs cannot set {taken[0]}; leave it out")
        return self


def with_language_defaults(
    given: Mapping[str, Any], algorithm: type[AlgorithmSettings]
) -> dict[str, Any]:
    """A copy of the unvalidated settings `given`, with a language run's defaults where unset."""
    settings = dict(given)

    def value(section: str, key: str, default: Any) -> Any:
        found = given.get(section)
        return (
            found.get(key, default) if isinstance(found, Mapping) else getattr(found, key, default)
        )

    def set_default(section: str, key: str, default: Any) -> None:
        found = settings.get(section, {})
        if isinstance(found, Mapping):
            settings[section] = {key: default, **found}

    has_problems = value("env", "problems", None) is not None
    if has_problems:
        set_default("env", "id", _PROMPTS)
    set_default("evaluation", "episodes", None)
    groups = value("rollout", "groups", DEFAULT_GROUPS)
    group_size = value("rollout", "group_size", DEFAULT_GROUP_SIZE)
    if isinstance(groups, int) and isinstance(group_size, int) and min(groups, group_size) > 0:
        set_default("rollout", "envs", groups * group_size)
    if given.get("offline"):
        return settings

    set_default("rollout", "mode", "groups")
    is_only_scored = given.get("iterations") == 0
    if has_problems and not is_only_scored and not value("evaluation", "problems", None):
        set_default("evaluation", "holdout", "auto")
    has_adapter = value("language", "lora_rank", True) is not None
    for rate in learning_rate_default(algorithm, has_adapter).values():
        set_default("algorithm", "learning_rate", rate)
    if issubclass(algorithm, PPOSettings) and group_size == 1:  # No group to compare with.
        set_default("algorithm", "estimator", "reinforce++")
    return settings


def learning_rate_default(
    algorithm: type[AlgorithmSettings], has_adapter: bool
) -> dict[str, float]:
    """The learning rate by its dotted key, or nothing if the algorithm keeps its own."""
    if not issubclass(algorithm, PPOSettings):
        return {}
    return {"algorithm.learning_rate": _LORA_LEARNING_RATE if has_adapter else _FULL_LEARNING_RATE}
