"""A language model, its adapter and its value head, saved and loaded as one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.envs.text.messages import Message, as_prompt
from rllib_lite.errors import InputError
from rllib_lite.language.chat.actions import SEPARATOR
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.conversation.dialogue import ContextFull, Dialogue
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.base import Engine
from rllib_lite.language.engines.in_process import TransformersEngine
from rllib_lite.language.engines.rounds import Talking, converse, with_seeds
from rllib_lite.language.model import adapters, loading
from rllib_lite.language.model.network import LanguageNetwork
from rllib_lite.policies.policy import seeded
from rllib_lite.storage.state_files import PolicySpec


class TextGenerator(Protocol):
    """What a player needs of a policy."""

    chat_setup: ChatSetup

    @property
    def engine(self) -> Engine: ...

    @property
    def device(self) -> torch.device: ...


class LanguagePolicy(nn.Module):
    """Users call `act` and `reset`. Its state is only what is trained: with LoRA, the adapter."""

    def __init__(
        self,
        config: LanguageConfig,
        critic: bool,
        seed: int = 0,
        device: str = "cpu",
        like: PolicySpec | None = None,
    ) -> None:
        """It is made on the CPU, in the precision that suits `device`. `like` is of its weights."""
        super().__init__()
        self.config = config
        self._base_dtype: str = like["base_dtype"] if like else "bfloat16"
        """The precision in which the base model's fingerprint is taken."""
        stored_lora = (like or {}).get("lora")
        self._lora = (stored_lora or adapters.lora_of(config)) if config.lora_rank else None
        base_dtype = getattr(torch, self._base_dtype)
        dtype = torch.promote_types(loading.dtype_on(device, config), base_dtype)
        if adapters.trains_the_base(self._lora or {}):
            dtype = torch.float32
        model = loading.load_model(config.model, dtype, config.max_context)
        tokenizer = loading.load_tokenizer(config.model)
        if self._lora and not stored_lora:
            self._lora = adapters.with_layers_named(self._lora, model)
        self._longrope_switch = loading.longrope_switch(model.config)
        self.base = loading.fingerprint(model, tokenizer, base_dtype)
        self._ends = getattr(model.generation_config, "eos_token_id", None)
        self.chat = Chat(tokenizer, self._ends, config.chat_template_kwargs)
        with seeded(seed):
            self.model = (
                adapters.with_adapter(model, self._lora, config.model) if self._lora else model
            )
            self.network = LanguageNetwork(self.model, config)
            self.value_head = nn.Linear(self.network.width, 1) if critic else None
        if config.adapter and like is None:
            adapters.take_adapter(self.model, config)
        for parameter in self.value_head.parameters() if self.value_head else ():
            nn.init.zeros_(parameter)
        self.chat_setup = ChatSetup(config, self.chat, self.network.max_context)
        self.engine = TransformersEngine(self.network, self.chat, config.top_p)
        self._dialogue: Dialogue | None = None
        self._legal: Sequence[str] = ()

    @property
    def device(self) -> torch.device:
        return self.network.device

    def reset(self) -> None:
        """Forget the conversation. Call it before each new episode."""
        self._dialogue, self._legal = None, ()

    def act(
        self,
        obs: str | list[Message],
        info: Mapping[str, Any] | None = None,
        *,
        deterministic: bool = True,
    ) -> str:
        """The action for text or chat messages, after any tool calls. Empty if it is unreadable.

        Several actions of one turn are joined by " || ". `info["problem"]` goes to the tools.
        """
        info, actions = info or {}, list[str]()
        self._dialogue = dialogue = self._dialogue or Dialogue(
            self.chat_setup, info.get("instructions", ""), info.get("problem")
        )
        if (legal := info.get("legal_actions")) is not None:
            self._legal = list(legal)

        def turn() -> Talking[None]:
            heard = obs if isinstance(obs, str) else as_prompt(obs)
            actions.extend((yield from dialogue.turn(heard, self._legal)))

        noise_key = None if deterministic else int(np.random.default_rng().integers(2**63))
        try:
            converse([with_seeds(turn(), noise_key, episode_id=0)], self.engine)
        except ContextFull:
            raise InputError("the conversation has outgrown the context; call reset") from None
        return f" {SEPARATOR} ".join(actions)

    @contextlib.contextmanager
    def reference(self) -> Iterator[LanguageNetwork]:
        """The model before any training."""
        if not self.config.lora_rank:
            yield self._untrained
            return
        with self.model.disable_adapter():
            yield self.network

    @cached_property
    def _untrained(self) -> LanguageNetwork:
        model = loading.load_model(self.config.model, max_context=self.config.max_context)
        return LanguageNetwork(model.to(self.network.device), self.config)

    def export(self, folder: Path) -> None:
        """Write the model with its adapter merged in. That uses this policy up."""
        merged = self.model.merge_and_unload() if self.config.lora_rank else self.model
        merged.save_pretrained(folder)
        self.chat.tokenizer.save_pretrained(folder)

    def export_adapter(self, folder: Path) -> None:
        self.model.save_pretrained(folder, save_embedding_layers=False)
        self.chat.tokenizer.save_pretrained(folder)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: p.detach() for name, p in self.named_parameters() if p.requires_grad}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor], strict: bool = True) -> None:  # type: ignore[override]
        for name, own in self.state_dict().items():
            if strict or name in state:
                own.copy_(state[name])
        self.engine.forget()

    def spec(self) -> dict[str, Any]:
        settings = self.config.model_dump(mode="json")
        if Path(self.config.model).is_dir():  # So that it loads from any working directory.
            settings["model"] = str(Path(self.config.model).absolute())
        return {
            "language": settings,
            "base": self.base,
            "base_dtype": self._base_dtype,
            "critic": self.value_head is not None,
            "lora": self._lora,
            "ends": self._ends,
            "max_context": self.network.max_context,
            "longrope_switch": self._longrope_switch,
        }

    @classmethod
    def from_spec(cls, config: LanguageConfig, spec: PolicySpec, device: str) -> LanguagePolicy:
        policy = cls(config, spec["critic"], device=device, like=spec)
        if policy.base != spec["base"]:
            raise InputError(
                f"{config.model} no longer has the weights or template that this run began with; "
                "put those back, or start a new run"
            )
        return policy
