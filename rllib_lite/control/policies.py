"""Making, loading, playing and exporting a control policy."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rllib_lite.agents.base import Player
from rllib_lite.agents.stand_ins import StandIn
from rllib_lite.arguments.placeholders import with_placeholders_of
from rllib_lite.config import Config
from rllib_lite.config.sections.rollout import LONGEST_EPISODE
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.native import make_slots
from rllib_lite.envs.slots import LimitedSlots
from rllib_lite.fast_paths import Method, choose_path
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.records import (
    RunInputs,
)

if TYPE_CHECKING:
    import torch

    from rllib_lite.agents.base import Collector
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.algorithms.backend import Backend
    from rllib_lite.policies.policy import Policy
    from rllib_lite.storage.checkpoints import State
    from rllib_lite.storage.state_files import PolicySpec


class ControlPolicies:
    """The `Policies` of a network from observations to actions."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def warm_up(self, learns: bool) -> None:
        choose_path(
            "updates" if learns else "acting", self._config, self._config.model, None
        ).loaded()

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

    def playing_policy(self, state: State, device: str) -> Policy:
        return self.stored_policy(state)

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
        from rllib_lite.control.playing.player import ControlPlayer

        played = make_slots(factory, slots, total_slots)
        if limit or not factory.has_time_limit:
            played = LimitedSlots(played, limit or LONGEST_EPISODE)
        method = self._acting_method(policy)
        return ControlPlayer(policy, played, method, factory.success_return, stand_in)

    def collector(
        self, policy: Policy, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        from rllib_lite.agents.collectors import GroupCollector
        from rllib_lite.control.playing.step_collector import StepCollector

        config = self._config
        if config.rollout.mode == "steps":
            method = self._acting_method(policy)
            return StepCollector(config, policy, factory, rank, problems, method)
        make_player = partial(self._player, policy, factory, None, config.rollout.envs)
        return GroupCollector(config, make_player, rank, problems)

    def decoder(self, spec: PolicySpec) -> None:
        return None

    def export(self, policy: Policy, form: str, draft: Path) -> dict[str, object]:
        from rllib_lite.control.exporting import export_policy

        content, facts = export_policy(policy, form)
        draft.write_bytes(content)
        return {side: facts[side] for side in ("inputs", "outputs")} | {"columns": policy.columns}

    def film(self, state: State, factory: EnvFactory, episode: Episode, path: Path) -> None:
        from rllib_lite.control.video import film

        film(factory, self.stored_policy(state), episode, path)

    def _acting_method(self, policy: Policy) -> Method:
        return choose_path("acting", self._config, policy.config, policy.spaces).loaded()
