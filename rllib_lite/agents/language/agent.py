"""The `Agent` that is a language model, which plays a text environment turn by turn."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rllib_lite.agents.base import WEIGHT_BYTES, Player, Sizes, Traits, Transcripts
from rllib_lite.agents.control.agent import PROGRAM_ENDINGS
from rllib_lite.agents.language.transcripts import best_and_worst
from rllib_lite.agents.unanswered import unanswered_text
from rllib_lite.config import Config
from rllib_lite.config.language import LanguageConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import EnvError, InputError, StartingWeightsError
from rllib_lite.import_strings import require_extra
from rllib_lite.problems.table import Problem, ProblemTable
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Metrics, Notices, Progress, Tally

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
_LEAST_WEIGHTS_PER_RANK = 100_000
"""A model of 135 million weights has three times as many."""


class LanguageAgent:
    is_large = True
    step_name = "sampled tokens"

    def __init__(self, config: Config, language: LanguageConfig) -> None:
        self._config, self._language = config, language

    def try_out(self, factory: EnvFactory) -> Traits:
        _find_language_model(self._language.model)
        factory.make().close()
        return Traits()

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

    def check_start(self, theirs: Blueprint, traits: Traits) -> None:
        if "language" not in theirs:
            raise StartingWeightsError("they are no language model's. Give a run of this kind")
        for name in ("lora_rank", "lora_alpha")[: 2 if self._language.lora_rank else 1]:
            if (there := theirs["language"][name]) != (here := getattr(self._language, name)):
                raise StartingWeightsError.of_setting(f"language.{name}", there, here)

    def warm_up(self, learns: bool) -> None:
        """The model is loaded with the policy."""

    def new_policy(
        self, factory: EnvFactory, seed: int, start: State | None, uses_bounds: bool
    ) -> LanguagePolicy:
        from rllib_lite.agents.starting_weights import take_weights

        policy = _policy_class()(self._language, self._config.algorithm.has_critic, seed)
        if start:
            if start.blueprint.get("base") != policy.blueprint()["base"]:
                raise StartingWeightsError("it has another base model. Keep its `language.model`")
            take_weights(policy, start.weights, optional=("value_head",))
        return policy

    def stored_policy(self, state: State) -> LanguagePolicy:
        policy = _policy_class().from_blueprint(state.blueprint)
        policy.load_state_dict(state.weights)
        return policy

    def blueprint(self, policy: LanguagePolicy) -> Blueprint:
        return policy.blueprint()

    def backend(self, policy: LanguagePolicy, device: torch.device) -> Backend:
        from rllib_lite.agents.language.backend import TokenBackend

        return TokenBackend(policy, self._config, device)

    def player(
        self, policy: LanguagePolicy, factory: EnvFactory, lanes: int, limit: int | None = None
    ) -> Player:
        """`language.max_turns` is the limit."""
        from rllib_lite.agents.language.player import TextPlayer

        return TextPlayer(policy, factory, lanes, self._config.learner.bf16)

    def collector(
        self, policy: LanguagePolicy, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        from rllib_lite.agents.collectors import GroupCollector

        return GroupCollector(self._config, partial(self.player, policy, factory), rank, problems)

    def tally(self, batch: Batch) -> dict[str, float]:
        from rllib_lite.data.groups import Groups

        if not batch:
            return {}
        groups, rewards = Groups.of(batch), batch.steps["reward"]
        returns, sizes = (
            groups.per_episode(batch.sum_per_row(r)) for r in (rewards, rewards.abs())
        )
        return {
            "groups": len(groups),
            "overflows": int((batch.text["stop_reason"] == "context").sum()),
            "spread_sum": groups.std(returns, sizes).sum(),
            "unreadable": int(batch.rows["info", "unreadable"].nansum()),
            "answer_tokens": int(batch.rows["info", "answer_tokens"].nansum()),
        }

    def notices(self, policy: LanguagePolicy, batch: Batch) -> Notices:
        if not (unanswered := (batch.rows["episode_length"] == 0).numpy()).any():
            return {}
        problems, seeds = batch.text["problem_id"], batch.rows["seed"].numpy()
        return {
            "unanswered": unanswered_text(problems[unanswered], seeds[unanswered])
            + " metrics.jsonl counts such episodes as unanswered_episodes."
        }

    def check(self, tally: Tally) -> None:
        if tally.excluded and not tally.episodes:
            raise EnvError("every episode's reward is None, NaN or infinite; return numbers")
        if tally.unanswered and not tally.episodes:
            raise InputError(
                "no episode could take a single turn within the context; shorten the prompts, "
                "or raise language.max_context"
            )

    def metrics(self, tally: Tally) -> Metrics:
        return {
            "unreadable_rate": tally.unreadable / max(tally.length_sum, 1),
            "answer_tokens": tally.answer_tokens / tally.episodes,
            "in_group_std": tally.spread_sum / tally.groups,
            "overflowed_episodes": tally.overflows + tally.unanswered,
            "unanswered_episodes": tally.unanswered,
            "excluded_episodes": tally.excluded,
        }

    def review(self, before: Progress, after: Progress, tally: Tally) -> Progress:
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

    def check_export(self, out: Path) -> None:
        is_taken = out.exists() and not (out.is_dir() and not any(out.iterdir()))
        if is_taken or out.suffix.lower() in PROGRAM_ENDINGS:
            raise InputError(
                f"a language model is exported as a folder, and {out} is no new or empty one"
            )

    def export(self, policy: LanguagePolicy, ending: str, draft: Path) -> dict[str, object]:
        policy.export(draft)
        return {}

    def film(self, state: State, factory: EnvFactory, episode: Episode, path: Path) -> None:
        raise InputError("a text environment has no video; `rllib-lite show` prints transcripts")


def _policy_class() -> type[LanguagePolicy]:
    require_extra("llm", "transformers", "peft")
    from rllib_lite.agents.language.policy import LanguagePolicy

    return LanguagePolicy


def _has_collapsed(spreads: tuple[float, ...]) -> bool:
    """Whether the in-group spread has stayed at a tenth of its highest, or less."""
    highest, *recent = spreads or (0.0,)
    return len(recent) == _RECENT_SPREADS and max(recent) <= highest / 10


def _find_language_model(name: str) -> None:
    require_extra("llm", "transformers", "peft")
    import huggingface_hub as hub

    if Path(name, "config.json").is_file():
        return
    try:
        if not isinstance(hub.try_to_load_from_cache(name, "config.json"), str):
            hub.hf_hub_download(name, "config.json")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"language.model is {name}, which is no folder with a config.json, and the hub does "
            f"not give it either ({cause:.200})"
        ) from None
