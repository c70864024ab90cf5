"""Telling from random play whether the agents of a game compete, and which are on one side."""

import math
from statistics import NormalDist, fmean

import numpy as np

from rllib_lite.multi_agent.games.trial import FEWEST_EPISODES, GameTraits, RandomEpisode
from rllib_lite.multi_agent.roster import Side

_FEWEST_SHARED_RESULTS = 3
"""How often two sides must have been ahead together, and behind together, to count as partners."""
_OPPOSED = -0.5
"""Two sides compete if the changes of their rewards are correlated more negatively than this."""
_BY_CHANCE = 0.01
"""How likely it may be that some two sides seem opposed, where none affects another."""
_ROUNDING = 1e-6


def are_competing(game: GameTraits, sides: list[Side]) -> bool:
    """Whether `sides` play against each other.

    In a turn-based game they do, unless they share their rewards. In any other, one side's gain
    must be another's loss.
    """
    if len(sides) < 2:
        return False
    are_shared = all(_are_shared(episode, sides) for episode in game.episodes)
    if game.is_turn_based:
        return not (are_shared and game.has_rewards)
    return not are_shared and (_is_constant_sum(game, sides) or _are_opposed(game, sides))


def with_partners_joined(game: GameTraits, sides: list[Side]) -> list[list[str]]:
    """The agents of each side, where sides that have always earned the same are one."""
    rewards = np.concatenate([_rewards(episode, sides) for episode in game.episodes])
    middle = (rewards.min(1) + rewards.max(1)) / 2
    joined: list[tuple[np.ndarray, list[str]]] = []
    for side, side_rewards in zip(sides, rewards.T, strict=True):
        times_ahead = np.count_nonzero(side_rewards > middle)
        times_behind = np.count_nonzero(side_rewards < middle)
        partners = [
            agents for group_rewards, agents in joined if _are_equal(group_rewards, side_rewards)
        ]
        # Two players that have only ever lost have earned the same, but are no partners for that.
        if partners and min(times_ahead, times_behind) >= _FEWEST_SHARED_RESULTS:
            partners[0].extend(side.agents)
        else:
            joined.append((side_rewards, list(side.agents)))
    return [agents for _, agents in joined]


def _rewards(episode: RandomEpisode, sides: list[Side]) -> np.ndarray:
    """The mean reward of each side's agents, [steps, sides]."""
    return np.array(
        [
            [fmean(step.get(agent, 0.0) for agent in side.agents) for side in sides]
            for step in episode.rewards
        ]
    )


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.allclose(one, other, rtol=_ROUNDING, atol=0)


def _are_shared(episode: RandomEpisode, sides: list[Side]) -> bool:
    """Whether each step has paid all sides alike, not counting agents that were out of the game."""
    for step in episode.rewards:
        by_side = [[step[agent] for agent in side.agents if agent in step] for side in sides]
        means = [fmean(rewards) for rewards in by_side if rewards]
        if not all(math.isclose(mean, means[0], rel_tol=_ROUNDING) for mean in means):
            return False
    return True


def _is_constant_sum(game: GameTraits, sides: list[Side]) -> bool:
    """Whether the returns of all agents add up to zero, or to the same in every whole episode."""
    agents = [agent for side in sides for agent in side.agents]
    returns = np.array([[each.returns.get(a, 0.0) for a in agents] for each in game.episodes])
    rounding = _ROUNDING * np.abs(returns).max()
    if np.abs(returns.sum(1)).max() <= rounding:
        return bool(returns.any())
    whole_returns = returns[[episode.has_ended for episode in game.episodes]]
    if len(whole_returns) < FEWEST_EPISODES:
        return False
    shares_vary = np.ptp(whole_returns, axis=0).max() > rounding
    return bool(shares_vary and np.ptp(whole_returns.sum(1)) <= rounding)


def _are_opposed(game: GameTraits, sides: list[Side]) -> bool:
    """Whether some side's rewards go down when another's go up, more surely than by chance."""
    by_episode = [_rewards(episode, sides) for episode in game.episodes]
    # Rewards that only drift would often be correlated by chance, and so would the jumps at resets.
    changes = np.concatenate([np.diff(rewards, axis=0) for rewards in by_episode])
    if not len(changes):  # Each episode has a single step.
        changes = np.concatenate(by_episode)
    changes = changes[:, changes.std(0) > 0]
    samples = np.count_nonzero(changes.any(1))
    pairs = math.comb(changes.shape[1], 2)
    # Fisher's transformation, atanh, makes a correlation normal, with a variance of 1 / precision.
    precision = samples - 3
    if not pairs or precision <= 0:
        return False
    # The more pairs there are, the lower the lowest correlation is by chance.
    by_chance = math.tanh(NormalDist().inv_cdf(_BY_CHANCE / pairs) / math.sqrt(precision))
    return bool(np.corrcoef(changes.T).min() < min(_OPPOSED, by_chance))
