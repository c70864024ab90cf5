"""The kinds of `Engine`, and all that differs between them outside of generating."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple, Protocol

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.engines.vllm_settings import check_servable
from rllib_lite.language.model.finding import stated_shape
from rllib_lite.storage.records import Resolved
from rllib_lite.storage.state_files import PolicySpec

if TYPE_CHECKING:
    from torch import nn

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
    runs_in_collector: bool
    """Whether each collector loads the whole model."""

    def check_settings(self) -> None:
        """Refuse settings that this engine cannot work with."""

    def check_room(self, policy: nn.Module, device: str) -> None:
        """Refuse a learner's device on which the engine leaves no room for `policy`."""

    def generator(
        self, settings: LanguageConfig, spec: PolicySpec, device: str, collectors: int
    ) -> nn.Module:
        """A collector's `TextGenerator` for the checkpoint that `settings` and `spec` describe."""

    def gap_limit(self, resolved: Resolved) -> GapLimit:
        """`resolved` names the learner's device and precision."""


def engine_for(config: LanguageConfig) -> EngineKind:
    """The one place that chooses a kind of engine."""
    return _VLLM(config) if config.engine == "vllm" else _Transformers(config)


class _Transformers:
    runs_in_collector = True

    def __init__(self, config: LanguageConfig) -> None:
        self._config = config

    def check_settings(self) -> None:
        """It takes any."""

    def check_room(self, policy: nn.Module, device: str) -> None:
        """The collector leaves the device while the learner works."""

    def generator(
        self, settings: LanguageConfig, spec: PolicySpec, device: str, collectors: int
    ) -> nn.Module:
        from rllib_lite.language.policy import LanguagePolicy

        return LanguagePolicy.from_spec(settings, spec, device)

    def gap_limit(self, resolved: Resolved) -> GapLimit:
        on_a_cpu = str(resolved.get("device")).startswith("CPU")
        in_float32 = resolved.get("precision") == "float32" and self._config.dtype != "bfloat16"
        return GapLimit(
            _MOST_GAP_IN_FLOAT32 if on_a_cpu and in_float32 else _MOST_GAP_ON_A_GPU,
            "This model's output depends on what else is in its batch or its cache. Try "
            "language.share_prefixes=false, rollout.envs=1 or language.dtype=float32",
        )


class _VLLM:
    runs_in_collector = False

    def __init__(self, config: LanguageConfig) -> None:
        self._config = config

    def check_settings(self) -> None:
        check_servable(self._config, stated_shape(self._config))

    def check_room(self, policy: nn.Module, device: str) -> None:
        from rllib_lite.language.model.loading import check_room_beside_vllm

        if device == "cuda":
            check_room_beside_vllm(policy)

    def generator(
        self, settings: LanguageConfig, spec: PolicySpec, device: str, collectors: int
    ) -> nn.Module:
        from rllib_lite.language.served_policy import ServedPolicy

        return ServedPolicy(settings, spec, collectors)

    def gap_limit(self, resolved: Resolved) -> GapLimit:
        # The server's log-probabilities are those among the tokens that top_p leaves.
        limit = _MOST_SERVED_GAP - math.log(self._config.top_p)
        return GapLimit(limit, "Serve the same model, with --logprobs-mode processed_logprobs")
