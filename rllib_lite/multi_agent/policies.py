"""Making, loading, playing and exporting the policies of several agents.

The flow's process imports this module too, and should not load torch. So each method imports what
needs torch when it is called.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.stand_ins import Others, StandIn
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import MultiAgentConfig
from rllib_lite.control.policies import ControlPolicies
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError, did_you_mean
from rllib_lite.multi_agent.games.trial import try_game
from rllib_lite.multi_agent.roster import listed
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage.records import RunInputs

if TYPE_CHECKING:
    import torch

    from rllib_lite.agents.base import Collector, Evaluator
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.algorithms.trainer import Training
    from rllib_lite.base.peers import Peers
    from rllib_lite.multi_agent.policy_set import Networks, PolicySet
    from rllib_lite.policies.policy import Policy
    from rllib_lite.storage.checkpoints import State
    from rllib_lite.storage.state_files import PolicySpec


class MultiAgentPolicies:
    """The `Policies` of several agents. The protocol in `agents/base.py` explains the arguments."""

    def __init__(self, config: Config, settings: MultiAgentConfig) -> None:
        self._config = config
        self._settings = settings
        self._control = ControlPolicies(config)

    def warm_up(self, learns: bool) -> None:
        """Load the kernel that this worker is likely to need. The first time, that compiles it."""
        self._control.warm_up(learns)

    def new_policy(
        self,
        factory: EnvFactory,
        seed: int,
        start: State | None,
        inputs: RunInputs,
        device: str,
        peers: Peers | None = None,
    ) -> PolicySet:
        """A run's first policies. With `start`, each has the weights that played its agents."""
        from rllib_lite.multi_agent.first_weights import first_policies

        return first_policies(self._config, self._settings, try_game(factory), seed, start)

    def stored_policy(self, state: State, device: str = "cpu", peers: Peers | None = None) -> Any:
        """All networks of a checkpoint, on the CPU."""
        from rllib_lite.multi_agent.policy_set import load_networks

        return load_networks(state)

    def playing_policy(self, state: State, device: str, rank: int) -> Any:
        """All networks of a checkpoint. That of a baseline may be a single agent's."""
        return self.stored_policy(state)

    def users_policy(self, state: State, name: str | None) -> Policy:
        """The trained policy that is called `name`, or the only one."""
        members = {member.name: member for member in self.stored_policy(state).trained}
        if name is None and len(members) == 1:
            (name,) = members
        if name is None:
            first = next(iter(members))
            raise InputError(
                f"this run has trained the policies {listed(list(members))}; name one, as in "
                f"load_policy(run, {first!r}) or export --policy {first}"
            )
        if name not in members:
            raise InputError(
                f"this run has trained no policy {name}.{did_you_mean(name, members)} It has "
                f"{listed(list(members))}"
            )
        return members[name].policy

    def spec(self, policy: PolicySet) -> PolicySpec:
        """The JSON from which `load_networks` builds the set again."""
        return policy.spec()

    def trainer(self, policy: PolicySet, device: torch.device, peers: Peers) -> Training:
        """What updates each policy of the set on its own agents' steps."""
        from rllib_lite.multi_agent.training.trainer import PolicySetTrainer

        return PolicySetTrainer(self._config, policy, device, peers)

    def evaluator(
        self,
        policy: Networks,
        factory: EnvFactory,
        slots: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
        training_problems: int = 0,
    ) -> Evaluator:
        """What scores `policy`, or a `stand_in` for it, in `slots` environments of its own."""
        from rllib_lite.multi_agent.playing.evaluator import GameEvaluator

        scored = stand_in or policy
        return GameEvaluator(self._config, self._settings, scored, factory, slots, limit)

    def collector(
        self, policy: PolicySet, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        """A collector of a fixed number of steps in each of its environments."""
        from rllib_lite.multi_agent.playing.collector import GameCollector

        return GameCollector(self._config, self._settings, policy, factory, rank)

    def decoder(self, spec: PolicySpec) -> None:
        """No decoder, since these actions are not tokens."""
        return None

    def export(
        self, state: State, form: str, draft: Path, name: str | None = None
    ) -> dict[str, object]:
        """Write the policy `name`, or the only one, as that of a single agent is written."""
        from rllib_lite.multi_agent.policy_set import state_of

        return self._control.export(state_of(self.users_policy(state, name)), form, draft)

    def film(self, others: Others, factory: EnvFactory, episode: Episode, path: Path) -> None:
        """Play `episode` greedily on all sides, and save it as a GIF at `path`."""
        from rllib_lite.multi_agent.playing.video import film

        film(self._config, self._settings, others, factory, episode, path)
