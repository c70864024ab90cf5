"""The defaults of a run of several agents, which follow from random play of its game.

docs/multi-agent.md lists them.
"""

from typing import Any

from rllib_lite.base.spaces import is_maskable
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import CURRENT, POOL, MultiAgentConfig
from rllib_lite.multi_agent.competition import are_competing, with_partners_joined
from rllib_lite.multi_agent.games.trial import GameTraits
from rllib_lite.multi_agent.roster import Roster, listed

_AGENTS_AT_ONCE = 64
"""About how many turns one step of all environments has."""
_FEWEST_ENVS = 4
_LARGEST_STATE = 4096
"""The most numbers in a global state that a default run stores with every step of every agent."""
_SHORT_EPISODE = 50
"""An episode counts as short if an agent has at most this many turns in it."""
_SELF_PLAY_ENTROPY = 0.3
"""With less, a policy forgets the answers to moves that it would not make itself."""


def game_defaults(config: Config, settings: MultiAgentConfig, game: GameTraits) -> dict[str, Any]:
    """By dotted key, the defaults that suit `game`."""
    roster = Roster.of(settings, game.spaces)
    is_competitive = _is_competitive(config, settings, game, roster)
    turns_per_agent = game.episode_steps * game.turns_per_step / len(game.spaces)
    is_short = turns_per_agent <= _SHORT_EPISODE
    defaults: dict[str, Any] = {
        "iterations": 150,
        "rollout.envs": max(round(_AGENTS_AT_ONCE / game.turns_per_step), _FEWEST_ENVS),
        "rollout.steps": 64,
        "algorithm.minibatch_size": 512,
        "algorithm.epochs": 8,
        "algorithm.gamma": 0.95 if is_short else 0.99,
        "evaluation.episodes": 50 if is_short else 10,
        "multi_agent.opponents": [CURRENT, POOL] if is_competitive else [],
    }
    # For a Box, an entropy bonus would only drive the standard deviation up without end.
    are_discrete = all(is_maskable(game.spaces[agent][1]) for agent in roster.learning_agents)
    if are_discrete:
        defaults["algorithm.entropy_coef"] = _SELF_PLAY_ENTROPY if is_competitive else 0.01
    if is_competitive:
        defaults["algorithm.entropy_schedule"] = "linear"
        sides = with_partners_joined(game, roster.sides)
        if 1 < len(sides) < len(roster.sides):
            defaults["multi_agent.teams"] = sides
    elif len(game.spaces) > 1 and game.global_state_size <= _LARGEST_STATE:
        defaults["multi_agent.critic"] = "central"
    return defaults


def how_it_is_played(settings: MultiAgentConfig, game: GameTraits, defaults: dict[str, Any]) -> str:
    """A sentence for the user on whether `defaults` make the game a competition, and of whom."""
    roster = Roster.of(settings, game.spaces)
    names = [assignment.name for assignment in roster.trained]
    policies = f" It trains the policies {listed(names)}." if len(names) > 1 else ""
    if not defaults["multi_agent.opponents"]:
        return (
            "Going by random play, the agents are one team. If they compete, set "
            f"multi_agent.opponents=[current,pool].{policies}"
        )
    agents_by_side = defaults.get("multi_agent.teams") or [side.agents for side in roster.sides]
    sides = listed([f"[{listed(agents)}]" for agents in agents_by_side])
    doubt = "" if game.has_rewards else " That is a guess, since random play has earned no reward."
    return (
        f"This game is taken for self-play, with the sides {sides}.{doubt} If that is wrong, give "
        f"multi_agent.teams, or multi_agent.opponents=none for one team.{policies}"
    )


def _is_competitive(
    config: Config, settings: MultiAgentConfig, game: GameTraits, roster: Roster
) -> bool:
    unset = config.unset()
    if "multi_agent.opponents" not in unset:
        return bool(settings.opponents)
    has_named_teams = bool(settings.teams) and "multi_agent.teams" not in unset
    return len(roster.sides) > 1 and (has_named_teams or are_competing(game, roster.sides))
