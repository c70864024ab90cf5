"""The one loop that plays episodes: in fixed steps, in groups and for evaluation."""

import numpy as np
import torch

from rllib_lite.agents.base import NextEpisode
from rllib_lite.agents.episodes import Episode, row_info
from rllib_lite.agents.stand_ins import StandIn
from rllib_lite.control.playing.acting import Actor, PlainActor, Positions
from rllib_lite.control.playing.rollout_buffer import RolloutBuffer, Segment
from rllib_lite.control.playing.stand_ins import stand_in_actor
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End
from rllib_lite.envs.slots import EnvSlots, episode_name
from rllib_lite.errors import EnvError
from rllib_lite.fast_paths import Method
from rllib_lite.policies.policy import Policy


class ControlPlayer:
    """Steps its slots with one forward pass per step. Open episodes last between calls."""

    def __init__(
        self,
        policy: Policy,
        slots: EnvSlots,
        method: Method,
        success_return: float | None = None,
        stand_in: StandIn | None = None,
    ) -> None:
        """`method` computes the policy. With a `stand_in`, that acts in the policy's place."""
        self.policy, self.slots, count = policy, slots, len(slots.obs[0])
        self.episodes: list[Episode | None] = [None] * count
        self.state = [np.stack([part] * count) for part in self._initial_state()]
        """A recurrent policy's state: for each of its tensors, [slots, ...]."""
        self._success_return = success_return
        self._positions = Positions(np.zeros(count, int), np.zeros(count, int))
        self._actor = self._new_actor(method, stand_in)
        self._buffer = RolloutBuffer(policy, self._actor, count)
        self._state_in: list[list[np.ndarray]] = [[]] * count

    def start(self, slot: int, episode: Episode | None) -> None:
        self.episodes[slot] = episode
        if episode:
            self.slots.reset(slot, episode.seed, episode.problem)

    @torch.no_grad()
    def play(
        self,
        next_episode: NextEpisode,
        noise_key: int | None,
        steps: int | None = None,
        policy_version: int = 0,
    ) -> Batch:
        """Play `steps` steps, or until no slot has an episode. Without a key, act greedily."""
        policy, slots, buffer = self.policy, self.slots, self._buffer
        distribution, count = policy.distribution, len(self.episodes)
        actor, initial = self._actor, self._initial_state()
        actor.begin(noise_key)
        live = np.array([episode is not None for episode in self.episodes])
        for slot in range(count):
            self._open_row(slot, 0, initial)
        starts, rows, time = [0] * count, [], 0
        self._check_finite(live)
        playing = live.any()
        while playing and time != steps:
            buffer.make_room(time)
            buffer.actions[time] = actions = actor.act(slots.obs, time, buffer.notes[time])
            for stored, leaf in zip(buffer.obs, slots.obs, strict=True):
                stored[time] = leaf

            rewards, terminated, truncated = slots.step(distribution.for_env(actions), live)
            buffer.rewards[time] = rewards
            self._check_finite(live, buffer.rewards[time])
            time += 1
            if np.count_nonzero(ended := terminated | truncated):  # Quicker than `any`.
                for slot in ended.nonzero()[0].tolist():
                    end = End.TERMINATED if terminated[slot] else End.TRUNCATED
                    rows.append(self._close_row(slot, starts[slot], time, end))
                    self.start(slot, next_episode(rows[-1].episode))
                    starts[slot], live[slot] = time, self.episodes[slot] is not None
                    self._open_row(slot, time, initial)
                self._check_finite(live)
                playing = live.any()
        for slot in np.flatnonzero(live).tolist():
            if starts[slot] < time:
                rows.append(self._close_row(slot, starts[slot], time, End.CUT))
        rows.sort(key=lambda row: (row.episode.env_index, row.episode.id))
        return buffer.cut(rows, policy_version)

    def close(self) -> None:
        self.slots.close()

    def _new_actor(self, method: Method, stand_in: StandIn | None) -> Actor:
        if stand_in:
            return stand_in_actor(stand_in, self.policy, self._positions, self.episodes)
        if method == Method.KERNELS:
            # Imports Numba, which the plain path does without.
            from rllib_lite.control.playing.compiled_acting import compiled_actor

            return compiled_actor(self.policy, self._positions)
        return PlainActor(self.policy, self._positions, self.state)

    def _initial_state(self) -> list[np.ndarray]:
        return [part.numpy(force=True) for part in self.policy.initial_state()]

    def _open_row(self, slot: int, time: int, initial: list[np.ndarray]) -> None:
        """Here and not in `start`, since the initial state may be learned and so change."""
        if episode := self.episodes[slot]:
            self._positions.episode_ids[slot] = episode.id
            self._positions.start_times[slot] = time - episode.length
        if not initial:
            return
        if not episode or not episode.length:
            for kept, part in zip(self.state, initial, strict=True):
                kept[slot] = part
        self._state_in[slot] = [kept[slot].copy() for kept in self.state]

    def _close_row(self, slot: int, start: int, stop: int, end: End) -> Segment:
        episode, buffer = self.episodes[slot], self._buffer
        assert episode is not None
        episode.length += stop - start
        episode.total += float(buffer.rewards[start:stop, slot].sum(dtype=np.float64))
        info = row_info(self.slots.info(slot), episode, end, self._success_return)
        if end == End.CUT:
            episode.actions.append(buffer.actions[start:stop, slot].copy())
        final_obs = [leaf[slot].copy() for leaf in self.slots.obs]
        return Segment(episode, slot, start, stop, end, final_obs, info, self._state_in[slot])

    def _check_finite(self, live: np.ndarray, rewards: np.ndarray | None = None) -> None:
        for at, values in enumerate((*self.slots.obs, rewards)):
            if values is None or values.dtype.kind != "f":
                continue
            if np.count_nonzero(np.isfinite(values)) == values.size:
                continue
            spoiled = ~np.isfinite(values).reshape(len(live), -1).all(1) & live
            for slot in np.flatnonzero(spoiled):
                episode, leaves = self.episodes[slot], self.policy.tree.leaves
                assert episode is not None
                name = "reward" if values is rewards else ".".join(leaves[at].key("observation"))
                raise EnvError(
                    f"the environment's {name} holds NaN or infinity in episode {episode.id}, "
                    f"with {episode_name(episode.seed, episode.problem)}: "
                    + np.array2string(values[slot], threshold=16)
                )
