"""The `Agent` that is a network from observations to actions."""

from __future__ import annotations

import contextlib
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rllib_lite.agents.base import Player, Traits, Transcripts
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.lanes import SeparateLanes
from rllib_lite.envs.pool import PoolLanes
from rllib_lite.errors import InputError
from rllib_lite.problems.table import Problem, ProblemTable
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Metrics, Progress, Tally

if TYPE_CHECKING:
    import torch

    from rllib_lite.agents.collectors import Collector
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.algorithms.backend import Backend
    from rllib_lite.data.batch import Batch
    from rllib_lite.policies.policy import Policy
    from rllib_lite.storage.checkpoints import Blueprint, State

PROGRAM_ENDINGS = (".onnx", ".pt2")


class ControlAgent:
    is_large = False  # A small network steps fastest on one thread of a CPU.
    step_name = "steps"

    def __init__(self, config: Config) -> None:
        self._config = config

    def try_out(self, factory: EnvFactory) -> Traits:
        config, spaces = self._config, factory.spaces()
        if config.env.backend == "envpool":
            PoolLanes(factory, 1)
        if not config.model.id:
            return Traits(spaces[0], is_recurrent=bool(config.model.memory))
        from rllib_lite.agents.control.model_trial import ModelTrial
        from rllib_lite.policies.policy import Policy

        policy = Policy.for_run(config, spaces)
        ModelTrial(policy, config.model.id, policy.has_critic).run()
        return Traits(spaces[0], is_recurrent=bool(policy.initial_state()))

    def try_episode(self, factory: EnvFactory, problem: Problem | None) -> None:
        """A reset and a step. The lanes check what those return."""
        with contextlib.closing(SeparateLanes(factory, 1)) as lanes:
            lanes.action_space.seed(0)
            lanes.reset(0, 0, problem)
            lanes.step(np.array([lanes.action_space.sample()]), np.ones(1, bool))

    def new_policy(self, factory: EnvFactory, seed: int, start: State | None) -> Policy:
        from rllib_lite.agents.starting_weights import take_weights
        from rllib_lite.policies.policy import Policy

        policy = Policy.for_run(self._config, factory.spaces(), seed)
        if start:
            take_weights(policy, start.weights, optional=("model.critic", "dynamics_model"))
        return policy

    def stored_policy(self, state: State) -> Policy:
        from rllib_lite.policies.policy import Policy

        policy = Policy.from_blueprint(state.blueprint)
        policy.load_state_dict(state.weights)
        return policy

    def blueprint(self, policy: Policy) -> Blueprint:
        return policy.blueprint()

    def backend(self, policy: Policy, device: torch.device) -> Backend:
        from rllib_lite.algorithms.backends import fastest_backend

        return fastest_backend(policy, self._config, device)

    def player(self, policy: Policy, factory: EnvFactory, lanes: int) -> Player:
        from rllib_lite.agents.control.player import ControlPlayer

        return ControlPlayer.of(policy, factory, lanes)

    def collector(
        self, policy: Policy, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        from rllib_lite.agents.collectors import GroupCollector
        from rllib_lite.agents.control.step_collector import StepCollector

        if self._config.rollout.mode == "steps":
            return StepCollector(self._config, policy, factory, rank, problems)
        return GroupCollector(self._config, partial(self.player, policy, factory), rank, problems)

    def tally(self, batch: Batch) -> dict[str, float]:
        return {}

    def check(self, tally: Tally) -> None:
        """The player has refused anything unusable at the step where it came."""

    def metrics(self, tally: Tally) -> Metrics:
        return {}

    def review(self, before: Progress, after: Progress, tally: Tally) -> Progress:
        return after

    def transcripts(self, history: History) -> Transcripts:
        return {}

    def check_export(self, out: Path) -> None:
        if out.suffix.lower() not in PROGRAM_ENDINGS:
            raise InputError(f"{out} has no known ending; give .onnx, or .pt2 for torch.export")

    def export(self, policy: Policy, ending: str, draft: Path) -> dict[str, object]:
        from rllib_lite.agents.control.exporting import export_policy

        content, facts = export_policy(policy, ending)
        draft.write_bytes(content)
        return {side: facts[side] for side in ("inputs", "outputs")}

    def film(self, state: State, factory: EnvFactory, episode: Episode, path: Path) -> None:
        from rllib_lite.agents.control.video import film

        film(factory, self.stored_policy(state), episode, path)
