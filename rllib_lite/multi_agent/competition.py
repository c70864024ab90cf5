"""Telling from random play whether the agents of a game compete, and which are on one side."""

import numpy as np

from rllib_lite.multi_agent.games.trial import FEWEST_EPISODES, GameTraits
from rllib_lite.multi_agent.roster import Team

_FEWEST_SHARED_RESULTS = 3
"""How often two teams must have been ahead together, and behind together, to count as allies."""
_OPPOSED = -0.5
"""Two teams compete if the changes of their rewards are correlated more negatively than this."""
_ROUNDING = 1e-6


def are_competing(game: GameTraits, teams: list[Team]) -> bool:
    """Whether `teams` play against each other.

    In a turn-based game they do, unless they share their rewards. In any other, one team's gain
    must be another's loss.
    """
    if len(teams) < 2:
        return False
    rewards = _rewards(game, teams)
    are_shared = all(_are_equal(rewards[:, 0], column) for column in rewards.T)
    if game.is_turn_based:
        return not (are_shared and rewards.any())
    return not are_shared and (_is_constant_sum(game, teams) or _are_opposed(rewards))


def with_allies_joined(game: GameTraits, teams: list[Team]) -> list[list[str]]:
    """The agents of each team, where teams that have always earned the same are one."""
    rewards = _rewards(game, teams)
    middle = (rewards.min(1) + rewards.max(1)) / 2
    leads = rewards - middle[:, None]
    # Two players that have only ever lost have earned the same, but are no allies for that.
    is_proven = np.minimum((leads > 0).sum(0), (leads < 0).sum(0)) >= _FEWEST_SHARED_RESULTS
    agents_by_first: dict[int, list[str]] = {}
    for index, team in enumerate(teams):
        allies = [first for first in agents_by_first if _are_equal(*rewards.T[[first, index]])]
        leader = allies[0] if allies and is_proven[index] else index
        agents_by_first.setdefault(leader, []).extend(team.agents)
    return list(agents_by_first.values())


def _rewards(game: GameTraits, teams: list[Team]) -> np.ndarray:
    """The mean reward of each team's agents, [steps, teams], over all episodes."""
    steps = [rewards for episode in game.episodes for rewards in episode.rewards]
    sums = [[sum(step.get(a, 0.0) for a in team.agents) for team in teams] for step in steps]
    return np.array(sums) / [len(team.agents) for team in teams]


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.allclose(one, other, rtol=_ROUNDING, atol=0)


def _is_constant_sum(game: GameTraits, teams: list[Team]) -> bool:
    """Whether the returns of all agents add up to zero, or to the same in every episode."""
    agents = [agent for team in teams for agent in team.agents]
    returns = np.array([[each.returns.get(a, 0.0) for a in agents] for each in game.episodes])
    rounding = _ROUNDING * np.abs(returns).max()
    sums = returns.sum(1)
    whole_sums = sums[[episode.has_ended for episode in game.episodes]]
    if np.abs(sums).max() <= rounding:
        return bool(returns.any())
    if len(whole_sums) < FEWEST_EPISODES:
        return False
    shares_vary = np.ptp(returns[: len(whole_sums)], axis=0).max() > rounding
    return bool(shares_vary and np.ptp(whole_sums) <= rounding)


def _are_opposed(rewards: np.ndarray) -> bool:
    # Rewards that only drift, each in its own way, would often be correlated by chance.
    changes = np.diff(rewards, axis=0)
    changing = changes[:, changes.std(0) > 0]
    return changing.shape[1] > 1 and bool(np.corrcoef(changing.T).min() < _OPPOSED)
