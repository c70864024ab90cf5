"""The checks of a control run that come before any worker starts.

They run in the flow's process, and import torch only to try a user's own model. Most of the work
is in the modules beside this one: `trial.py`, `model_trial.py`, `sizes.py` and `starting.py`.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.base import PROGRAM_ENDINGS, Sizes, Traits, TrialEpisode
from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.spaces import Spaces
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import ModelKind
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.control.rules import try_rule
from rllib_lite.control.sizes import control_sizes
from rllib_lite.control.starting import check_other_head, check_start, inherited_settings
from rllib_lite.control.trial import check_head, checked_spaces, trial_episodes
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.pool import PoolSlots
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.fast_paths import ComputePath, Method, builds_cnn, choose_path
from rllib_lite.problems.table import Problem, ProblemTable

if TYPE_CHECKING:
    from rllib_lite.storage.state_files import PolicySpec


class ControlChecks:
    """The `Checks` of a control run. The protocol in `agents/base.py` explains the arguments."""

    has_stand_ins = True

    def __init__(self, config: Config) -> None:
        self._config = config

    def look_at(self, factory: EnvFactory) -> Traits:
        """The spaces of the environment."""
        return Traits.of_env(factory)

    def try_out(self, factory: EnvFactory) -> Traits:
        """Refuse spaces that the settings do not suit, and a user's model that fails its trial."""
        config = self._config
        spaces = checked_spaces(factory, config.model)
        observation_space, action_space = spaces
        check_head(config.algorithm, action_space)
        if config.env.backend == "envpool":
            PoolSlots(factory, 1)  # Raises if EnvPool lacks the environment or its spaces differ.
        if config.model.id:
            is_recurrent = self._try_users_model(config.model.id, spaces)
        else:
            is_recurrent = bool(config.model.memory)
        return Traits(observation_space, action_space, is_recurrent)

    def _try_users_model(self, model_id: str, spaces: Spaces) -> bool:
        """Refuse a model that breaks its contract. Returns whether the model is recurrent."""
        from rllib_lite.control.model_trial import ModelTrial  # Imports torch.
        from rllib_lite.policies.policy import Policy

        config = self._config
        policy = Policy.for_run(config, spaces)
        ModelTrial(policy, model_id).run()
        is_recurrent = bool(policy.initial_state())
        if is_recurrent and config.algorithm.draws_single_steps:
            raise InputError(
                f"{model_id} is recurrent, but {config.algorithm.type} draws single stored "
                "steps; give a model without initial_state, or use ppo"
            )
        return is_recurrent

    def trial_episodes(
        self, factory: EnvFactory, problems: ProblemTable | None
    ) -> Generator[TrialEpisode, None, None]:
        """Play a few random steps from the same reset again and again, and yield what they show."""
        problem = problems[0] if problems else None
        return trial_episodes(factory, problem, self._config.rollout.envs)

    def sizes(self, traits: Traits) -> Sizes:
        """The least memory that the networks and a batch take."""
        return control_sizes(self._config, traits)

    def memory(self) -> None:
        """No estimate, since `sizes` already covers a control policy."""
        return None

    def compute_paths(self, traits: Traits) -> dict[str, ComputePath]:
        """The path for acting, and for updates on each device that `learner.device` allows."""
        config = self._config
        spaces = None
        if traits.observation_space is not None and traits.action_space is not None:
            spaces = (traits.observation_space, traits.action_space)
        paths = {"acting": choose_path("acting", config, config.model, spaces)}
        for device, name in (("cpu", "updates on a CPU"), ("cuda", "updates on a GPU")):
            if config.learner.device in ("auto", device):
                paths[name] = choose_path("updates", config, config.model, spaces, device)
        return paths

    def plays_alike_on_any_collectors(self, traits: Traits) -> bool:
        """Only with the kernels. Torch rounds by a batch's size, and EnvPool has its own seeds."""
        if traits.observation_space is None:  # The trial has failed, so there may be a CNN.
            return False
        is_compiled = self.compute_paths(traits)["acting"].method == Method.KERNELS
        return is_compiled and self._config.env.backend != "envpool"

    def digests(self) -> dict[str, str]:
        """No digests, since a control policy's first weights come from none of the user's files."""
        return {}

    def defaults(self, traits: Traits) -> dict[str, Any]:
        """By dotted key, the defaults that suit this kind of network."""
        model = self._config.model
        has_cnn = builds_cnn(model, traits.observation_space)
        widest_layer = max(model.hidden, default=1)
        kind = ModelKind(widest_layer, model.activation, has_cnn, bool(model.id))
        algorithm_defaults = self._config.algorithm.defaults_for(kind)
        defaults = {f"algorithm.{name}": value for name, value in algorithm_defaults.items()}
        if model.id:  # A user's model may read its inputs in their own units.
            defaults["model.normalize_observations"] = False
        return defaults

    def starting_settings(self, spec: PolicySpec) -> dict[str, Any]:
        """The settings that a run inherits from the policy spec of the weights it starts from."""
        return inherited_settings(self._config, spec)

    def check_start(self, spec: PolicySpec, traits: Traits) -> None:
        """Refuse to start from weights whose network, spaces, head or mask do not suit this run."""
        check_start(self._config.model, spec, traits)
        check_other_head(self._config, spec)
        self._check_mask(spec)

    def playing_settings(self) -> dict[str, Any]:
        """No settings, since a control policy's spec holds all that decides its actions."""
        return {}

    def check_rival(self, spec: PolicySpec, traits: Traits) -> None:
        """Refuse another run's weights whose spaces or mask do not suit this environment."""
        rival_model = ModelConfig(**spec.get("model", {}))  # A rival keeps its own network.
        check_start(rival_model, spec, traits)
        self._check_mask(spec)

    def _check_mask(self, spec: PolicySpec) -> None:
        """Refuse weights that need an action mask, if this run has none."""
        if spec["action_mask"] and not self._config.env.action_mask:
            raise StartingWeightsError.of_setting("env.action_mask", True, False)

    def code_named_in(self, spec: PolicySpec) -> list[str]:
        """The `model.id` of another run's policy spec, if it has one."""
        model_id = spec.get("model", {}).get("id")
        return [model_id] if model_id else []

    def try_rule(self, rule: Rule, factory: EnvFactory, problem: Problem | None) -> None:
        """Refuse a user's rule that gives no valid action for a first observation."""
        try_rule(rule, factory, problem)

    def export_example(self) -> str:
        """An ONNX file, or one for torch.export if the extra `onnx` is not installed."""
        return "policy.onnx" if importlib.util.find_spec("onnx") else "policy.pt2"

    def check_export(self, out: Path, adapter: bool) -> None:
        """Refuse any export but to a file that ends in .onnx or .pt2."""
        if adapter:
            raise InputError("only a language model has an adapter; drop --adapter")
        if out.suffix.lower() not in PROGRAM_ENDINGS:
            raise InputError(f"{out} has no known ending; give .onnx, or .pt2 for torch.export")
        if out.is_dir():
            raise InputError(f"{out} is a folder; give the name of a file")
