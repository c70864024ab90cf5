"""The checks of a language run that come before any worker starts.

They run in the flow's process, so they load no weights. `LanguageChecks` implements the `Checks`
protocol of `agents/base.py`.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import logging
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.base import PROGRAM_ENDINGS, WEIGHT_BYTES, Sizes, Traits, TrialEpisode
from rllib_lite.agents.memory_plan import MemoryPlan
from rllib_lite.agents.stand_ins import Rule
from rllib_lite.config import Config
from rllib_lite.config.sections.language import LanguageConfig, learning_rate_default
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.programs import makes_programs
from rllib_lite.envs.text.prompts import Prompts, is_plain_prompts
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.fast_paths import ComputePath, Method
from rllib_lite.language.engine_kinds import EngineKind, engine_for
from rllib_lite.language.model.finding import adapter_digest, check_adapter, find_model
from rllib_lite.language.tools.box import Toolbox
from rllib_lite.problems.table import Problem, ProblemTable

if TYPE_CHECKING:
    from rllib_lite.storage.state_files import PolicySpec

_log = logging.getLogger(__name__)
_LEAST_WEIGHTS_PER_RANK = 100_000
"""A lower bound on an adapter's weights for each unit of its rank. The adapter of a model of 135
million weights has three times as many."""
_TORCH_FOR_SHARDING = (2, 13)
_ADAPTER_SHAPE = ("lora_rank", "lora_alpha", "lora_modules")
"""The settings under `language` that stored adapter weights depend on."""


class LanguageChecks:
    """The `Checks` of a language model."""

    has_stand_ins = False

    def __init__(self, config: Config, language: LanguageConfig, engine: EngineKind) -> None:
        self._config = config
        self._language = language
        self._engine = engine

    def look_at(self, factory: EnvFactory) -> Traits:
        """The spaces of the environment."""
        return Traits.of_env(factory)

    def try_out(self, factory: EnvFactory) -> Traits:
        """Refuse a model, an adapter, a tool or an environment that cannot be used."""
        find_model(self._language.model)
        check_adapter(self._language)
        self._engine.check_settings(self._config.rollout.collectors)
        if self._config.learner.is_sharded:
            _check_torch_can_shard()
        Toolbox(self._language.tools, most_chars=1)  # Making it checks each tool.
        if makes_programs(factory):
            from rllib_lite.language.programs import checks

            checks.check_settings(self._language)
            checks.program_of(factory)
        elif factory.config.exists:
            factory.make().close()
        return Traits()

    def trial_episodes(
        self, factory: EnvFactory, problems: ProblemTable | None
    ) -> Generator[TrialEpisode, None, None]:
        """Reset the environment again and again, and yield each first observation.

        No step is taken: what answer to give is not known, and scoring one may be expensive. An
        agent program is run once, up to its first call of the model.
        """
        if makes_programs(factory):
            from rllib_lite.language.programs import checks

            checks.try_program(checks.program_of(factory), self._language, problems)
            yield TrialEpisode(shown=None)
            return
        with contextlib.closing(factory.make()) as env:
            if isinstance(env.unwrapped, Prompts) and problems:
                _check_rewards(env.unwrapped, factory, problems)
            while True:
                problem = problems[0] if problems else None
                yield TrialEpisode(Session(env, seed=0, problem=problem, noise_seed=0).obs)

    def sizes(self, traits: Traits) -> Sizes:
        """The least memory for the adapter. The model's size is not known before it is loaded."""
        rank = self._language.lora_rank or 0
        return {f"language.lora_rank is {rank:,}": rank * _LEAST_WEIGHTS_PER_RANK * WEIGHT_BYTES}

    def memory(self) -> MemoryPlan:
        """An estimate of what the run takes on each of its devices. This imports torch."""
        from rllib_lite.language.model.memory_advice import memory_plan

        return memory_plan(self._config, is_served=not self._engine.runs_in_collector)

    def compute_paths(self, traits: Traits) -> dict[str, ComputePath]:
        """Whether updates are going to compute a prefix that answers share only once, and why."""
        if not self._config.learner.fast_path:
            return {"updates": ComputePath(Method.PLAIN, "learner.fast_path is false")}
        if not self._language.share_prefixes:
            return {"updates": ComputePath(Method.PLAIN, "language.share_prefixes is false")}
        reason = (
            "language.share_prefixes is true. A model that fails a trial at loading does without"
        )
        return {"updates": ComputePath(Method.SHARED_PREFIXES, reason)}

    def plays_alike_on_any_collectors(self, traits: Traits) -> bool:
        """Never, since a forward pass rounds by the answers that are sampled beside each other."""
        return False

    def digests(self) -> dict[str, str]:
        """The digest of `language.adapter`, if the run starts from one."""
        folder = self._language.adapter
        return {"language.adapter": adapter_digest(folder)} if folder else {}

    def defaults(self, traits: Traits) -> dict[str, Any]:
        """The default learning rate, which depends on whether the run trains an adapter.

        Starting weights may have decided that only now.
        """
        has_adapter = bool(self._language.lora_rank)
        return learning_rate_default(type(self._config.algorithm), has_adapter)

    def starting_settings(self, spec: PolicySpec) -> dict[str, Any]:
        """The adapter's settings with which a run can start from another run's weights."""
        if "language" not in spec:
            return {}
        return {f"language.{name}": spec["language"][name] for name in _ADAPTER_SHAPE}

    def check_start(self, spec: PolicySpec, traits: Traits) -> None:
        """Refuse to start from weights whose adapter has another shape than this run's."""
        self._check_base_model(spec)
        stored = spec["language"]
        if self._language.adapter not in (None, stored.get("adapter")):
            raise StartingWeightsError("language.adapter gives first weights too. Leave one out")
        current = self._language.model_dump(mode="json")
        names = _ADAPTER_SHAPE if current["lora_rank"] else ("lora_rank",)
        for name in names:
            if stored[name] != current[name]:
                key = f"language.{name}"
                raise StartingWeightsError.of_setting(key, stored[name], current[name])

    def playing_settings(self) -> dict[str, Any]:
        """The settings that can change what a set of weights scores, as JSON."""
        return self._language.model_dump(mode="json") | {"bf16": self._config.learner.bf16}

    def check_rival(self, spec: PolicySpec, traits: Traits) -> None:
        """Refuse another run's weights that cannot be played beside this run's."""
        self._check_base_model(spec)
        rival = LanguageConfig(**spec["language"])
        are_served = not (self._engine.runs_in_collector or engine_for(rival).runs_in_collector)
        if are_served and bool(rival.lora_rank) != bool(self._language.lora_rank):
            raise StartingWeightsError(
                "one vLLM server cannot play both an adapter and a model with all weights trained. "
                "Leave the baseline out, and evaluate that run on a server of its own"
            )

    def _check_base_model(self, spec: PolicySpec) -> None:
        """Refuse another run's weights that are no language model's, or whose base is missing."""
        if "language" not in spec:
            raise StartingWeightsError("they are no language model's. Give a run of this kind")
        model = spec["language"]["model"]
        if Path(model).name != Path(self._language.model).name:
            try:
                find_model(model)
            except InputError:
                raise StartingWeightsError(f"its base model, {model}, cannot be found") from None

    def code_named_in(self, spec: PolicySpec) -> list[str]:
        """The tools that another run's weights play with, each as module:function."""
        return list(spec.get("language", {}).get("tools", ()))

    def try_rule(self, rule: Rule, factory: EnvFactory, problem: Problem | None) -> None:
        """Refuse any rule, since a function cannot play in a language model's place."""
        raise InputError(
            f"evaluation.baseline is {rule.name}, but a function cannot play in a language "
            "model's place; give a run directory"
        )

    def export_example(self) -> str:
        """A folder, since a language model is exported as one."""
        return "exported-model"

    def check_export(self, out: Path, adapter: bool) -> None:
        """Refuse a file's name as `out`, and `adapter` for a run that trained all weights."""
        if adapter and not self._language.lora_rank:
            raise InputError("this run trained all weights, so it has no adapter; drop --adapter")
        if out.suffix.lower() in PROGRAM_ENDINGS:
            raise InputError(
                f"a language model is exported as a folder; give one in place of {out}"
            )


def _check_torch_can_shard() -> None:
    version = importlib.metadata.version("torch")
    major, minor = version.split(".")[:2]
    if (int(major), int(minor)) < _TORCH_FOR_SHARDING:
        raise InputError(f"learner.sharding needs torch 2.13 or later, and {version} is installed")


def _check_rewards(prompts: Prompts, factory: EnvFactory, problems: ProblemTable) -> None:
    """Refuse reward functions that need a missing column, and warn if one cannot get its group."""
    for function in prompts.rewards.functions:
        function.check_columns(problem.row for problem in problems)
        if function.scores_groups and not is_plain_prompts(prompts, factory):
            _log.warning(
                "%s gets lists of one episode, and not its group, because Prompts is wrapped or "
                "has another step.",
                function.name,
            )
