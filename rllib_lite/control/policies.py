"""Making, loading, playing and exporting a control policy.

The flow's process imports this module too, and should not load torch. So each method imports what
needs torch when it is called.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rllib_lite.agents.base import Player, refuse_policy_name
from rllib_lite.agents.stand_ins import Others, StandIn
from rllib_lite.arguments.placeholders import with_placeholders_of
from rllib_lite.config import Config
from rllib_lite.config.sections.rollout import LONGEST_EPISODE
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.native import make_slots
from rllib_lite.envs.slots import LimitedSlots
from rllib_lite.fast_paths import Method, choose_path
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.records import RunInputs

if TYPE_CHECKING:
    import torch

    from rllib_lite.agents.base import Collector, Evaluator
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.algorithms.backend import Backend
    from rllib_lite.algorithms.trainer import Training
    from rllib_lite.base.peers import Peers
    from rllib_lite.policies.policy import Policy
    from rllib_lite.storage.checkpoints import State
    from rllib_lite.storage.state_files import PolicySpec


class ControlPolicies:
    """The `Policies` of a control run. The protocol in `agents/base.py` explains the arguments."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def warm_up(self, learns: bool) -> None:
        """Load the kernel that this worker is likely to need. The first time, that compiles it."""
        work: Literal["updates", "acting"] = "updates" if learns else "acting"
        choose_path(work, self._config, self._config.model, spaces=None).loaded()

    def new_policy(
        self,
        factory: EnvFactory,
        seed: int,
        start: State | None,
        inputs: RunInputs,
        device: str,
        peers: Peers | None = None,
    ) -> Policy:
        """A run's first policy. With `start`, it has those weights, and keeps their scaling."""
        from rllib_lite.agents.starting_weights import take_weights
        from rllib_lite.control.other_heads import for_head_of
        from rllib_lite.policies.policy import Policy
        from rllib_lite.policies.scaling import Scaling

        scaling = None
        columns = inputs.data.columns
        if start:
            scaling = Scaling(**start.spec["scaling"])
            columns = columns or start.spec["columns"]
        policy = Policy.for_run(self._config, factory.spaces(), seed, scaling, columns)
        if start:
            weights = for_head_of(policy, start)
            take_weights(policy, weights, optional=("model.critic", "dynamics_model"))
        return policy

    def stored_policy(
        self, state: State, device: str = "cpu", peers: Peers | None = None
    ) -> Policy:
        """The policy of a checkpoint, on the CPU. Its form is the same for every `device`."""
        from rllib_lite.policies.policy import Policy

        spec = dict(state.spec)
        if self._config.env.action_mask:
            # A champion from before the job had masks plays with them too. They add no weights.
            spec["action_mask"] = True
        # The checkpoint may name a secret otherwise than the config does now.
        stored_model = {"model": state.spec["model"]}
        configured_model = {"model": self._config.model.model_dump(mode="json")}
        spec |= with_placeholders_of(stored_model, configured_model)
        policy = Policy.from_spec(spec)
        policy.load_state_dict(state.weights)
        return policy

    def playing_policy(self, state: State, device: str, rank: int) -> Policy:
        """The whole stored policy. A control policy always acts on the CPU."""
        return self.stored_policy(state)

    def users_policy(self, state: State, name: str | None) -> Policy:
        """The policy of a checkpoint. It has no name."""
        refuse_policy_name(name)
        return self.stored_policy(state)

    def spec(self, policy: Policy) -> PolicySpec:
        """The JSON from which `Policy.from_spec` builds `policy` again."""
        return policy.spec()

    def backend(self, policy: Policy, device: torch.device, peers: Peers | None = None) -> Backend:
        """The back end that computes updates on `device`: a fast path, or plain torch."""
        from rllib_lite.algorithms.backends import backend_for

        return backend_for(policy, self._config, device)

    def trainer(self, policy: Policy, device: torch.device, peers: Peers) -> Training:
        """The trainer of the configured algorithm, on the back end that suits `device`."""
        from rllib_lite.algorithms.trainer import Trainer

        return Trainer(self._config, policy, self.backend(policy, device, peers), device, peers)

    def evaluator(
        self,
        policy: Policy,
        factory: EnvFactory,
        slots: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
        training_problems: int = 0,
    ) -> Evaluator:
        """What has a `player` play the episodes of an evaluation."""
        from rllib_lite.agents.evaluation import WholeEpisodes

        return WholeEpisodes(self.player(policy, factory, slots, limit, stand_in))

    def player(
        self,
        policy: Policy,
        factory: EnvFactory,
        slots: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
    ) -> Player:
        """A player of whole episodes, with `slots` environments of its own."""
        return self._player(policy, factory, limit, self._config.rollout.envs, slots, stand_in)

    def _player(
        self,
        policy: Policy,
        factory: EnvFactory,
        limit: int | None,
        total_slots: int,
        slots: int,
        stand_in: StandIn | None = None,
    ) -> Player:
        """A player with `slots` environments, of the `total_slots` that all collectors have."""
        from rllib_lite.control.playing.player import ControlPlayer

        env_slots = make_slots(factory, slots, total_slots)
        if limit or not factory.has_time_limit:  # Every episode must end.
            env_slots = LimitedSlots(env_slots, limit or LONGEST_EPISODE)
        method = self._acting_method(policy)
        return ControlPlayer(policy, env_slots, method, factory.success_return, stand_in)

    def collector(
        self, policy: Policy, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        """A collector of a fixed number of steps or of whole groups, as `rollout.mode` says."""
        from rllib_lite.agents.collectors import GroupCollector
        from rllib_lite.control.playing.step_collector import StepCollector

        config = self._config
        if config.rollout.mode == "steps":
            method = self._acting_method(policy)
            return StepCollector(config, policy, factory, rank, problems, method)

        def make_player(slots: int) -> Player:
            return self._player(
                policy, factory, limit=None, total_slots=config.rollout.envs, slots=slots
            )

        return GroupCollector(config, make_player, rank, problems)

    def decoder(self, spec: PolicySpec) -> None:
        """No decoder, since a control policy's actions are not tokens."""
        return None

    def export(
        self, state: State, form: str, draft: Path, name: str | None = None
    ) -> dict[str, object]:
        """Write the policy to `draft` as an .onnx or .pt2 program, and describe its signature."""
        from rllib_lite.control.exporting import export_policy

        policy = self.users_policy(state, name)
        content, description = export_policy(policy, form)
        draft.write_bytes(content)
        return {
            "inputs": description["inputs"],
            "outputs": description["outputs"],
            "columns": policy.columns,
        }

    def film(self, others: Others, factory: EnvFactory, episode: Episode, path: Path) -> None:
        """Play `episode` greedily with the run's own weights, and save it as a GIF at `path`."""
        from rllib_lite.control.video import film

        film(factory, self.stored_policy(others.read(others.own_weights)), episode, path)

    def _acting_method(self, policy: Policy) -> Method:
        return choose_path("acting", self._config, policy.config, policy.spaces).loaded()
