"""The `Agent` that is a language model, which plays a text environment turn by turn."""

from __future__ import annotations

import contextlib
import copy
import logging
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.base import ADAPTER, WEIGHT_BYTES, Player, Sizes, Traits, Transcripts
from rllib_lite.agents.control.agent import PROGRAM_ENDINGS
from rllib_lite.agents.language.examples import Examples, import_examples
from rllib_lite.agents.language.finding import adapter_digest, check_adapter, find_model
from rllib_lite.agents.language.tools.box import Toolbox
from rllib_lite.agents.language.transcripts import best_and_worst
from rllib_lite.agents.stand_ins import Rule, StandIn
from rllib_lite.agents.unanswered import unanswered_text
from rllib_lite.config import Config
from rllib_lite.config.kinds import Kind, kind_of
from rllib_lite.config.language import LanguageConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import EnvError, InputError, StartingWeightsError, counted
from rllib_lite.import_strings import require_extra
from rllib_lite.intervals import variance_ratio
from rllib_lite.problems.table import Problem, ProblemTable
from rllib_lite.storage import Storage
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import HELD_OUT
from rllib_lite.storage.records import File, Metrics, Notices, Progress, RunInputs, Tally, Trained

if TYPE_CHECKING:
    import torch

    from rllib_lite.agents.collectors import Collector
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.agents.language.policy import LanguagePolicy
    from rllib_lite.algorithms.backend import Backend
    from rllib_lite.data.batch import Batch
    from rllib_lite.storage.checkpoints import State
    from rllib_lite.storage.state_files import Blueprint

_log = logging.getLogger(__name__)
_RECENT_SPREADS = 3
_MOST_GAP = 0.5
"""In bfloat16 it is about 0.04."""
_LEAST_WEIGHTS_PER_RANK = 100_000
"""A model of 135 million weights has three times as many."""


class LanguageAgent:
    has_stand_ins = False
    step_name = "sampled tokens"

    def __init__(self, config: Config, language: LanguageConfig) -> None:
        self._config, self._language = config, language
        self.is_large = not language.is_served
        self.examples = _Conversations(config) if config.offline else None

    def try_out(self, factory: EnvFactory) -> Traits:
        find_model(self._language.model)
        check_adapter(self._language)
        Toolbox(self._language.tools, 1)
        if factory.config.exists:
            factory.make().close()
        return Traits()

    def digests(self) -> dict[str, str]:
        folder = self._language.adapter
        return {"language.adapter": adapter_digest(folder)} if folder else {}

    def memory(self) -> Sizes:
        from rllib_lite.agents.language.memory import estimate

        device = "cpu" if self._config.learner.device == "cpu" else "cuda"
        return estimate(self._config, self._language, device)

    def trial_episodes(
        self, factory: EnvFactory, problem: Problem | None
    ) -> Generator[object, None, None]:
        """A reset alone: what answer to give is not known, and scoring it may cost."""
        with contextlib.closing(factory.make()) as env:
            while True:
                yield Session(env, 0, copy.deepcopy(problem), 0).obs

    def sizes(self, traits: Traits) -> Sizes:
        """The model's own size is not known before it is loaded."""
        rank = self._language.lora_rank or 0
        return {f"language.lora_rank is {rank:,}": rank * _LEAST_WEIGHTS_PER_RANK * WEIGHT_BYTES}

    def defaults(self, traits: Traits) -> dict[str, Any]:
        return {}

    def settings_of(self, theirs: Blueprint) -> dict[str, Any]:
        names = ("lora_rank", "lora_alpha", "lora_modules") if "language" in theirs else ()
        return {f"language.{name}": theirs["language"][name] for name in names}

    def check_start(self, theirs: Blueprint, traits: Traits) -> None:
        self.check_rival(theirs, traits)
        if self._language.adapter not in (None, theirs["language"].get("adapter")):
            raise StartingWeightsError("language.adapter gives first weights too. Leave one out")
        ours = self._language.model_dump(mode="json")
        for name in ("lora_rank", "lora_alpha", "lora_modules")[: 3 if ours["lora_rank"] else 1]:
            if (there := theirs["language"][name]) != (here := ours[name]):
                raise StartingWeightsError.of_setting(f"language.{name}", there, here)

    def playing_settings(self) -> dict[str, Any]:
        return self._language.model_dump(mode="json") | {"bf16": self._config.learner.bf16}

    def check_rival(self, theirs: Blueprint, traits: Traits) -> None:
        if "language" not in theirs:
            raise StartingWeightsError("they are no language model's. Give a run of this kind")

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

        critic, like = self._config.algorithm.has_critic, start.blueprint if start else None
        policy = _policy_class()(self._language, critic, seed, device, like)
        if start:
            if start.blueprint.get("base") != policy.base:
                raise StartingWeightsError("it has another base model. Keep its `language.model`")
            take_weights(policy, start.weights, optional=("value_head",))
        return policy

    def stored_policy(self, state: State, device: str = "cpu") -> LanguagePolicy:
        policy = _policy_class().from_blueprint(self._as_stored(state), state.blueprint, device)
        policy.load_state_dict(state.weights)
        return policy

    def playing_policy(self, state: State, device: str) -> Any:
        _policy_class()
        from rllib_lite.agents.language.policy import speaker_for

        policy = speaker_for(self._as_stored(state), state.blueprint, device)
        policy.load_state_dict(state.weights)
        return policy

    def _as_stored(self, state: State) -> LanguageConfig:
        """The checkpoint's defining settings, with the others as they are now."""
        from rllib_lite.agents.language.loading import locate

        stored, fields = state.blueprint["language"], LanguageConfig.model_fields.items()
        now = {k: getattr(self._language, k) for k, own in fields if kind_of(own) != Kind.DEFINING}
        return LanguageConfig(**stored | now | {"model": locate(stored["model"])})

    def blueprint(self, policy: LanguagePolicy) -> Blueprint:
        return policy.blueprint()

    def backend(self, policy: LanguagePolicy, device: torch.device) -> Backend:
        from rllib_lite.agents.language.backend import TokenBackend

        return TokenBackend(policy, self._config, device)

    def player(
        self,
        policy: LanguagePolicy,
        factory: EnvFactory,
        lanes: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
    ) -> Player:
        """`language.max_turns` is the limit."""
        from rllib_lite.agents.language.player import TextPlayer

        return TextPlayer(policy, factory, lanes, self._config.learner.bf16)

    def collector(
        self, policy: LanguagePolicy, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        from rllib_lite.agents.collectors import GroupCollector

        return GroupCollector(self._config, partial(self.player, policy, factory), rank, problems)

    def tally(self, policy: LanguagePolicy, batch: Batch) -> dict[str, float]:
        from rllib_lite.data.groups import Groups

        if not batch:
            return {}
        groups, rewards = Groups.of(batch), batch.steps["reward"]
        returns, sizes = (
            groups.per_episode(batch.sum_per_row(r)) for r in (rewards, rewards.abs())
        )
        spreads = groups.std(returns, sizes)
        return {
            "groups": len(groups),
            "overflows": int((batch.text["stop_reason"] == "context").sum()),
            "spread_sum": spreads.sum(),
            "variance_sum": (spreads**2).sum(),
            "variance_squares": (spreads**4).sum(),
            "cut_answers": int((batch.rows["info", "cut_answers"] > 0).sum()),
            "unreadable": int(batch.rows["info", "unreadable"].nansum()),
            "answer_tokens": int(batch.rows["info", "answer_tokens"].nansum()),
        }

    def notices(self, policy: LanguagePolicy, batch: Batch) -> Notices:
        from rllib_lite.agents.language.tools.forms import PlainForm

        notices, language = {}, self._language
        if (unanswered := (batch.rows["episode_length"] == 0).numpy()).any():
            problems, seeds = batch.text["problem_id"], batch.rows["seed"].numpy()
            notices["unanswered"] = (
                unanswered_text(problems[unanswered], seeds[unanswered])
                + " metrics.jsonl counts such episodes as unanswered_episodes."
            )
        if errors := [*filter(None, batch.text["error"])]:
            notices["failed"] = (
                f"Left out, and counted as excluded_episodes: {counted(len(errors), 'episode')} "
                f"whose reward failed in every try. First, {errors[0]}"
            )
        cut = batch.rows["info", "cut_answers"]
        if (cut > 0).sum() > cut.isfinite().sum() / 2:
            notices["cut"] = (
                f"Most answers were cut off at {language.max_new_tokens} tokens. If they need "
                "more, raise language.max_new_tokens. metrics.jsonl has the share as cut_rate."
            )
        if language.tools and isinstance(policy.voice.form, PlainForm):
            notices["tools"] = (
                "The model's chat template has no form for tools that can be used, so they are "
                "described in the prompt and called as CALL name(arguments)."
            )
        return notices

    def check(self, tally: Tally, notices: Notices) -> None:
        if 2 * tally.failed > (count := tally.episodes + tally.excluded):
            first = notices["failed"].partition("First, ")[2]
            raise EnvError(f"{tally.failed} of {count} rewards failed. First, {first}")
        if tally.excluded and not tally.episodes:
            raise EnvError("every episode's reward is None, NaN or infinite; return numbers")
        if tally.unanswered and not tally.episodes:
            raise InputError(
                "no episode could take a single turn within the context; shorten the prompts, "
                "or raise language.max_context"
            )

    def metrics(self, tally: Tally) -> Metrics:
        if not tally.episodes:
            return {}
        return {
            "unreadable_rate": tally.unreadable / max(tally.length_sum, 1),
            "answer_tokens": tally.answer_tokens / tally.episodes,
            "cut_rate": tally.cut_answers / tally.episodes,
            "in_group_std": tally.spread_sum / tally.groups,
            "variance_ratio": variance_ratio(
                tally.groups, tally.variance_sum, tally.variance_squares
            ),
            "overflowed_episodes": tally.overflows + tally.unanswered,
            "unanswered_episodes": tally.unanswered,
            "excluded_episodes": tally.excluded,
        }

    def review(self, before: Progress, after: Progress, tally: Tally, trained: Trained) -> Progress:
        gap = trained.metrics.get("log_prob_gap") or 0
        if self._language.is_served and gap > _MOST_GAP - math.log(self._language.top_p):
            raise InputError(
                f"vLLM's log-probabilities differ from the learner's by {gap:.2g} on average, "
                "which is no rounding. Serve the same model, with --logprobs-mode "
                "processed_logprobs, and train in another --run-dir"
            )
        if not tally.episodes:
            return after
        (highest, *recent), spread = before.spreads or (0.0,), tally.spread_sum / tally.groups
        spreads = (max(highest, spread), *[*recent, spread][-_RECENT_SPREADS:])
        collapses = _has_collapsed(spreads) and not _has_collapsed(before.spreads)
        if collapses and self._config.rollout.group_size > 1:
            _log.warning(
                "The spread of returns within groups has collapsed: for %d iterations it has been "
                "at most a tenth of its highest, %.3g. Groups that tie teach nothing. Unless the "
                "task is solved, raise language.temperature or language.kl_coef, or change the "
                "problems' difficulty.",
                _RECENT_SPREADS,
                spreads[0],
            )
        return after.model_copy(update={"spreads": spreads})

    def transcripts(self, history: History) -> Transcripts:
        return best_and_worst(history)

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
        raise InputError("a text environment has no video; `rllib-lite show` prints transcripts")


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
        return partial(Examples, policy.voice, self.config, training, spare)


def _policy_class() -> type[LanguagePolicy]:
    require_extra("llm", "transformers", "peft")
    from rllib_lite.agents.language.policy import LanguagePolicy

    return LanguagePolicy


def _has_collapsed(spreads: tuple[float, ...]) -> bool:
    """Whether the in-group spread has stayed at a tenth of its highest, or less."""
    highest, *recent = spreads or (0.0,)
    return len(recent) == _RECENT_SPREADS and max(recent) <= highest / 10
