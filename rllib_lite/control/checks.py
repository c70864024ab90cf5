"""The checks of a control run that come before any worker starts."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.base import PROGRAM_ENDINGS, Sizes, Traits
from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.spaces import SpaceTree, has_image_shape
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import ModelKind
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.control.rules import try_rule
from rllib_lite.control.sizes import control_sizes
from rllib_lite.control.starting import check_other_head, check_start, settings_of
from rllib_lite.control.trial import check_head, checked_spaces, trial_episodes
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.pool import PoolSlots
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.fast_paths import ComputePath, choose_path
from rllib_lite.problems.table import Problem, ProblemTable

if TYPE_CHECKING:
    from rllib_lite.storage.state_files import PolicySpec


class ControlChecks:
    """The `Checks` of a network from observations to actions."""

    has_stand_ins = True

    def __init__(self, config: Config) -> None:
        self._config = config

    def try_out(self, factory: EnvFactory) -> Traits:
        config, spaces = self._config, checked_spaces(factory, self._config.model)
        check_head(config.algorithm, spaces[1])
        if config.env.backend == "envpool":
            PoolSlots(factory, 1)
        if not config.model.id:
            return Traits(*spaces, is_recurrent=bool(config.model.memory))
        from rllib_lite.control.model_trial import ModelTrial
        from rllib_lite.policies.policy import Policy

        policy = Policy.for_run(config, spaces)
        ModelTrial(policy, config.model.id, policy.has_critic).run()
        if policy.initial_state() and config.algorithm.draws_single_steps:
            raise InputError(
                f"{config.model.id} is recurrent, but {config.algorithm.type} draws single stored "
                "steps; give a model without initial_state, or use ppo"
            )
        return Traits(*spaces, is_recurrent=bool(policy.initial_state()))

    def trial_episodes(
        self, factory: EnvFactory, problems: ProblemTable | None
    ) -> Generator[object, None, None]:
        return trial_episodes(factory, problems[0] if problems else None)

    def sizes(self, traits: Traits) -> Sizes:
        return control_sizes(self._config, traits)

    def memory(self) -> Sizes:
        return {}

    def compute_paths(self, traits: Traits) -> dict[str, ComputePath]:
        config = self._config
        spaces = None
        if traits.observation_space is not None and traits.action_space is not None:
            spaces = (traits.observation_space, traits.action_space)
        paths = {"acting": choose_path("acting", config, config.model, spaces)}
        for device, name in (("cpu", "updates on a CPU"), ("cuda", "updates on a GPU")):
            if config.learner.device in ("auto", device):
                paths[name] = choose_path("updates", config, config.model, spaces, device)
        return paths

    def digests(self) -> dict[str, str]:
        return {}

    def defaults(self, traits: Traits) -> dict[str, Any]:
        model = self._config.model
        space = traits.observation_space
        leaves = SpaceTree(space).leaves if space is not None else ()
        has_cnn = bool(model.channels) and any(has_image_shape(leaf.space) for leaf in leaves)
        kind = ModelKind(max(model.hidden, default=1), model.activation, has_cnn, bool(model.id))
        of_algorithm = self._config.algorithm.defaults_for(kind)
        defaults = {f"algorithm.{name}": value for name, value in of_algorithm.items()}
        if model.id:  # It may read its inputs in their own units.
            defaults["model.normalize_observations"] = False
        return defaults

    def settings_of(self, theirs: PolicySpec) -> dict[str, Any]:
        return settings_of(self._config, theirs)

    def check_start(self, theirs: PolicySpec, traits: Traits) -> None:
        check_start(self._config.model, theirs, traits)
        check_other_head(self._config, theirs)
        self._check_mask(theirs)

    def playing_settings(self) -> dict[str, Any]:
        return {}

    def check_rival(self, theirs: PolicySpec, traits: Traits) -> None:
        check_start(ModelConfig(**theirs.get("model", {})), theirs, traits)
        self._check_mask(theirs)

    def _check_mask(self, theirs: PolicySpec) -> None:
        """Refuse weights that need an action mask, if this run has none."""
        if theirs["action_mask"] and not self._config.env.action_mask:
            raise StartingWeightsError.of_setting("env.action_mask", True, False)

    def code_named_in(self, theirs: PolicySpec) -> list[str]:
        model_id = theirs.get("model", {}).get("id")
        return [model_id] if model_id else []

    def try_rule(self, rule: Rule, factory: EnvFactory, problem: Problem | None) -> None:
        try_rule(rule, factory, problem)

    def check_export(self, out: Path, adapter: bool) -> None:
        if adapter:
            raise InputError("only a language model has an adapter; drop --adapter")
        if out.suffix.lower() not in PROGRAM_ENDINGS:
            raise InputError(f"{out} has no known ending; give .onnx, or .pt2 for torch.export")
        if out.is_dir():
            raise InputError(f"{out} is a folder; give the name of a file")
