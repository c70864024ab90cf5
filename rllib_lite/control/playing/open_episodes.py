"""Saving the episodes that are open at the end of a batch, and bringing them back.

Environments cannot be pickled in general: Box2D and MuJoCo ones unpickle as new. So an open
episode is its reset seed and its actions, and the last observation proves that a replay worked.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch

from rllib_lite.agents.episodes import Episode, episode_fields
from rllib_lite.control.playing.player import ControlPlayer
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import nest, offsets_of

MAX_REPLAY_STEPS = 100_000
"""Longer episodes are saved without actions, lest every checkpoint grow with an endless one."""


def save_open_episodes(player: ControlPlayer) -> Batch:
    """A batch with a row for each slot: its episode's actions so far, and where those led."""
    episodes = [episode for episode in player.episodes if episode]
    no_actions = player.policy.distribution.blank(0)
    for episode in episodes:
        pieces = episode.actions if episode.length <= MAX_REPLAY_STEPS else []
        episode.actions = [np.concatenate([no_actions, *pieces])]

    rows = episode_fields(episodes)
    for leaf, obs in zip(player.policy.tree.leaves, player.slots.obs, strict=True):
        rows[leaf.key("final_obs")] = obs.copy()
    # Older weights made the recurrent state, so no replay would bring it back.
    for index, part in enumerate(player.state):
        rows["state", str(index)] = part.copy()

    offsets = offsets_of(torch.tensor([len(episode.actions[0]) for episode in episodes]))
    actions = np.concatenate([episode.actions[0] for episode in episodes])
    return Batch(nest(rows, len(episodes)), nest({("action",): actions}, len(actions)), offsets)


def restore_open_episodes(
    player: ControlPlayer, saved: Batch, new_episode: Callable[[int], Episode]
) -> list[int]:
    """Replay each slot's episode, and return the slots that did not end up where they were.

    Args:
        player: The player whose slots are to hold the episodes again.
        saved: What `save_open_episodes` returned.
        new_episode: Gives the episode with an id, as it is before its first step.
    """
    actions_by_slot = np.split(saved.steps["action"].numpy().copy(), saved.offsets[1:-1].tolist())
    ids = saved.rows["episode_id"].tolist()
    lengths = saved.rows["episode_length"].tolist()
    returns = saved.rows["episode_return"].tolist()
    episodes = [
        dataclasses.replace(
            new_episode(ids[slot]), length=lengths[slot], total=returns[slot], actions=[actions]
        )
        for slot, actions in enumerate(actions_by_slot)
    ]

    failed = _replay(player, episodes, actions_by_slot)
    for index, part in enumerate(player.state):
        part[:] = saved.rows["state", str(index)].numpy()
    for leaf, obs in zip(player.policy.tree.leaves, player.slots.obs, strict=True):
        differs = obs != saved.rows[leaf.key("final_obs")].numpy()
        failed |= differs.reshape(len(saved), -1).any(1)
    return np.flatnonzero(failed).tolist()


def _replay(
    player: ControlPlayer, episodes: list[Episode], actions_by_slot: list[np.ndarray]
) -> np.ndarray:
    """Start each slot's episode and take its actions. Returns whether that failed, by slot.

    It fails if the actions were not saved, if the episode ends, or if its return is another one.
    NaN raises, as it does in any step: a retry may then restore the episode after all.
    """
    distribution = player.policy.distribution
    action_counts = np.array([len(actions) for actions in actions_by_slot])
    failed = action_counts != np.array([episode.length for episode in episodes])

    # The slots start at different times and arrive together, since a vector environment cannot
    # pause one of them.
    longest = int(action_counts.max())
    start_times = longest - action_counts
    actions_by_time = distribution.blank(longest, len(episodes))
    for slot, actions in enumerate(actions_by_slot):
        actions_by_time[start_times[slot] :, slot] = actions

    returns = np.zeros(len(episodes))
    for time in range(longest + 1):
        for slot in np.flatnonzero(start_times == time).tolist():
            player.start(slot, episodes[slot])
        if time < longest:
            live = (start_times <= time) & ~failed
            env_actions = distribution.for_env(actions_by_time[time])
            rewards, terminated, truncated = player.slots.step(env_actions, live)
            player.check_finite(live, rewards)
            returns += rewards.astype(np.float32)
            failed |= terminated | truncated

    saved_returns = [episode.total for episode in episodes]
    return failed | ~np.isclose(returns, saved_returns, rtol=1e-9, atol=1e-9)
