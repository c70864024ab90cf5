"""Giving each agent of an episode its controller: ours, an opponent's or a fixed policy's."""

import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from rllib_lite.agents.stand_ins import Others, RandomActions, Reference, Rule, StandIn
from rllib_lite.base.import_strings import is_import_string
from rllib_lite.base.spaces import Spaces, space_to_json
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import RANDOM, MultiAgentConfig
from rllib_lite.fast_paths import choose_path
from rllib_lite.multi_agent.playing.controllers import (
    ActorController,
    Controller,
    RuleController,
    blank_policy,
)
from rllib_lite.multi_agent.policy_set import Networks, PolicySet, load_networks, policy_in
from rllib_lite.multi_agent.roster import Roster, Side
from rllib_lite.policies.policy import Policy
from rllib_lite.storage.records import File

PolicyMapping = Callable[[str], Policy | StandIn]
"""Given an agent, it returns the policy or the rule that chooses that agent's actions."""


@dataclass(frozen=True)
class Lineup:
    """Who plays which agent in an episode."""

    controllers: Mapping[str, Controller]
    our_agents: tuple[str, ...]
    """The agents whose returns count, and whose steps are trained on."""
    side: Side | None = None
    """Our side, if an opponent plays the others."""
    opponent: str | None = None
    """What the metrics call the opponent."""


class LineupMaker:
    """Makes the lineups of a collection or an evaluation, and reuses the last one's networks.

    `script_rules` has the functions that cannot be imported here: see `EnvFactory`.
    """

    def __init__(
        self,
        config: Config,
        settings: MultiAgentConfig,
        spaces: Mapping[str, Spaces],
        script_rules: Mapping[str, Callable[..., Any]],
    ) -> None:
        self.roster = Roster.of(settings, spaces)
        self._config = config
        self._spaces = spaces
        self._script_rules = script_rules
        self._kind_of_spaces = {
            agent: json.dumps([space_to_json(space) for space in both])
            for agent, both in spaces.items()
        }
        self._controllers: dict[Hashable, Controller] = {}
        self._earlier_controllers: dict[Hashable, Controller] = {}
        self._networks: dict[File, Networks] = {}
        self._earlier_networks: dict[File, Networks] = {}

    def begin(self, noise_key: int, others: Others) -> None:
        """Start a collection or an evaluation, whose sampled actions derive from `noise_key`."""
        self._noise_key = noise_key
        self._others = others
        self._earlier_controllers = self._controllers
        self._controllers = {}
        self._earlier_networks = self._networks
        self._networks = {}

    def mapping_of(self, player: Networks | StandIn) -> PolicyMapping:
        """The mapping by which some weights, random actions or a rule play every agent."""
        if isinstance(player, RandomActions | Rule):
            return lambda agent: player
        return lambda agent: policy_in(player, agent)

    def mapping_of_reference(self, reference: Reference) -> PolicyMapping:
        """The mapping of weights from the pool, or of an opponent in an evaluation."""
        if reference.stand_in:
            return self.mapping_of(reference.stand_in)
        assert reference.weights
        return self.mapping_of(self._networks_in(reference.weights))

    def mapping_named(self, name: str, setting: str) -> PolicyMapping:
        """The mapping of what `setting` calls `name`: random, a function or another run."""
        if name == RANDOM:
            return self.mapping_of(RandomActions())
        if is_import_string(name):
            return self.mapping_of(Rule(name, self._script_rules.get(name), setting))
        # Always this run's copy, so that a baseline or a champion has the same partners as we do.
        our_networks = self._networks_in(self._others.own_weights)
        assert isinstance(our_networks, PolicySet)
        return lambda agent: our_networks.policy_of(agent, copied_from=name)

    def together(self, our_policies: PolicyMapping, *, is_greedy: bool = False) -> Lineup:
        """The lineup in which `our_policies` plays all agents but those of the fixed policies."""
        agents = self.roster.learning_agents
        controllers = self._fixed_controllers()
        for agent in agents:
            controllers[agent] = self._controller(our_policies(agent), agent, is_greedy)
        return Lineup(controllers, tuple(agents))

    def against(
        self,
        our_policies: PolicyMapping,
        side: Side,
        opponent: str,
        their_policies: PolicyMapping,
        *,
        is_greedy: bool = False,
    ) -> Lineup:
        """The lineup in which `our_policies` plays `side`, and `their_policies` the other sides."""
        controllers = self._fixed_controllers()
        for agent in self.roster.learning_agents:
            if agent in side.agents:
                controllers[agent] = self._controller(our_policies(agent), agent, is_greedy)
            else:
                controllers[agent] = self._controller(their_policies(agent), agent, is_greedy=False)
        return Lineup(controllers, side.agents, side, opponent)

    def _fixed_controllers(self) -> dict[str, Controller]:
        controllers = {}
        for assignment in self.roster.assignments:
            if assignment.fixed:
                mapping = self.mapping_named(
                    assignment.fixed, f"multi_agent.policies.{assignment.name}.fixed"
                )
                for agent in assignment.agents:
                    # Another run's policy acts as `load_policy` gives it to its user.
                    controllers[agent] = self._controller(mapping(agent), agent, is_greedy=True)
        return controllers

    def _networks_in(self, weights: File) -> Networks:
        if weights not in self._networks:
            kept = self._earlier_networks.get(weights)
            self._networks[weights] = kept or load_networks(self._others.read(weights))
        return self._networks[weights]

    def _controller(self, player: Policy | StandIn, agent: str, is_greedy: bool) -> Controller:
        """The one controller through which `player` plays all agents with the spaces of `agent`."""
        is_greedy = is_greedy and isinstance(player, Policy)
        key = (player, self._kind_of_spaces[agent], is_greedy)
        if key not in self._controllers:
            controller = self._earlier_controllers.get(key) or self._new_controller(player, agent)
            controller.begin(None if is_greedy else self._noise_key)
            self._controllers[key] = controller
        return self._controllers[key]

    def _new_controller(self, player: Policy | StandIn, agent: str) -> Controller:
        if isinstance(player, Rule):
            return RuleController(player, self._spaces[agent])
        if isinstance(player, RandomActions):
            return ActorController(blank_policy(self._spaces[agent]), method=None)
        method = choose_path("acting", self._config, player.config, player.spaces).loaded()
        return ActorController(player, method)
