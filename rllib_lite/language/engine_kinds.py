"""What differs between the engines, transformers and vLLM, apart from generating.

Checks, policies and the monitor ask an `EngineKind`, so that none of them has to look at
`language.engine`. This module imports no torch.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rllib_lite.config import Config
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.engines.vllm.settings import check_servable, urls_of_collector
from rllib_lite.language.model.finding import stated_shape
from rllib_lite.storage.records import Resolved
from rllib_lite.storage.state_files import PolicySpec

if TYPE_CHECKING:
    from torch import nn

# Limits on the metric `log_prob_gap`. Beyond them, the engine and the learner are taken to compute
# different models, and the run stops.
_MOST_SERVED_GAP = 0.5
_MOST_GAP_ON_A_GPU = 0.25
"""Rounding to bfloat16 gives about 0.04, and more if it changes a mixture's choice of experts."""
_MOST_GAP_IN_FLOAT32 = 0.02


class GapLimit(NamedTuple):
    """How far the engine's log-probabilities may lie from the learner's, on average."""

    limit: float
    advice: str
    """What the user can do if they lie further apart."""


class EngineKind(Protocol):
    """The questions about an engine that the rest of a language run has."""

    runs_in_collector: bool
    """Whether each collector loads the whole model."""

    def check_settings(self, collectors: int) -> None:
        """Refuse settings that this engine cannot work with, for so many `collectors`."""

    def check_room(self, policy: nn.Module, device: str) -> None:
        """Refuse a learner's device on which the engine leaves no room for `policy`."""

    def generator(
        self, config: Config, settings: LanguageConfig, spec: PolicySpec, device: str, rank: int
    ) -> nn.Module:
        """The `TextGenerator` of the collector `rank` in a run with `config`.

        `settings` and `spec` describe the checkpoint that it is to play.
        """

    def gap_limit(self, resolved: Resolved) -> GapLimit:
        """The largest `log_prob_gap` for the learner's device and precision in `resolved`."""


def engine_for(config: LanguageConfig) -> EngineKind:
    """The kind of engine that `language.engine` names."""
    return _VLLM(config) if config.engine == "vllm" else _Transformers(config)


class _Transformers:
    """The `EngineKind` with which each collector runs the model itself."""

    runs_in_collector = True

    def __init__(self, config: LanguageConfig) -> None:
        self._config = config

    def check_settings(self, collectors: int) -> None:
        """Accept any settings."""

    def check_room(self, policy: nn.Module, device: str) -> None:
        """Accept any device, since the collector leaves it while the learner works."""

    def generator(
        self, config: Config, settings: LanguageConfig, spec: PolicySpec, device: str, rank: int
    ) -> nn.Module:
        """The whole policy, in the precision that the learner computes in."""
        from rllib_lite.language.model.loading import plays_in_bfloat16
        from rllib_lite.language.policy import LanguagePolicy

        is_half = plays_in_bfloat16(config, settings, device)
        return LanguagePolicy.from_spec(settings, spec, device, all_in_bfloat16=is_half)

    def gap_limit(self, resolved: Resolved) -> GapLimit:
        """A tight limit for float32 on a CPU, and otherwise one that allows for bfloat16."""
        on_a_cpu = str(resolved.get("device")).startswith("CPU")
        in_float32 = resolved.get("precision") == "float32" and self._config.dtype != "bfloat16"
        limit = _MOST_GAP_IN_FLOAT32 if on_a_cpu and in_float32 else _MOST_GAP_ON_A_GPU
        return GapLimit(
            limit,
            "This model's output depends on what else is in its batch or its cache. Try "
            "language.share_prefixes=false, rollout.envs=1 or language.dtype=float32",
        )


class _VLLM:
    """The `EngineKind` with which collectors send their prompts to a vLLM server."""

    runs_in_collector = False

    def __init__(self, config: LanguageConfig) -> None:
        self._config = config

    def check_settings(self, collectors: int) -> None:
        """Refuse an adapter or a temperature that no vLLM server takes, and too few servers."""
        check_servable(self._config, stated_shape(self._config))
        urls_of_collector(self._config, 0, collectors)

    def check_room(self, policy: nn.Module, device: str) -> None:
        """Refuse a GPU that has too little memory left, perhaps because the server is on it."""
        from rllib_lite.language.model.loading import check_room_beside_vllm

        if device == "cuda":
            check_room_beside_vllm(policy)

    def generator(
        self, config: Config, settings: LanguageConfig, spec: PolicySpec, device: str, rank: int
    ) -> nn.Module:
        """A policy that passes the weights on to the servers."""
        from rllib_lite.language.served_policy import ServedPolicy

        return ServedPolicy(settings, spec, config.rollout, rank)

    def gap_limit(self, resolved: Resolved) -> GapLimit:
        """A loose limit, which grows as `language.top_p` falls."""
        # The server's log-probabilities are those among the tokens that top_p leaves.
        limit = _MOST_SERVED_GAP - math.log(self._config.top_p)
        return GapLimit(limit, "Serve the same model, with --logprobs-mode processed_logprobs")
