"""The one loop that plays a control policy's episodes: in fixed steps, in groups and to evaluate.

At each step an actor chooses an action for every environment slot, the slots step, and the rollout
buffer keeps what happened. At the end, the buffer is cut into trajectory segments: a batch's rows.
"""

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
    """The `Player` of a control policy. Episodes that are still open last from call to call.

    Args:
        policy: The policy that acts, with one forward pass for each step of all slots.
        slots: The environments, each of which plays one episode at a time.
        method: What computes the policy: plain torch, or the compiled kernels.
        success_return: The return from which an episode counts as a success, unless its `info`
            says whether it is one.
        stand_in: Random actions or a user's rule, to act in the policy's place.
    """

    def __init__(
        self,
        policy: Policy,
        slots: EnvSlots,
        method: Method,
        success_return: float | None = None,
        stand_in: StandIn | None = None,
    ) -> None:
        self.policy = policy
        self.slots = slots
        count = len(slots.obs[0])
        self.episodes: list[Episode | None] = [None] * count
        self.state = [np.stack([part] * count) for part in self._initial_state()]
        """A recurrent policy's state: for each of its tensors, [slots, ...]."""
        self._success_return = success_return
        self._positions = Positions(np.zeros(count, int), np.zeros(count, int))
        self._actor = self._new_actor(method, stand_in)
        self._buffer = RolloutBuffer(policy, self._actor, count)
        self._state_in: list[list[np.ndarray]] = [[]] * count
        """For each slot, the recurrent state in which its present segment began."""

    def start(self, slot: int, episode: Episode | None) -> None:
        """Reset `slot` for `episode`. With None, the slot is idle from now on."""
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
        """Play `steps` steps in each slot, or until no slot has an episode.

        Args:
            next_episode: Given an episode that has ended, the one to take its slot, if any.
            noise_key: The key of the exploration noise. Without one, the policy acts greedily.
            steps: The most steps to play. Episodes that are open then go on in the next call.
            policy_version: The version of the weights, which each row of the batch records.
        """
        slots = self.slots
        buffer = self._buffer
        actor = self._actor
        distribution = self.policy.distribution
        initial_state = self._initial_state()
        actor.begin(noise_key)

        live = np.array([episode is not None for episode in self.episodes])
        for slot in range(len(live)):
            self._open_segment(slot, 0, initial_state)
        segment_starts = [0] * len(live)
        segments = []
        self.check_finite(live)

        # This loop runs once for every step, so each call or allocation in it slows collecting.
        time = 0
        is_playing = live.any()
        while is_playing and time != steps:
            buffer.make_room(time)
            actions = actor.act(slots.obs, time, buffer.notes[time])
            buffer.actions[time] = actions
            for stored, leaf in zip(buffer.obs, slots.obs, strict=True):
                stored[time] = leaf

            rewards, terminated, truncated = slots.step(distribution.for_env(actions), live)
            buffer.rewards[time] = rewards
            self.check_finite(live, buffer.rewards[time])
            time += 1

            ended = terminated | truncated
            if np.count_nonzero(ended):  # Quicker than `any`.
                for slot in ended.nonzero()[0].tolist():
                    end = End.TERMINATED if terminated[slot] else End.TRUNCATED
                    segment = self._close_segment(slot, segment_starts[slot], time, end)
                    segments.append(segment)
                    self.start(slot, next_episode(segment.episode))
                    segment_starts[slot] = time
                    live[slot] = self.episodes[slot] is not None
                    self._open_segment(slot, time, initial_state)
                self.check_finite(live)
                is_playing = live.any()

        for slot in np.flatnonzero(live).tolist():
            if segment_starts[slot] < time:
                segments.append(self._close_segment(slot, segment_starts[slot], time, End.CUT))
        segments.sort(key=lambda segment: (segment.episode.env_index, segment.episode.id))
        return buffer.cut(segments, policy_version)

    def close(self) -> None:
        """Close the environments."""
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

    def _open_segment(self, slot: int, time: int, initial_state: list[np.ndarray]) -> None:
        """Begin a trajectory segment in `slot`, at `time`.

        A new episode gets its recurrent state here and not in `start`, since the initial state may
        be learned, and so change between the two.
        """
        episode = self.episodes[slot]
        if episode:
            self._positions.episode_ids[slot] = episode.id
            self._positions.start_times[slot] = time - episode.length
        if not initial_state:
            return
        if not episode or episode.length == 0:
            for part, initial_part in zip(self.state, initial_state, strict=True):
                part[slot] = initial_part
        self._state_in[slot] = [part[slot].copy() for part in self.state]

    def _close_segment(self, slot: int, start: int, stop: int, end: End) -> Segment:
        """End the segment in `slot`, and add its steps to its episode's length and return."""
        buffer = self._buffer
        episode = self.episodes[slot]
        assert episode is not None
        episode.length += stop - start
        episode.total += float(buffer.rewards[start:stop, slot].sum(dtype=np.float64))
        info = row_info(self.slots.info(slot), episode, end, self._success_return)
        if end == End.CUT:
            episode.actions.append(buffer.actions[start:stop, slot].copy())
        final_obs = [leaf[slot].copy() for leaf in self.slots.obs]
        return Segment(episode, slot, start, stop, end, final_obs, info, self._state_in[slot])

    def check_finite(self, live: np.ndarray, rewards: np.ndarray | None = None) -> None:
        """Raise `EnvError` if a `live` slot has NaN or infinity in its observation or reward."""
        for index, values in enumerate((*self.slots.obs, rewards)):
            if values is None or values.dtype.kind != "f":
                continue
            if np.count_nonzero(np.isfinite(values)) == values.size:
                continue
            is_slot_finite = np.isfinite(values).reshape(len(live), -1).all(1)
            bad_slots = np.flatnonzero(live & ~is_slot_finite)
            if not len(bad_slots):
                continue
            slot = bad_slots[0]
            episode = self.episodes[slot]
            assert episode is not None
            if values is rewards:
                name = "reward"
            else:
                name = ".".join(self.policy.tree.leaves[index].key("observation"))
            raise EnvError(
                f"the environment's {name} holds NaN or infinity in episode {episode.id}, "
                f"with {episode_name(episode.seed, episode.problem)}: "
                + np.array2string(values[slot], threshold=16)
            )
