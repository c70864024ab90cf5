"""Making, loading, playing and exporting a language model: the `Policies` of `agents/base.py`.

The flow's process imports this module, so whatever needs torch or transformers is imported inside
the methods.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.base import ADAPTER, Player, refuse_policy_name
from rllib_lite.agents.stand_ins import Others, StandIn
from rllib_lite.base.import_strings import require_extra
from rllib_lite.config import Config
from rllib_lite.config.kinds import Kind, kind_of
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.programs import makes_programs
from rllib_lite.envs.text.response import TrainerState
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.language.engine_kinds import EngineKind, engine_for
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.records import RunInputs

if TYPE_CHECKING:
    import torch

    from rllib_lite.agents.base import Collector, Evaluator
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.algorithms.backend import Backend
    from rllib_lite.algorithms.trainer import Training
    from rllib_lite.base.peers import Peers
    from rllib_lite.language.model.sharding import Sharding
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
        """Do nothing, since the model is loaded with the policy."""

    def new_policy(
        self,
        factory: EnvFactory,
        seed: int,
        start: State | None,
        inputs: RunInputs,
        device: str,
        peers: Peers | None = None,
    ) -> LanguagePolicy:
        """The first policy of a run, with the weights of `start` if there is one."""
        from rllib_lite.agents.starting_weights import take_weights

        policy = _policy_class()(
            self._language,
            critic=self._config.algorithm.has_critic,
            seed=seed,
            device=device,
            like=start.spec if start else None,
            sharding=self._sharding(device, peers),
        )
        self._engine.check_room(policy, device)
        if start:
            if start.spec.get("base") != policy.base:
                raise StartingWeightsError("it has another base model. Keep its `language.model`")
            take_weights(policy, start.weights, optional=("value_head",))
        return policy

    def stored_policy(
        self, state: State, device: str = "cpu", peers: Peers | None = None
    ) -> LanguagePolicy:
        """The policy of a checkpoint, in the precision that suits `device`."""
        policy = _policy_class().from_spec(
            self._settings_for(state), state.spec, device, sharding=self._sharding(device, peers)
        )
        self._engine.check_room(policy, device)
        policy.load_state_dict(state.weights)
        return policy

    def playing_policy(self, state: State, device: str, rank: int) -> Any:
        """What a collector needs to play a checkpoint: the model, or a client of vLLM."""
        require_extra("llm", "transformers", "peft")
        # Another run's weights play by this run's rules, or the returns would not compare.
        rules = self._language.model_dump(include={"max_turns", "unreadable_penalty"})
        settings = self._settings_for(state).model_copy(update=rules)
        policy = engine_for(settings).generator(self._config, settings, state.spec, device, rank)
        policy.load_state_dict(state.weights)
        return policy

    def _sharding(self, device: str, peers: Peers | None) -> Sharding | None:
        """How a learner with these `peers` shards the model, if it does."""
        if peers is None or peers.mesh is None:
            return None
        from rllib_lite.language.model.sharding import Sharding

        return Sharding(peers, self._config.computes_in_bfloat16(device))

    def _settings_for(self, state: State) -> LanguageConfig:
        """The checkpoint's defining settings, with the others as they are now."""
        from rllib_lite.language.model.loading import locate

        settings = dict(state.spec["language"])
        for name, field in LanguageConfig.model_fields.items():
            if kind_of(field) != Kind.DEFINING:
                settings[name] = getattr(self._language, name)
        settings["program"] = self._language.program
        settings["model"] = locate(state.spec["language"]["model"])
        return LanguageConfig(**settings)

    def users_policy(self, state: State, name: str | None) -> LanguagePolicy:
        """The policy of a checkpoint. It has no name."""
        refuse_policy_name(name)
        return self.stored_policy(state)

    def spec(self, policy: LanguagePolicy) -> PolicySpec:
        """The policy spec that is stored with a checkpoint's weights."""
        is_half = self._config.computes_in_bfloat16(policy.device.type)
        return policy.spec() | {"precision": "bfloat16" if is_half else "float32"}

    def backend(
        self, policy: LanguagePolicy, device: torch.device, peers: Peers | None = None
    ) -> Backend:
        """The back end through which algorithms train `policy` on its sampled tokens."""
        from rllib_lite.base.peers import ALONE
        from rllib_lite.language.backend import TokenBackend

        return TokenBackend(policy, self._config, device, peers or ALONE)

    def trainer(self, policy: LanguagePolicy, device: torch.device, peers: Peers) -> Training:
        """The trainer of the configured algorithm, on the back end that suits `device`."""
        from rllib_lite.algorithms.trainer import Trainer

        return Trainer(self._config, policy, self.backend(policy, device, peers), device, peers)

    def evaluator(
        self,
        policy: LanguagePolicy,
        factory: EnvFactory,
        slots: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
        training_problems: int = 0,
    ) -> Evaluator:
        """What plays an evaluation. `language.max_turns` ends its episodes, and not `limit`."""
        from rllib_lite.agents.evaluation import WholeEpisodes

        return WholeEpisodes(self.player(policy, factory, slots, training_problems))

    def player(
        self, policy: LanguagePolicy, factory: EnvFactory, slots: int, training_problems: int = 0
    ) -> Player:
        """A player of whole episodes, for a run that trains on so many `training_problems`."""
        # Every evaluation is told that the run is at its end, so that their rewards compare.
        iterations = self._config.iterations
        at_the_end = TrainerState(
            global_step=iterations,
            max_steps=max(iterations, 1),
            epoch=self._epochs_after(iterations, training_problems),
        )
        return _player_class(factory)(
            policy,
            factory,
            slots,
            bf16=self._config.learner.bf16,
            trainer_state=lambda version: at_the_end,
            keeps_rendered=True,
        )

    def _epochs_after(self, iterations: int, problems: int) -> float:
        """How many passes over so many `problems` the `iterations` make. 0 without a data set."""
        return iterations * self._config.rollout.groups / problems if problems else 0.0

    def collector(
        self, policy: LanguagePolicy, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        """Collector number `rank`, which plays groups of episodes for training."""
        from rllib_lite.agents.collectors import GroupCollector

        config = self._config

        def trainer_state(version: int) -> TrainerState:
            return TrainerState(
                global_step=version,
                max_steps=config.iterations,
                epoch=self._epochs_after(version, len(problems) if problems else 0),
                is_world_process_zero=rank == 0,
                is_local_process_zero=rank == 0,
            )

        make_player = partial(
            _player_class(factory),
            policy,
            factory,
            bf16=config.learner.bf16,
            trainer_state=trainer_state,
        )
        return GroupCollector(config, make_player, rank, problems)

    def decoder(self, spec: PolicySpec) -> Callable[[list[int]], str]:
        """A function from stored tokens to their text. It loads only the tokenizer."""
        require_extra("llm", "transformers", "peft")
        from rllib_lite.language.model.loading import load_tokenizer, locate

        tokenizer = load_tokenizer(locate(spec["language"]["model"]))
        return partial(tokenizer.decode, clean_up_tokenization_spaces=False)

    def export(
        self, state: State, form: str, draft: Path, name: str | None = None
    ) -> dict[str, object]:
        """Write the adapter alone, or the merged model, into the folder `draft`."""
        refuse_policy_name(name)
        require_extra("llm", "transformers", "peft")
        from rllib_lite.language.model.writing import export_model

        export_model(self._settings_for(state), state, draft, merged=form != ADAPTER)
        return {}

    def film(self, others: Others, factory: EnvFactory, episode: Episode, path: Path) -> None:
        """Refuse, since text has no video."""
        raise InputError("a text environment has no video; see `rllib-lite transcripts`")


def _policy_class() -> type[LanguagePolicy]:
    """Import `LanguagePolicy`, with a plain message if the extra `llm` is not installed."""
    require_extra("llm", "transformers", "peft")
    from rllib_lite.language.policy import LanguagePolicy

    return LanguagePolicy


def _player_class(factory: EnvFactory) -> Callable[..., Player]:
    """The player of an agent program if `factory` makes one, and else that of text environments."""
    if makes_programs(factory):
        from rllib_lite.language.programs.player import ProgramPlayer

        return ProgramPlayer
    from rllib_lite.language.player import TextPlayer

    return TextPlayer
