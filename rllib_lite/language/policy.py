"""A language model with its adapter and its value head, saved and loaded as one policy.

The learner trains a `LanguagePolicy`, and collectors generate with it unless vLLM does. It is also
what `load_policy` gives a user.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rllib_lite.base.sharding import copy_into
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
from rllib_lite.language.model import loading
from rllib_lite.language.model.assembly import assemble, check_base, frozen_dtype
from rllib_lite.language.model.network import LanguageNetwork
from rllib_lite.language.model.sharding import Sharding
from rllib_lite.storage.state_files import PolicySpec


class TextGenerator(Protocol):
    """What a player needs of a policy. `LanguagePolicy` and `ServedPolicy` both have it."""

    chat_setup: ChatSetup

    @property
    def engine(self) -> Engine:
        """What samples the answers."""

    @property
    def device(self) -> torch.device:
        """The device on which the player turns autocast on."""


class LanguagePolicy(nn.Module):
    """A causal language model as a policy. Users call `act` and `reset`.

    Its state dict holds only what is trained: with LoRA, the adapter and any value head.

    Args:
        config: The section `language` of the run's config.
        critic: Whether the policy has a value head.
        seed: Seeds the first weights of the adapter.
        device: Decides the precision of the weights. The policy is made on the CPU all the same.
        like: The policy spec of stored weights that are going to be loaded into it.
        sharding: How the learners shard it. It is then made on their device, and cannot `act`.
        all_in_bfloat16: Whether even the trained weights are bfloat16, for a policy that only acts.
    """

    def __init__(
        self,
        config: LanguageConfig,
        critic: bool,
        seed: int = 0,
        device: str = "cpu",
        like: PolicySpec | None = None,
        *,
        sharding: Sharding | None = None,
        all_in_bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        self._sharding = sharding
        dtype = frozen_dtype(config, like, device)
        if all_in_bfloat16 and (not like or like["base_dtype"] == "bfloat16"):
            dtype = torch.bfloat16
        assembled = assemble(config, like, None if sharding else dtype, seed)
        self.model = assembled.model
        self.base = assembled.base
        """The fingerprint of the base model, by which a checkpoint knows it again."""
        self._base_dtype = assembled.base_dtype
        self._lora = assembled.lora
        self._longrope_switch = loading.longrope_switch(self.model.config)
        self._end_tokens = getattr(self.model.generation_config, "eos_token_id", None)
        self.chat = Chat(assembled.tokenizer, self._end_tokens, config.chat_template_kwargs)

        sharded = sharding.apply(self.model, dtype) if sharding else None
        self.network = LanguageNetwork(self.model, config, sharded)
        self.value_head: nn.Linear | None = None
        if critic:
            self.value_head = nn.utils.skip_init(
                nn.Linear, self.network.width, 1, device=self.device
            )
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

        self.chat_setup = ChatSetup(config, self.chat, self.network.max_context)
        self.engine = TransformersEngine(self.network, self.chat, config.top_p)
        self._dialogue: Dialogue | None = None
        self._legal: Sequence[str] = ()

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return self.network.device

    def reset(self) -> None:
        """Forget the conversation. Call it before each new episode."""
        self._dialogue = None
        self._legal = ()

    def act(
        self,
        obs: str | list[Message],
        info: Mapping[str, Any] | None = None,
        *,
        deterministic: bool = True,
    ) -> str:
        """The action that answers `obs`, after any tool calls. Empty if the answer is unreadable.

        Several actions of one turn are joined by " || ".

        Args:
            obs: The environment's text, or chat messages that end with the user's.
            info: The environment's info, for its `instructions` and `legal_actions`. Its `problem`
                goes to the tools.
            deterministic: Whether to take the likeliest tokens, and not to sample.
        """
        info = info or {}
        if self._dialogue is None:
            instructions = info.get("instructions", "")
            self._dialogue = Dialogue(self.chat_setup, instructions, info.get("problem"))
        dialogue = self._dialogue
        legal = info.get("legal_actions")
        if legal is not None:
            self._legal = list(legal)
        prompt = obs if isinstance(obs, str) else as_prompt(obs)
        actions: list[str] = []

        def turn() -> Talking[None]:
            nonlocal actions
            actions = yield from dialogue.turn(prompt, self._legal)

        noise_key = None if deterministic else int(np.random.default_rng().integers(2**63))
        try:
            converse([with_seeds(turn(), noise_key, episode_id=0)], self.engine)
        except ContextFull:
            raise InputError("the conversation has outgrown the context; call reset") from None
        return f" {SEPARATOR} ".join(actions)

    @contextlib.contextmanager
    def reference(self) -> Iterator[LanguageNetwork]:
        """The base model for the KL penalty: with the adapter turned off, or a second copy."""
        if not self.config.lora_rank:
            yield self._untrained
            return
        with self.model.disable_adapter():
            yield self.network

    @cached_property
    def _untrained(self) -> LanguageNetwork:
        config = self.config
        sharding = self._sharding
        if sharding is None:
            model = loading.load_model(config.model, torch.float32, config.max_context)
            return LanguageNetwork(model.to(self.device), config)
        model = loading.load_model(config.model, None, config.max_context).requires_grad_(False)
        dtype = torch.bfloat16 if sharding.in_bfloat16 else torch.float32
        return LanguageNetwork(model, config, sharding.apply(model, dtype))

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """The parameters that are trained. The tensors share their memory with them."""
        return {
            name: parameter.detach()
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor], strict: bool = True) -> None:  # type: ignore[override]
        """Copy in the trained parameters. Without `strict`, those that `state` lacks are kept."""
        for name, parameter in self.state_dict().items():
            if strict or name in state:
                copy_into(parameter, state[name])
        self.engine.forget()

    def spec(self) -> dict[str, Any]:
        """The policy spec: what is stored beside the weights, to make the policy again."""
        settings = self.config.model_dump(mode="json")
        if Path(self.config.model).is_dir():  # So that it loads from any working directory.
            settings["model"] = str(Path(self.config.model).absolute())
        return {
            "language": settings,
            "base": self.base,
            "base_dtype": self._base_dtype,
            "critic": self.value_head is not None,
            "lora": self._lora,
            "ends": self._end_tokens,
            "max_context": self.network.max_context,
            "longrope_switch": self._longrope_switch,
        }

    @classmethod
    def from_spec(
        cls, config: LanguageConfig, spec: PolicySpec, device: str, **options: Any
    ) -> LanguagePolicy:
        """A policy for the weights that `spec` describes. Refuses a base model that has changed.

        `options` are the keyword arguments of the class.
        """
        policy = cls(config, spec["critic"], device=device, like=spec, **options)
        check_base(policy.base, config, spec)
        return policy
