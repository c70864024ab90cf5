"""The checks of a run of several agents that come before any worker starts.

They run in the flow's process, and import torch only to try a user's own model or function.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_lite.agents.base import Sizes, Traits, TrialEpisode
from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.import_strings import is_import_string
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import MultiAgentConfig, names_a_run
from rllib_lite.control.checks import ControlChecks
from rllib_lite.control.sizes import batch_sizes, network_sizes
from rllib_lite.control.starting import check_other_head, check_same_meaning, inherited_settings
from rllib_lite.control.trial import check_observations
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.fast_paths import ComputePath, Method
from rllib_lite.multi_agent import other_runs
from rllib_lite.multi_agent.defaults import game_defaults, how_it_is_played
from rllib_lite.multi_agent.games import open_game
from rllib_lite.multi_agent.games.trial import (
    GameTraits,
    check_same_agents,
    trial_episodes,
    try_game,
)
from rllib_lite.multi_agent.roster import Assignment, Roster
from rllib_lite.multi_agent.rules import try_rule
from rllib_lite.problems.table import Problem, ProblemTable

if TYPE_CHECKING:
    from rllib_lite.storage.state_files import PolicySpec

_log = logging.getLogger(__name__)


class MultiAgentChecks:
    """The `Checks` of several agents. The protocol in `agents/base.py` explains the arguments.

    `traits` are those of the game, or plain empty ones if its trial has failed.
    """

    has_stand_ins = True

    def __init__(self, config: Config, settings: MultiAgentConfig) -> None:
        self._config = config
        self._settings = settings
        self._control = ControlChecks(config)

    def look_at(self, factory: EnvFactory) -> Traits:
        """The traits of the game."""
        return try_game(factory)

    def try_out(self, factory: EnvFactory) -> Traits:
        """Refuse a game that breaks its contract, and settings or players that do not suit it."""
        game = try_game(factory)
        roster = Roster.of(self._settings, game.spaces)
        if factory.for_evaluation:
            with contextlib.closing(open_game(factory.for_evaluation)) as evaluation_game:
                check_same_agents(game.spaces, evaluation_game.spaces)
                for agent, spaces in game.spaces.items():
                    check_same_meaning(spaces, evaluation_game.spaces[agent])
        for assignment in roster.trained:
            self._try_policy(assignment, game)
        other_runs.check_named_runs(self._settings, roster, game)
        for assignment in roster.assignments:
            if assignment.fixed and is_import_string(assignment.fixed):
                rule = Rule.named(assignment.fixed, f"multi_agent.policies.{assignment.name}.fixed")
                try_rule(rule, assignment.agents, factory)
        for opponent in filter(is_import_string, self._settings.opponents):
            rule = Rule.named(opponent, "multi_agent.opponents")
            try_rule(rule, roster.learning_agents, factory)
        return game

    def _try_policy(self, assignment: Assignment, game: GameTraits) -> None:
        config = self._config
        spaces = game.spaces[assignment.agents[0]]
        check_observations(spaces[0], config.model)
        if config.model.id:
            from rllib_lite.control.model_trial import ModelTrial  # Imports torch.
            from rllib_lite.policies.policy import Policy

            has_critic = self._settings.critic == "own"
            is_masked = assignment.agents[0] in game.masked
            policy = Policy.for_run(config, spaces, critic=has_critic, is_masked=is_masked)
            ModelTrial(policy, config.model.id).run()

    def trial_episodes(
        self, factory: EnvFactory, problems: ProblemTable | None
    ) -> Generator[TrialEpisode, None, None]:
        """Play a few random steps from the same reset again and again, and yield what they show."""
        return trial_episodes(factory)

    def sizes(self, traits: Traits) -> Sizes:
        """The least memory that the networks and a batch take."""
        if not isinstance(traits, GameTraits):
            return {}
        config = self._config
        policies = self._traits_by_policy(traits)
        sizes: Counter[str] = Counter()
        for policy in policies:
            sizes.update(network_sizes(config, policy))
        for cause, size in batch_sizes(config, policies[0]).items():
            if self._settings.critic == "central":
                size += config.rollout.envs * config.rollout.steps * traits.global_state_size
            sizes[cause] = int(size * traits.turns_per_step)
        return dict(sizes)

    def memory(self) -> None:
        """No estimate, since `sizes` already covers these policies."""
        return None

    def compute_paths(self, traits: Traits) -> dict[str, ComputePath]:
        """The paths of the policies. Where they differ, that of one on the plain path."""
        paths: dict[str, ComputePath] = {}
        for policy in self._traits_by_policy(traits):
            for work, path in self._control.compute_paths(policy).items():
                if work not in paths or path.method == Method.PLAIN:
                    paths[work] = path
        return paths

    def plays_alike_on_any_collectors(self, traits: Traits) -> bool:
        """Only with the kernels. Other runs' networks may not be of the kind that they take."""
        fixed = [name for names in self._settings.fixed_players.values() for name in names]
        if any(map(names_a_run, fixed)):
            return False
        policies = self._traits_by_policy(traits)
        return all(map(self._control.plays_alike_on_any_collectors, policies))

    def digests(self) -> dict[str, str]:
        """The digests of the other runs whose weights are fixed policies or opponents."""
        return other_runs.named_run_digests(self._settings)

    def defaults(self, traits: Traits) -> dict[str, Any]:
        """By dotted key, the defaults that suit the networks and, if it is known, the game."""
        defaults = self._control.defaults(self._traits_by_policy(traits)[0])
        if not isinstance(traits, GameTraits):
            return defaults
        of_game = game_defaults(self._config, self._settings, traits)
        has_sides = len(Roster.of(self._settings, traits.spaces).sides) > 1
        is_guessed = {"multi_agent.opponents", "multi_agent.teams"} <= set(self._config.unset())
        if has_sides and is_guessed:
            _say_once(how_it_is_played(self._settings, traits, of_game))
        # A CNN or a user's model has cautious settings of PPO, which stay.
        return of_game | defaults

    def starting_settings(self, spec: PolicySpec) -> dict[str, Any]:
        """The settings of `model` that a run inherits from the weights that it starts from."""
        return inherited_settings(self._config, other_runs.trained_specs(spec)[0])

    def check_start(self, spec: PolicySpec, traits: Traits) -> None:
        """Refuse to start from weights that have no suitable network for some learning agent."""
        if isinstance(traits, GameTraits):
            agents = Roster.of(self._settings, traits.spaces).learning_agents
            other_runs.check_can_play(spec, agents, traits, self._config.model)
            for policy_spec in other_runs.trained_specs(spec):
                check_other_head(self._config, policy_spec)

    def playing_settings(self) -> dict[str, Any]:
        """The fixed policies and the teams, which decide whom given weights meet."""
        return self._settings.model_dump(mode="json", include={"policies", "teams"})

    def check_rival(self, spec: PolicySpec, traits: Traits) -> None:
        """Refuse another run's weights that cannot play all learning agents."""
        if isinstance(traits, GameTraits):
            agents = Roster.of(self._settings, traits.spaces).learning_agents
            other_runs.check_can_play(spec, agents, traits)

    def code_named_in(self, spec: PolicySpec) -> list[str]:
        """The `model.id` of the policies in another run's spec, where they have one."""
        specs = other_runs.trained_specs(spec)
        return [name for each in specs for name in self._control.code_named_in(each)]

    def try_rule(self, rule: Rule, factory: EnvFactory, problem: Problem | None) -> None:
        """Refuse a user's rule that gives no valid action for the first turns of some agent."""
        with contextlib.closing(open_game(factory)) as game:
            agents = Roster.of(self._settings, game.spaces).learning_agents
        try_rule(rule, agents, factory)

    def export_example(self) -> str:
        """As for a single agent."""
        return self._control.export_example()

    def check_export(self, out: Path, adapter: bool) -> None:
        """Refuse any export but to a file that ends in .onnx or .pt2."""
        self._control.check_export(out, adapter)

    def _traits_by_policy(self, traits: Traits) -> list[Traits]:
        """The spaces of each policy that learns, as the traits of a single agent."""
        if not isinstance(traits, GameTraits):
            return [Traits()]
        assignments = Roster.of(self._settings, traits.spaces).trained
        return [Traits(*traits.spaces[assignment.agents[0]]) for assignment in assignments]


@functools.cache
def _say_once(sentence: str) -> None:
    """Warn of a guess that decides what is learned, but not again for each run of a sweep."""
    _log.warning("%s", sentence)
