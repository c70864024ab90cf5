"""The `Agent` that is a network from observations to actions."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from rllib_lite.agents.base import PROGRAM_ENDINGS, Player, Sizes, Traits
from rllib_lite.agents.stand_ins import Rule, StandIn
from rllib_lite.arguments.placeholders import with_placeholders_of
from rllib_lite.base.spaces import SpaceTree, count_at_bounds, has_image_shape
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import ModelKind, SamplingSettings
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.config.sections.rollout import LONGEST_EPISODE
from rllib_lite.control.rules import try_rule
from rllib_lite.control.sizes import control_sizes
from rllib_lite.control.starting import check_other_head, check_start, settings_of
from rllib_lite.control.trial import check_head, checked_spaces, trial_episodes
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.native import make_slots
from rllib_lite.envs.pool import PoolSlots
from rllib_lite.envs.slots import CUT_OFF, LimitedSlots
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.problems.table import Problem, ProblemTable
from rllib_lite.storage.records import (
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
    from rllib_lite.policies.policy import Policy
    from rllib_lite.storage.checkpoints import State
    from rllib_lite.storage.state_files import PolicySpec


class ControlAgent:
    is_large = False  # A small network steps fastest on one thread of a CPU.
    has_stand_ins = True
    step_name = "steps"
    examples = None

    def __init__(self, config: Config) -> None:
        self._config = config
        self._has_left_bounds = False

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
        if policy.initial_state() and isinstance(config.algorithm, SamplingSettings):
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

    def warm_up(self, learns: bool) -> None:
        from rllib_lite.algorithms.backends.choice import choose_path

        choose_path("updates" if learns else "acting", self._config, None, "cpu")

    def compute_paths(self, traits: Traits) -> dict[str, ComputePath]:
        import torch

        from rllib_lite.algorithms.backends.choice import choose_path
        from rllib_lite.policies.policy import Policy

        config = self._config
        policy = None
        if traits.observation_space is not None and traits.action_space is not None:
            policy = Policy.for_run(config, (traits.observation_space, traits.action_space))
        device = config.learner.device
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        return {
            "acting": choose_path("acting", config, policy, "cpu"),
            "updates": choose_path("updates", config, policy, device),
        }

    def _acting_path(self, policy: Policy) -> ComputePath:
        from rllib_lite.algorithms.backends.choice import choose_path

        return choose_path("acting", self._config, policy, "cpu")

    def memory(self) -> Sizes:
        return {}

    def digests(self) -> dict[str, str]:
        return {}

    def playing_policy(self, state: State, device: str) -> Policy:
        return self.stored_policy(state)

    def new_policy(
        self, factory: EnvFactory, seed: int, start: State | None, inputs: RunInputs, device: str
    ) -> Policy:
        from rllib_lite.agents.starting_weights import take_weights
        from rllib_lite.control.other_heads import for_head_of
        from rllib_lite.policies.policy import Policy
        from rllib_lite.policies.scaling import Scaling

        scaling = Scaling(**start.spec["scaling"]) if start else None
        columns = inputs.data.columns or (start.spec["columns"] if start else {})
        policy = Policy.for_run(self._config, factory.spaces(), seed, scaling, columns)
        if start:
            weights = for_head_of(policy, start)
            take_weights(policy, weights, optional=("model.critic", "dynamics_model"))
        return policy

    def stored_policy(self, state: State, device: str = "cpu") -> Policy:
        from rllib_lite.policies.policy import Policy

        # A champion from before the job had masks plays with them too. They add no weights.
        masked = {"action_mask": True} if self._config.env.action_mask else {}
        # The checkpoint may name a secret otherwise than the config does now.
        stored = {"model": state.spec["model"]}
        model = with_placeholders_of(stored, {"model": self._config.model.model_dump(mode="json")})
        policy = Policy.from_spec(state.spec | masked | model)
        policy.load_state_dict(state.weights)
        return policy

    def spec(self, policy: Policy) -> PolicySpec:
        return policy.spec()

    def backend(self, policy: Policy, device: torch.device) -> Backend:
        from rllib_lite.algorithms.backends import backend_for

        return backend_for(policy, self._config, device)

    def player(
        self,
        policy: Policy,
        factory: EnvFactory,
        slots: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
    ) -> Player:
        return self._player(policy, factory, limit, slots, slots, stand_in)

    def _player(
        self,
        policy: Policy,
        factory: EnvFactory,
        limit: int | None,
        total_slots: int,
        slots: int,
        stand_in: StandIn | None = None,
    ) -> Player:
        from rllib_lite.control.player import ControlPlayer

        played = make_slots(factory, slots, total_slots)
        if limit or not factory.has_time_limit:
            played = LimitedSlots(played, limit or LONGEST_EPISODE)
        method = self._acting_path(policy).method
        return ControlPlayer(policy, played, method, factory.success_return, stand_in)

    def collector(
        self, policy: Policy, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        from rllib_lite.agents.collectors import GroupCollector
        from rllib_lite.control.step_collector import StepCollector

        config = self._config
        if config.rollout.mode == "steps":
            method = self._acting_path(policy).method
            return StepCollector(config, policy, factory, rank, problems, method)
        make_player = partial(self._player, policy, factory, None, config.rollout.envs)
        return GroupCollector(config, make_player, rank, problems)

    def tally(self, policy: Policy, batch: Batch) -> dict[str, float]:
        entries = 0
        at_bounds = 0
        for leaf in policy.action_tree.leaves:
            if isinstance(leaf.space, Box):
                actions = batch.steps[leaf.key("action")].numpy()
                entries += actions.size
                at_bounds += count_at_bounds(actions, leaf.space)
        return {"continuous_entries": entries, "entries_at_bounds": at_bounds}

    def notices(self, policy: Policy, batch: Batch) -> Notices:
        notices = {}
        path = self._acting_path(policy)
        if path.is_fallback:
            notices["numba"] = f"{path.reason}, so the run is slower without it."
        if (cut_off := batch.rows.get(("info", CUT_OFF), None)) is not None:
            notices["cut off"] = (
                f"{int(cut_off.nansum())} of a collector's {len(batch)} episodes had not ended "
                f"after {LONGEST_EPISODE:,} steps, and were cut off there. env.max_episode_steps "
                "decides that."
            )
        for leaf in () if self._has_left_bounds else policy.tree.leaves:
            values = batch.steps[leaf.key("obs")].numpy()
            # By the extremes, since comparing every pixel would take thrice the batch's memory.
            values = np.stack([values.min(0), values.max(0)]) if values.ndim > 2 else values
            if not leaf.is_choice and (outside := leaf.outside(values)).any():
                self._has_left_bounds = True
                notices["bounds"] = (
                    f"The environment's {leaf.name} holds {values[outside][0]:.6g}, beyond the "
                    f"bounds of {leaf.space}. Such values are used as they are."
                )
        return notices

    def check(self, tally: RolloutStatistics, notices: Notices) -> None:
        """The player has refused anything unusable at the step where it came."""

    def metrics(self, tally: RolloutStatistics) -> Metrics:
        if not tally.continuous_entries:
            return {}
        return {"at_bounds_share": tally.entries_at_bounds / tally.continuous_entries}

    def review(
        self, before: Progress, after: Progress, tally: RolloutStatistics, trained: Trained
    ) -> Progress:
        return after

    def decoder(self, spec: PolicySpec) -> None:
        return None

    def check_export(self, out: Path, adapter: bool) -> None:
        if adapter:
            raise InputError("only a language model has an adapter; drop --adapter")
        if out.suffix.lower() not in PROGRAM_ENDINGS:
            raise InputError(f"{out} has no known ending; give .onnx, or .pt2 for torch.export")
        if out.is_dir():
            raise InputError(f"{out} is a folder; give the name of a file")

    def export(self, policy: Policy, form: str, draft: Path) -> dict[str, object]:
        from rllib_lite.control.exporting import export_policy

        content, facts = export_policy(policy, form)
        draft.write_bytes(content)
        return {side: facts[side] for side in ("inputs", "outputs")} | {"columns": policy.columns}

    def film(self, state: State, factory: EnvFactory, episode: Episode, path: Path) -> None:
        from rllib_lite.control.video import film

        film(factory, self.stored_policy(state), episode, path)
