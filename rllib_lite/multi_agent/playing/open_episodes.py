"""Saving the matches that are open at the end of a batch, and bringing them back.

A match is replayed from its seed and its actions. Only what older weights computed is saved beside
those: recurrent states, and the probability of each step that still awaits its reward.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from rllib_lite.agents.episodes import episode_fields
from rllib_lite.base.spaces import Spaces
from rllib_lite.control.rules import is_legal
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import Key, nest, offsets_of
from rllib_lite.multi_agent.games.base import Turn
from rllib_lite.multi_agent.playing.action_log import ActionLog
from rllib_lite.multi_agent.playing.controllers import Choice, blank_policy, env_actions
from rllib_lite.multi_agent.playing.recording import RecordedMatch
from rllib_lite.policies.policy import Policy


class OpenMatches:
    """Saves and restores the matches of a game whose agents have `spaces`.

    `memory_size` is the length of the largest recurrent state that any agent may have.
    """

    def __init__(self, spaces: Mapping[str, Spaces], memory_size: int) -> None:
        self._agents = list(spaces)
        self._memory_size = memory_size
        self._converters: dict[str, Policy] = {}
        distinct: list[Policy] = []
        for agent, both in spaces.items():
            converter = next((each for each in distinct if each.spaces == both), None)
            if converter is None:
                converter = blank_policy(both)
                distinct.append(converter)
            self._converters[agent] = converter
        self._action_width = max(each.distribution.blank().size for each in distinct)

    def new_log(self) -> ActionLog:
        """The empty log for a match that may have to be saved."""
        return ActionLog(self._action_width)

    def save(self, matches: Sequence[RecordedMatch]) -> Batch:
        """A batch with a row for each of `matches`, whose segments must have been taken."""
        rows = episode_fields([match.episode for match in matches])
        rows[("checksum",)] = np.array([_checksum(match) for match in matches])
        saved = [self._unreplayable_fields(match) for match in matches]
        for key in saved[0]:
            rows[key] = np.stack([fields[key] for fields in saved])
        logs = [match.log.rows() for match in matches]
        offsets = offsets_of(torch.tensor([len(log) for log in logs]))
        actions = np.concatenate(logs)
        return Batch(nest(rows, len(matches)), nest({("action",): actions}, len(actions)), offsets)

    def restore(self, match: RecordedMatch, saved: Batch) -> bool:
        """Replay the one row of `saved` in `match`, which has just begun.

        Returns whether the match has arrived where it was saved.
        """
        row = saved.rows[0]
        actions = iter(saved.steps["action"].numpy().copy())
        for _ in range(int(row["episode_length"])):
            turns = match.game.turns
            choices = list(map(self._choice, turns, actions))
            if match.game.is_over or len(choices) < len(turns):
                return False
            if not all(map(self._is_legal, turns, choices)):
                return False
            match.step(choices)
        if match.game.is_over or _checksum(match) != int(row["checksum"]):
            return False

        match.take_segments()  # They are in earlier batches.
        for index, agent in enumerate(self._agents):
            for step in match.open_steps.get(agent, ()):
                step.choice.log_prob = float(row["waiting_log_prob"][index])
                step.choice.entropy = float(row["waiting_entropy"][index])
                if self._memory_size:
                    step.choice.memory_before = row["waiting_memory"][index].numpy().copy()
            if self._memory_size and row["has_memory"][index]:
                match.memories[agent] = row["memory"][index].numpy().copy()
        return True

    def _unreplayable_fields(self, match: RecordedMatch) -> dict[Key, np.ndarray]:
        """The row fields that no replay would bring back. Each has an entry for every agent."""
        count = len(self._agents)
        log_probs = np.zeros(count)
        entropies = np.zeros(count)
        waiting_memories = np.zeros((count, self._memory_size))
        memories = np.zeros((count, self._memory_size))
        for index, agent in enumerate(self._agents):
            for step in match.open_steps.get(agent, ()):
                log_probs[index] = step.choice.log_prob
                entropies[index] = step.choice.entropy
                _write_into(waiting_memories[index], step.choice.memory_before)
            _write_into(memories[index], match.memories.get(agent))

        fields: dict[Key, np.ndarray] = {
            ("waiting_log_prob",): log_probs,
            ("waiting_entropy",): entropies,
        }
        if self._memory_size:
            fields[("waiting_memory",)] = waiting_memories
            fields[("memory",)] = memories
            fields[("has_memory",)] = np.array([agent in match.memories for agent in self._agents])
        return fields

    def _choice(self, turn: Turn, logged: np.ndarray) -> Choice:
        converter = self._converters[turn.agent]
        shape = converter.distribution.blank().shape
        action = logged[: math.prod(shape)].reshape(shape)
        return Choice(action, env_actions(converter, action[None])[0])

    def _is_legal(self, turn: Turn, choice: Choice) -> bool:
        """Whether a replayed action suits its turn. If not, the episode has gone another way."""
        action_space = self._converters[turn.agent].action_space
        if not action_space.contains(choice.env_action):
            return False
        return turn.mask is None or is_legal(choice.action.astype(int), action_space, turn.mask)


def _write_into(row: np.ndarray, memory: np.ndarray | None) -> None:
    if memory is not None:
        row[: len(memory)] = memory


def _checksum(match: RecordedMatch) -> int:
    """A number that stands for the agents' returns, and for what those that are to act see."""
    digest = hashlib.blake2b(repr(sorted(match.returns.items())).encode(), digest_size=7)
    for turn in match.game.turns:
        digest.update(turn.agent.encode())
        for leaf in turn.obs:
            digest.update(leaf.tobytes())
    return int.from_bytes(digest.digest())
