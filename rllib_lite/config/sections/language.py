"""The `language` section of a config, which makes the policy a language model.

Such a run also has other defaults in the remaining sections: see `with_language_defaults`.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, FiniteFloat, JsonValue, field_validator, model_validator

from rllib_lite.base.import_strings import is_import_string
from rllib_lite.config.kinds import Operating, Steering
from rllib_lite.config.section import Section, Texts
from rllib_lite.config.sections.algorithms import AlgorithmSettings, PPOSettings
from rllib_lite.config.sections.rollout import DEFAULT_GROUP_SIZE, DEFAULT_GROUPS

FailedReward = Literal["lowest", "exclude"] | FiniteFloat
"""The return of a failed episode: see `LanguageConfig.failed_reward`."""
_TEMPLATE_CALL = {"messages", "conversation", "tools", "tokenize", "chat_template"}
"""The arguments of a chat template's call that `chat_template_kwargs` may not set."""
_PROMPTS = "rllib_lite.envs.text.prompts:Prompts"
"""The default environment of a language run that has `env.problems`."""
_PROGRAM = "rllib_lite.envs.text.programs:Program"
"""The default environment instead, if `env.kwargs` names a function or a command."""
_URL = r"https?://[^@\s,]+"
_LORA_LEARNING_RATE = 5e-4
_FULL_LEARNING_RATE = 1e-5


class CallsConfig(Section):
    """The `language.calls` section: how reward functions and tools are called."""

    concurrency: int = Field(64, ge=0, le=1024)
    """The most concurrent calls of reward functions and tools in each collector. 0 makes them one
    by one in the collector's main thread, with no timeout."""
    timeout_seconds: float = Field(60, gt=0)
    """The time after which a call counts as failed. A call that scores a whole group gets this much
    for each answer."""
    retries: int = Field(2, ge=0, le=20)
    """How often a failed call of a reward function or tool is retried."""


class ProgramConfig(Section):
    """The `language.program` section: an agent program's limits, and how its calls are batched."""

    timeout_seconds: Operating[float] = Field(300, gt=0, le=10**6)
    """An episode fails if its program takes longer, not counting its waits for the model."""
    max_calls: Steering[int] = Field(100, ge=1)
    """An episode fails if its program calls the model more often. A call for n choices counts as
    n."""
    max_tokens: Steering[int] = Field(32_768, ge=1)
    """An episode fails if more tokens are sampled for its program."""
    exact: Operating[bool] = True
    """Answer the programs' calls in rounds that wait for all of them, so that a run resumes
    exactly. false answers whatever calls are waiting."""
    gather_seconds: Operating[float] = Field(0.25, ge=0, le=3600)
    """How long a program must be idle after a call for its round to begin. Calls that it makes
    within this time count as made at once."""
    patience_seconds: Operating[float] = Field(10, gt=0)
    """How long a round waits for slow programs after the others have called. They then go on after
    the others have ended."""


class VLLMConfig(Section):
    """The `language.vllm` section: the server that generates answers with `engine: vllm`."""

    url: str | tuple[str, ...] = "http://127.0.0.1:8000"
    """The URL of the vLLM server, or a list of several that share the work. Any API key is read
    from `VLLM_API_KEY`."""
    adapter_dir: str | None = None
    """A folder for adapters or whole weights, which collectors and servers see at the same path. By
    default a temporary one, for servers on the collectors' machine."""
    wait_seconds: float = Field(600, gt=0)
    """How long to wait for a vLLM server that cannot be reached."""

    @property
    def urls(self) -> list[str]:
        """The address of each server, without the `/v1` that OpenAI's clients add."""
        urls = [self.url] if isinstance(self.url, str) else self.url
        return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls))

    @field_validator("url", mode="before")
    @classmethod
    def _are_urls(cls, value: object) -> object:
        urls = value if isinstance(value, list | tuple) and value else [value]
        if not all(isinstance(url, str) and re.fullmatch(_URL, url) for url in urls):
            raise ValueError(
                "give a URL such as http://127.0.0.1:8000, with no password in it, or a list of "
                "them in brackets"
            )
        return value


class LanguageConfig(Section):
    """The `language` section: the model, its adapter, and how it is prompted and sampled."""

    model: str = Field(min_length=1)
    """A Hugging Face causal language model, by name or folder."""
    engine: Literal["transformers", "vllm"] = "transformers"
    """The inference engine that generates the answers."""
    vllm: Operating[VLLMConfig] = VLLMConfig()
    """The server of `language.engine=vllm`."""
    dtype: Operating[Literal["auto", "float32", "bfloat16"]] = "auto"
    """The dtype of the frozen weights under an adapter. auto is bfloat16 on a GPU, and float32 on a
    CPU."""
    adapter: str | None = Field(None, min_length=1)
    """The folder of a PEFT LoRA adapter to start from. Its shape replaces `lora_rank`, `lora_alpha`
    and `lora_modules`."""
    lora_rank: int | None = Field(8, ge=1)
    """The rank of the LoRA adapter. null fine-tunes all weights."""
    lora_alpha: float = Field(16, gt=0)
    """The adapter's output is scaled by lora_alpha / lora_rank."""
    lora_modules: tuple[str, ...] = ()
    """Names of the layers that get an adapter. By default all linear ones but the last."""
    system_prompt: str | None = None
    """The system prompt for prompts that have none. By default whatever the chat template puts
    there."""
    chat_template_kwargs: dict[str, JsonValue] = Field({})
    """Arguments for the chat template, such as `enable_thinking`."""
    tools: Texts = ()
    """Functions that the model may call, each as module:function."""
    tool_form: Steering[Literal["template", "plain"]] = "template"
    """How the model calls tools: in the chat template's format if it has one (template), or as CALL
    name(arguments) (plain)."""
    max_tool_rounds: int = Field(4, ge=1)
    """How often the model may call tools before each answer."""
    max_result_chars: int = Field(4000, ge=1)
    """A tool's result is cut off at this length."""
    calls: Operating[CallsConfig] = CallsConfig()
    """How reward functions and tools are called."""
    program: ProgramConfig = ProgramConfig()
    """How an agent program is run, if the environment is `Program`."""
    think: bool = False
    """Answers take the form `<think>...</think><answer>...</answer>`."""
    actions_per_turn: int = Field(1, ge=1)
    """Most actions in one answer."""
    legal_only: bool = False
    """Let the model sample nothing but the environment's `legal_actions`."""
    unreadable_penalty: float | None = Field(None, ge=0)
    """The penalty that is subtracted from the reward of a turn whose answer cannot be parsed. By
    default 0 in `Prompts`, and 0.1 in other environments."""
    max_turns: int = Field(10, ge=1)
    """An episode is truncated after this many answers."""
    max_new_tokens: int = Field(512, ge=1)
    """Most tokens of free text in one answer."""
    max_context: int | None = Field(None, ge=2)
    """An episode is truncated when its context would exceed this many tokens. By default the
    model's limit."""
    history: int | None = Field(None, ge=0)
    """How many earlier turns the model sees. null shows all."""
    temperature: float = Field(1.0, gt=0)
    """The temperature that logits are divided by, in sampling and in training alike."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""
    stop: Texts = ()
    """Stop strings: an answer ends with the first of them that it contains."""
    mask_cut_answers: Steering[bool] = False
    """An episode with an answer that `max_new_tokens` cut off carries no loss."""
    invalid_reward: Steering[Literal["error", "exclude"]] = "error"
    """Whether a reward of None, NaN or infinity is an error, or excludes its episode."""
    failed_reward: Steering[FailedReward] = "lowest"
    """The return of an episode whose reward function or environment keeps raising. lowest is below
    the others and at most 0. exclude leaves the episode out."""
    kl_coef: Steering[float] = Field(0.0, ge=0)
    """Weight of the KL divergence from the untrained model."""
    token_budget: Operating[int] = Field(512, ge=1)
    """The most tokens in one forward pass of training. A longer sequence gets a pass of its own."""
    gradient_checkpointing: Operating[bool] = False
    """Recompute activations in the backward pass, to save memory."""
    share_prefixes: Operating[bool] = True
    """Compute tokens that episodes have in common once, if the architecture allows it."""

    @property
    def learning_rate_range(self) -> str:
        """The learning rates that a search tries by default."""
        return "log(5e-5, 3e-3)" if self.lora_rank else "log(1e-6, 1e-4)"

    @property
    def is_served(self) -> bool:
        """Whether a server generates the answers, and not a model in the collector's process."""
        return self.engine == "vllm"

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not is_import_string(name):
                function_name = name.rpartition(".")[2]
                raise ValueError(f"give module:function, such as my_tools:{function_name}")
        return names

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.tools and self.legal_only:
            raise ValueError("language.legal_only leaves no way to call language.tools; drop one")
        if not self.lora_rank and (self.adapter or self.dtype == "bfloat16"):
            raise ValueError(
                "language.lora_rank is null, but language.adapter and language.dtype are "
                "for training an adapter; leave language.lora_rank out"
            )
        reserved = _TEMPLATE_CALL & self.chat_template_kwargs.keys()
        if reserved:
            raise ValueError(
                f"language.chat_template_kwargs cannot set {min(reserved)}; leave it out"
            )
        return self


def with_language_defaults(
    user_settings: Mapping[str, Any], algorithm: type[AlgorithmSettings]
) -> dict[str, Any]:
    """Return a copy of the unvalidated `user_settings`, with a language run's defaults added.

    `algorithm` is the class that will validate the `algorithm` section.
    """
    settings = dict(user_settings)

    def user_value(name: str, key: str, default: Any) -> Any:
        section = user_settings.get(name)
        if isinstance(section, Mapping):
            return section.get(key, default)
        return getattr(section, key, default)  # A section may be given as an object.

    def set_default(name: str, key: str, default: Any) -> None:
        section = settings.get(name, {})
        if isinstance(section, Mapping):
            settings[name] = {key: default, **section}

    has_problems = user_value("env", "problems", None) is not None
    arguments = user_value("env", "kwargs", None)
    if isinstance(arguments, Mapping) and ("function" in arguments or "command" in arguments):
        set_default("env", "id", _PROGRAM)
    elif has_problems:
        set_default("env", "id", _PROMPTS)
    set_default("evaluation", "episodes", None)
    groups = user_value("rollout", "groups", DEFAULT_GROUPS)
    group_size = user_value("rollout", "group_size", DEFAULT_GROUP_SIZE)
    if isinstance(groups, int) and isinstance(group_size, int) and min(groups, group_size) > 0:
        set_default("rollout", "envs", groups * group_size)  # A whole round is played at once.
    if user_settings.get("offline"):
        return settings

    set_default("rollout", "mode", "groups")
    is_only_scored = user_settings.get("iterations") == 0
    if has_problems and not is_only_scored and not user_value("evaluation", "problems", None):
        set_default("evaluation", "holdout", "auto")
    if issubclass(algorithm, PPOSettings):
        has_adapter = user_value("language", "lora_rank", True) is not None
        set_default("algorithm", "learning_rate", _ppo_learning_rate(has_adapter))
        if group_size == 1:  # There is no group to compare an episode with.
            set_default("algorithm", "estimator", "reinforce++")
    return settings


def learning_rate_default(
    algorithm: type[AlgorithmSettings], has_adapter: bool
) -> dict[str, float]:
    """Return the default learning rate of a language run, as `with_defaults` takes it.

    Only PPO's default depends on whether an adapter or all weights are trained. For any other
    algorithm the result is empty.
    """
    if not issubclass(algorithm, PPOSettings):
        return {}
    return {"algorithm.learning_rate": _ppo_learning_rate(has_adapter)}


def _ppo_learning_rate(has_adapter: bool) -> float:
    return _LORA_LEARNING_RATE if has_adapter else _FULL_LEARNING_RATE
