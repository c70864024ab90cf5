"""Exploration noise: uniform numbers that depend only on a key, the episode and the step.

No generator is involved, so an episode gets the same noise whichever collector plays it, and
whichever episodes are played beside it. `kernels/acting.py` computes the same numbers.
"""

import numpy as np


def uniform_noise(key: int, episode_ids: np.ndarray, steps: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers above 0 and below 1 for each episode, as [episodes, count].

    `key` derives from the run's seed. `steps` says how many steps each episode has taken so far.
    """
    episode_streams = _split_mix(np.array([key], np.uint64), episode_ids)
    step_streams = _split_mix(episode_streams, steps)
    bits = _split_mix(step_streams[:, None], np.arange(count))
    # The top 52 bits fit a float64 exactly, and the half keeps the result from 0 and from 1.
    return ((bits >> np.uint64(12)) + 0.5) / 2.0**52


def standard_normal(uniform: np.ndarray) -> np.ndarray:
    """One standard normal number from each two columns of `uniform`, by the Box-Muller method."""
    radius = np.sqrt(-2 * np.log(uniform[:, 0::2]))
    return radius * np.cos(2 * np.pi * uniform[:, 1::2])


def weighted_choice(weights: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """For each row of `weights`, a column drawn in proportion to them. `uniform` is [rows]."""
    cumulative = np.cumsum(weights, axis=1, dtype=np.float64)
    thresholds = uniform * cumulative[:, -1]
    return (cumulative < thresholds[:, None]).sum(axis=1)


def _split_mix(streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The 64 random bits at a position of each stream, by SplitMix64 (Steele et al., 2014)."""
    state = streams + np.uint64(0x9E3779B97F4A7C15) * (positions + 1).astype(np.uint64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
