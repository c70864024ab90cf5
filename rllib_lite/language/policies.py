"""Making, loading, playing and exporting a language model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.base import ADAPTER, Player
from rllib_lite.agents.stand_ins import StandIn
from rllib_lite.base.import_strings import require_extra
from rllib_lite.config import Config
from rllib_lite.config.kinds import Kind, kind_of
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.response import TrainerState
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.language.engine_kinds import EngineKind, engine_for
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.records import (
    RunInputs,
)

if TYPE_CHECKING:
    import torch

    from rllib_lite.agents.base import Collector
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.algorithms.backend import Backend
    from rllib_lite.language.policy import LanguagePolicy
    from rllib_lite.storage.checkpoints import State
    from rllib_lite.storage.state_files import PolicySpec


class LanguagePolicies:
    """The `Policies` of a language model."""

    def __init__(self, config: Config, language: LanguageConfig, engine: EngineKind) -> None:
        self._config = config
        self._language = language
        self._engine = engine

    def warm_up(self, learns: bool) -> None:
        """The model is loaded with the policy."""

    def new_policy(
        self, factory: EnvFactory, seed: int, start: State | None, inputs: RunInputs, device: str
    ) -> LanguagePolicy:
        from rllib_lite.agents.starting_weights import take_weights

        critic, like = self._config.algorithm.has_critic, start.spec if start else None
        policy = _policy_class()(self._language, critic, seed, device, like)
        self._engine.check_room(policy, device)
        if start:
            if start.spec.get("base") != policy.base:
                raise StartingWeightsError("it has another base model. Keep its `language.model`")
            take_weights(policy, start.weights, optional=("value_head",))
        return policy

    def stored_policy(self, state: State, device: str = "cpu") -> LanguagePolicy:
        policy = _policy_class().from_spec(self._as_stored(state), state.spec, device)
        self._engine.check_room(policy, device)
        policy.load_state_dict(state.weights)
        return policy

    def playing_policy(self, state: State, device: str) -> Any:
        require_extra("llm", "transformers", "peft")
        collectors = self._config.rollout.workers
        # Another run's weights play by this run's rules, or the returns would not compare.
        rules = self._language.model_dump(include={"max_turns", "unreadable_penalty"})
        settings = self._as_stored(state).model_copy(update=rules)
        policy = engine_for(settings).generator(settings, state.spec, device, collectors)
        policy.load_state_dict(state.weights)
        return policy

    def _as_stored(self, state: State) -> LanguageConfig:
        """The checkpoint's defining settings, with the others as they are now."""
        from rllib_lite.language.model.loading import locate

        stored, fields = state.spec["language"], LanguageConfig.model_fields.items()
        now = {k: getattr(self._language, k) for k, own in fields if kind_of(own) != Kind.DEFINING}
        return LanguageConfig(**stored | now | {"model": locate(stored["model"])})

    def spec(self, policy: LanguagePolicy) -> PolicySpec:
        return policy.spec()

    def backend(self, policy: LanguagePolicy, device: torch.device) -> Backend:
        from rllib_lite.language.backend import TokenBackend

        return TokenBackend(policy, self._config, device)

    def player(
        self,
        policy: LanguagePolicy,
        factory: EnvFactory,
        slots: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
    ) -> Player:
        """`language.max_turns` is the limit."""
        from rllib_lite.language.player import TextPlayer

        # Every evaluation is told that the run is at its end, so that their rewards compare.
        at_the_end = TrainerState(self._config.iterations, max(self._config.iterations, 1))
        return TextPlayer(
            policy,
            factory,
            slots,
            bf16=self._config.learner.bf16,
            trainer_state=lambda version: at_the_end,
            keeps_rendered=True,
        )

    def collector(
        self, policy: LanguagePolicy, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        from rllib_lite.agents.collectors import GroupCollector
        from rllib_lite.language.player import TextPlayer

        config = self._config

        def trainer_state(version: int) -> TrainerState:
            epoch = version * config.rollout.groups / len(problems) if problems else 0.0
            return TrainerState(version, config.iterations, epoch, rank == 0, rank == 0)

        make_player = partial(
            TextPlayer, policy, factory, bf16=config.learner.bf16, trainer_state=trainer_state
        )
        return GroupCollector(config, make_player, rank, problems)

    def decoder(self, spec: PolicySpec) -> Callable[[list[int]], str]:
        require_extra("llm", "transformers", "peft")
        from rllib_lite.language.model.loading import load_tokenizer, locate

        tokenizer = load_tokenizer(locate(spec["language"]["model"]))
        return partial(tokenizer.decode, clean_up_tokenization_spaces=False)

    def export(self, policy: LanguagePolicy, form: str, draft: Path) -> dict[str, object]:
        (policy.export_adapter if form == ADAPTER else policy.export)(draft)
        return {}

    def film(self, state: State, factory: EnvFactory, episode: Episode, path: Path) -> None:
        raise InputError("a text environment has no video; see `rllib-lite transcripts`")


def _policy_class() -> type[LanguagePolicy]:
    require_extra("llm", "transformers", "peft")
    from rllib_lite.language.policy import LanguagePolicy

    return LanguagePolicy
