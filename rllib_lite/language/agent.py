"""The `Agent` that is a language model, which plays a text environment turn by turn."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.base import ADAPTER, PROGRAM_ENDINGS, WEIGHT_BYTES, Player, Sizes, Traits
from rllib_lite.agents.stand_ins import Rule, StandIn
from rllib_lite.base.import_strings import require_extra
from rllib_lite.config import Config
from rllib_lite.config.kinds import Kind, kind_of
from rllib_lite.config.sections.language import LanguageConfig, learning_rate_default
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.prompts import Prompts, is_plain_prompts
from rllib_lite.envs.text.response import TrainerState
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.language import monitoring
from rllib_lite.language.engines.vllm_settings import check_servable
from rllib_lite.language.examples import Examples, import_examples
from rllib_lite.language.model.finding import (
    adapter_digest,
    check_adapter,
    find_model,
    stated_shape,
)
from rllib_lite.language.tools.box import Toolbox
from rllib_lite.problems.table import Problem, ProblemTable
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import HELD_OUT
from rllib_lite.storage.records import (
    File,
    Metrics,
    Notices,
    Progress,
    RolloutStatistics,
    RunInputs,
    Trained,
)

if TYPE_CHECKING:
    import torch

    from rllib_lite.agents.base import Collector
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.algorithms.backend import Backend, ComputePath
    from rllib_lite.data.batch import Batch
    from rllib_lite.language.policy import LanguagePolicy
    from rllib_lite.storage.checkpoints import State
    from rllib_lite.storage.state_files import PolicySpec

_log = logging.getLogger(__name__)
_LEAST_WEIGHTS_PER_RANK = 100_000
"""A model of 135 million weights has three times as many."""


class LanguageAgent:
    has_stand_ins = False
    step_name = "sampled tokens"

    def __init__(self, config: Config, language: LanguageConfig) -> None:
        if not config.learner.fast_path:
            language = language.model_copy(update={"share_prefixes": False})
        self._config = config
        self._language = language
        self.is_large = not language.is_served
        self.examples = _Conversations(config) if config.offline else None

    def try_out(self, factory: EnvFactory) -> Traits:
        find_model(self._language.model)
        check_adapter(self._language)
        if self._language.is_served:
            check_servable(self._language, stated_shape(self._language))
        Toolbox(self._language.tools, 1)
        if factory.config.exists:
            factory.make().close()
        return Traits()

    def digests(self) -> dict[str, str]:
        folder = self._language.adapter
        return {"language.adapter": adapter_digest(folder)} if folder else {}

    def memory(self) -> Sizes:
        from rllib_lite.language.model.memory import estimate

        device = "cpu" if self._config.learner.device == "cpu" else "cuda"
        return estimate(self._config, self._language, device)

    def compute_paths(self, traits: Traits) -> dict[str, ComputePath]:
        from rllib_lite.algorithms.backend import ComputePath, Method

        if not self._config.learner.fast_path:
            return {"updates": ComputePath(Method.PLAIN, "learner.fast_path is false")}
        if not self._language.share_prefixes:
            return {"updates": ComputePath(Method.PLAIN, "language.share_prefixes is false")}
        reason = (
            "language.share_prefixes is true. A model that fails a trial at loading does without"
        )
        return {"updates": ComputePath(Method.SHARED_PREFIXES, reason)}

    def trial_episodes(
        self, factory: EnvFactory, problems: ProblemTable | None
    ) -> Generator[object, None, None]:
        """A reset alone: what answer to give is not known, and scoring it may cost."""
        with contextlib.closing(factory.make()) as env:
            if isinstance(env.unwrapped, Prompts) and problems:
                _check_rewards(env.unwrapped, factory, problems)
            while True:
                yield Session(env, 0, problems[0] if problems else None, 0).obs

    def sizes(self, traits: Traits) -> Sizes:
        """The model's own size is not known before it is loaded."""
        rank = self._language.lora_rank or 0
        return {f"language.lora_rank is {rank:,}": rank * _LEAST_WEIGHTS_PER_RANK * WEIGHT_BYTES}

    def defaults(self, traits: Traits) -> dict[str, Any]:
        """Starting weights may have decided only now whether there is an adapter."""
        has_adapter = bool(self._language.lora_rank)
        return learning_rate_default(type(self._config.algorithm), has_adapter)

    def settings_of(self, theirs: PolicySpec) -> dict[str, Any]:
        names = ("lora_rank", "lora_alpha", "lora_modules") if "language" in theirs else ()
        return {f"language.{name}": theirs["language"][name] for name in names}

    def check_start(self, theirs: PolicySpec, traits: Traits) -> None:
        self.check_rival(theirs, traits)
        if self._language.adapter not in (None, theirs["language"].get("adapter")):
            raise StartingWeightsError("language.adapter gives first weights too. Leave one out")
        ours = self._language.model_dump(mode="json")
        for name in ("lora_rank", "lora_alpha", "lora_modules")[: 3 if ours["lora_rank"] else 1]:
            if (there := theirs["language"][name]) != (here := ours[name]):
                raise StartingWeightsError.of_setting(f"language.{name}", there, here)

    def playing_settings(self) -> dict[str, Any]:
        return self._language.model_dump(mode="json") | {"bf16": self._config.learner.bf16}

    def check_rival(self, theirs: PolicySpec, traits: Traits) -> None:
        if "language" not in theirs:
            raise StartingWeightsError("they are no language model's. Give a run of this kind")
        model = theirs["language"]["model"]
        if Path(model).name != Path(self._language.model).name:
            try:
                find_model(model)
            except InputError:
                raise StartingWeightsError(f"its base model, {model}, cannot be found") from None

    def code_named_in(self, theirs: PolicySpec) -> list[str]:
        return list(theirs.get("language", {}).get("tools", ()))

    def try_rule(self, rule: Rule, factory: EnvFactory, problem: Problem | None) -> None:
        raise InputError(
            f"evaluation.baseline is {rule.name}, but a function cannot play in a language "
            "model's place; give a run directory"
        )

    def warm_up(self, learns: bool) -> None:
        """The model is loaded with the policy."""

    def new_policy(
        self, factory: EnvFactory, seed: int, start: State | None, inputs: RunInputs, device: str
    ) -> LanguagePolicy:
        from rllib_lite.agents.starting_weights import take_weights

        critic, like = self._config.algorithm.has_critic, start.spec if start else None
        policy = _policy_class()(self._language, critic, seed, device, like)
        if start:
            if start.spec.get("base") != policy.base:
                raise StartingWeightsError("it has another base model. Keep its `language.model`")
            take_weights(policy, start.weights, optional=("value_head",))
        return policy

    def stored_policy(self, state: State, device: str = "cpu") -> LanguagePolicy:
        policy = _policy_class().from_spec(self._as_stored(state), state.spec, device)
        policy.load_state_dict(state.weights)
        return policy

    def playing_policy(self, state: State, device: str) -> Any:
        _policy_class()
        from rllib_lite.language.policy import generator_for

        collectors = self._config.rollout.workers
        # Another run's weights play by this run's rules, or the returns would not compare.
        rules = self._language.model_dump(include={"max_turns", "unreadable_penalty"})
        settings = self._as_stored(state).model_copy(update=rules)
        policy = generator_for(settings, state.spec, device, collectors)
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

    def tally(self, policy: LanguagePolicy, batch: Batch) -> dict[str, float]:
        return monitoring.tally(batch)

    def notices(self, policy: LanguagePolicy, batch: Batch) -> Notices:
        return monitoring.notices(policy.chat_setup, batch)

    def check(self, tally: RolloutStatistics, notices: Notices) -> None:
        monitoring.check_collection(tally, notices)

    def metrics(self, tally: RolloutStatistics) -> Metrics:
        return monitoring.metrics(tally)

    def review(
        self, before: Progress, after: Progress, tally: RolloutStatistics, trained: Trained
    ) -> Progress:
        monitoring.check_log_prob_gap(self._language, trained)
        changes = {
            "failing_iterations": monitoring.failing_iterations(before, tally),
            "spreads": monitoring.watch_spreads(before, tally, self._config.rollout.group_size),
        }
        return after.model_copy(update=changes)

    def decoder(self, spec: PolicySpec) -> Callable[[list[int]], str]:
        require_extra("llm", "transformers", "peft")
        from rllib_lite.language.model.loading import load_tokenizer, locate

        tokenizer = load_tokenizer(locate(spec["language"]["model"]))
        return partial(tokenizer.decode, clean_up_tokenization_spaces=False)

    def check_export(self, out: Path, adapter: bool) -> None:
        if adapter and not self._language.lora_rank:
            raise InputError("this run trained all weights, so it has no adapter; drop --adapter")
        if out.suffix.lower() in PROGRAM_ENDINGS:
            raise InputError(
                f"a language model is exported as a folder; give one in place of {out}"
            )

    def export(self, policy: LanguagePolicy, form: str, draft: Path) -> dict[str, object]:
        (policy.export_adapter if form == ADAPTER else policy.export)(draft)
        return {}

    def film(self, state: State, factory: EnvFactory, episode: Episode, path: Path) -> None:
        raise InputError("a text environment has no video; see `rllib-lite transcripts`")


@dataclass(frozen=True)
class _Conversations:
    config: Config

    def store(self, storage: Storage) -> tuple[File, ...]:
        return import_examples(storage, self.config)

    def of_iteration(
        self, policy: Any, storage: Storage, files: Sequence[File]
    ) -> Callable[[int], Examples]:
        training, spare = (
            [ProblemTable(storage.fetch(f)) for f in files if f.path.startswith(HELD_OUT) == side]
            for side in (False, True)
        )
        return partial(Examples, policy.chat_setup, self.config, training, spare)


def _policy_class() -> type[LanguagePolicy]:
    require_extra("llm", "transformers", "peft")
    from rllib_lite.language.policy import LanguagePolicy

    return LanguagePolicy


def _check_rewards(prompts: Prompts, factory: EnvFactory, problems: ProblemTable) -> None:
    for function in prompts.rewards.functions:
        function.check_columns(problem.row for problem in problems)
        if function.scores_groups and not is_plain_prompts(prompts, factory):
            _log.warning(
                "%s gets lists of one episode, and not its group, because Prompts is wrapped or "
                "has another step.",
                function.name,
            )
