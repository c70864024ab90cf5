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
    """A row for each slot."""
    episodes = [episode for episode in player.episodes if episode]
    nothing = player.policy.distribution.blank(0)
    for episode in episodes:
        pieces = episode.actions if episode.length <= MAX_REPLAY_STEPS else []
        episode.actions = [np.concatenate([nothing, *pieces])]
    rows = episode_fields(episodes)
    for leaf, obs in zip(player.policy.tree.leaves, player.slots.obs, strict=True):
        rows[leaf.key("final_obs")] = obs.copy()
    for at, part in enumerate(player.state):  # Older weights made it, so no replay would.
        rows["state", str(at)] = part.copy()
    offsets = offsets_of(torch.tensor([len(episode.actions[0]) for episode in episodes]))
    actions = np.concatenate([episode.actions[0] for episode in episodes])
    return Batch(nest(rows, len(episodes)), nest({("action",): actions}, len(actions)), offsets)


def restore_open_episodes(
    player: ControlPlayer, saved: Batch, numbered: Callable[[int], Episode]
) -> list[int]:
    """Replay each slot's episode, and return the slots that did not end up where they were."""
    names = ("episode_id", "episode_length", "episode_return")
    columns = [saved.rows[name].tolist() for name in names]
    actions = np.split(saved.steps["action"].numpy().copy(), saved.offsets[1:-1].tolist())
    episodes = [
        dataclasses.replace(numbered(number), length=length, total=total, actions=[own])
        for number, length, total, own in zip(*columns, actions, strict=True)
    ]

    # EnvSlots start at different times and arrive together, since a vector form cannot pause one.
    lengths = saved.lengths.numpy()
    longest = int(lengths.max())
    script = player.policy.distribution.blank(longest, len(saved))
    for slot, own in enumerate(actions):
        script[longest - len(own) :, slot] = own
    failed = lengths != saved.rows["episode_length"].numpy()
    totals = np.zeros(len(saved))
    for time in range(longest + 1):
        for slot in np.flatnonzero(lengths == longest - time).tolist():
            player.start(slot, episodes[slot])
        if time < longest:
            live = (lengths >= longest - time) & ~failed
            step = player.policy.distribution.for_env(script[time])
            rewards, terminated, truncated = player.slots.step(step, live)
            totals += rewards.astype(np.float32)
            failed |= terminated | truncated

    for at, part in enumerate(player.state):
        part[:] = saved.rows["state", str(at)].numpy()
    failed |= ~np.isclose(totals, saved.rows["episode_return"].numpy(), rtol=1e-9, atol=1e-9)
    for leaf, obs in zip(player.policy.tree.leaves, player.slots.obs, strict=True):
        differs = obs != saved.rows[leaf.key("final_obs")].numpy()
        failed |= differs.reshape(len(saved), -1).any(1)
    return np.flatnonzero(failed).tolist()
