"""A language model, its adapter and its value head, saved and loaded as one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rllib_lite.agents.language import loading
from rllib_lite.agents.language.chat import Chat
from rllib_lite.agents.language.dialogue import SEPARATOR, ContextFull, Dialogue
from rllib_lite.agents.language.engine import Engine
from rllib_lite.agents.language.network import Network
from rllib_lite.agents.language.transformers_engine import TransformersEngine
from rllib_lite.config.language import LanguageConfig
from rllib_lite.errors import InputError
from rllib_lite.policies.policy import seeded

_ENGINES: dict[str, Callable[[Network, Chat], Engine]] = {"transformers": TransformersEngine}
"""The one place that chooses a kind of engine."""


class LanguagePolicy(nn.Module):
    """Users call `act` and `reset`. Its state is only what is trained: with LoRA, the adapter."""

    def __init__(self, config: LanguageConfig, critic: bool, seed: int = 0) -> None:
        super().__init__()
        self.config, model = config, loading.load_model(config.model)
        tokenizer = loading.load_tokenizer(config.model)
        self._base = loading.fingerprint(model, tokenizer)
        ends = getattr(model.generation_config, "eos_token_id", None)
        self.chat = Chat(tokenizer, ends)
        with seeded(seed):
            self.model = loading.with_adapter(model, config) if config.lora_rank else model
            self.network = Network(self.model, config)
            self.value_head = nn.Linear(self.network.width, 1) if critic else None
        for parameter in self.value_head.parameters() if self.value_head else ():
            nn.init.zeros_(parameter)
        self.engine = _ENGINES[config.engine](self.network, self.chat)
        self._dialogue: Dialogue | None = None
        self._legal: Sequence[str] = ()

    def dialogue(self, rng: np.random.Generator | None, instructions: str = "") -> Dialogue:
        return Dialogue(self.chat, self.config, self.network.max_context, rng, instructions)

    def reset(self) -> None:
        """Forget the conversation. Call it before each new episode."""
        self._dialogue, self._legal = None, ()

    def act(
        self, obs: str, info: Mapping[str, Any] | None = None, *, deterministic: bool = True
    ) -> str:
        """The action for an observation and its `info`. Empty if the answer cannot be read.

        Several actions of one turn are joined by " || ".
        """
        info, rng = info or {}, None if deterministic else np.random.default_rng()
        self._dialogue = self._dialogue or self.dialogue(rng, info.get("instructions", ""))
        if (legal := info.get("legal_actions")) is not None:
            self._legal = list(legal)
        turn, answer = self._dialogue.turn(obs, self._legal), None
        try:
            while True:
                (answer,) = self.engine.generate([turn.send(answer)])  # type: ignore[arg-type]
        except StopIteration as finished:
            return f" {SEPARATOR} ".join(finished.value)
        except ContextFull:
            raise InputError("the conversation has outgrown the context; call reset") from None

    @contextlib.contextmanager
    def reference(self) -> Iterator[Network]:
        """The model before any training."""
        if not self.config.lora_rank:
            yield self._untrained
            return
        with self.model.disable_adapter():
            yield self.network

    @cached_property
    def _untrained(self) -> Network:
        return Network(loading.load_model(self.config.model).to(self.network.device), self.config)

    def export(self, folder: Path) -> None:
        """Write the model with its adapter merged in. That uses this policy up."""
        merged = self.model.merge_and_unload() if self.config.lora_rank else self.model
        merged.save_pretrained(folder)
        self.chat.tokenizer.save_pretrained(folder)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: p.detach() for name, p in self.named_parameters() if p.requires_grad}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor], strict: bool = True) -> None:  # type: ignore[override]
        for name, own in self.state_dict().items():
            if strict or name in state:
                own.copy_(state[name])
        self.engine.forget()

    def blueprint(self) -> dict[str, Any]:
        settings = self.config.model_dump(mode="json")
        if Path(self.config.model).is_dir():  # So that it loads from any working directory.
            settings["model"] = str(Path(self.config.model).absolute())
        return {"language": settings, "base": self._base, "critic": self.value_head is not None}

    @classmethod
    def from_blueprint(cls, blueprint: dict[str, Any]) -> LanguagePolicy:
        settings = blueprint["language"] | {"model": loading.locate(blueprint["language"]["model"])}
        policy = cls(LanguageConfig(**settings), blueprint["critic"])
        if policy._base != blueprint["base"]:
            raise InputError(
                f"{policy.config.model} no longer has the weights or template that this run "
                "began with; put those back, or start a new run"
            )
        return policy
