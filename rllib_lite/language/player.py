"""The `Player` of a language model, which plays many text episodes side by side.

Training and evaluation both use it. It also gives a score to the episodes whose reward function or
environment failed.
"""

import math
from collections.abc import Callable, Sequence

import torch

from rllib_lite.agents.base import NextEpisode
from rllib_lite.agents.episodes import Episode
from rllib_lite.config.sections.language import FailedReward
from rllib_lite.data.batch import Batch
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.grading import Grading
from rllib_lite.envs.text.prompts import is_plain_prompts
from rllib_lite.envs.text.response import TrainerState
from rllib_lite.language.batches import as_batch
from rllib_lite.language.engines.rounds import Talking, converse, with_seeds
from rllib_lite.language.play import EnvSlot, Play, PlayedEpisode
from rllib_lite.language.policy import TextGenerator


class TextPlayer:
    """Runs a coroutine for each environment slot. The engine answers all that are waiting at once.

    Args:
        policy: What generates the answers.
        factory: Makes the environments.
        count: The number of environment slots.
        bf16: Whether to generate under autocast to bfloat16.
        trainer_state: Gives what reward functions are told of the run, for a policy version.
        keeps_rendered: Whether batches also hold the text that the model saw.
    """

    def __init__(
        self,
        policy: TextGenerator,
        factory: EnvFactory,
        count: int,
        *,
        bf16: bool,
        trainer_state: Callable[[int], TrainerState],
        keeps_rendered: bool = False,
    ) -> None:
        self.policy = policy
        self._bf16 = bf16
        self._trainer_state = trainer_state
        self._keeps_rendered = keeps_rendered
        self.episodes: list[Episode | None] = [None] * count
        self._env_slots = [EnvSlot(factory, env) for env in factory.make_many(count)]
        env = self._env_slots[0].env.unwrapped
        self._rewards = env.rewards if is_plain_prompts(env, factory) else None
        """The reward functions, if the player calls them itself in place of the environment."""

    def start(self, slot: int, episode: Episode | None) -> None:
        """Give `slot` its next episode, or none. The environment is reset only in `play`."""
        self.episodes[slot] = episode

    def play(
        self,
        next_episode: NextEpisode,
        noise_key: int | None,
        steps: int | None = None,
        policy_version: int = 0,
    ) -> Batch:
        """Play until no slot has an episode, whatever `steps` says.

        `next_episode` refills a slot whose episode has ended. Without `noise_key`, answers are
        greedy.
        """
        chat_setup = self.policy.chat_setup
        grading = Grading(self._rewards, chat_setup.calls) if self._rewards else None
        trainer_state = self._trainer_state(policy_version)
        plays: list[Play] = []

        def episodes_of(index: int) -> Talking[None]:
            episode = self.episodes[index]
            while episode:
                play = Play(chat_setup, self._env_slots[index], episode, trainer_state, grading)
                plays.append(play)
                yield from with_seeds(play.turns(), noise_key, episode.id)
                self.episodes[index] = next_episode(episode)
                # Episodes start in the order of their groups, so a group that no slot has is over.
                if grading and not self._is_playing(episode.group):
                    grading.close_group(episode.group)
                episode = self.episodes[index]

        try:
            with torch.autocast(self.policy.device.type, torch.bfloat16, self._bf16):
                coroutines = [episodes_of(index) for index in range(len(self._env_slots))]
                converse(coroutines, self.policy.engine)
            if grading:
                grading.finish()
        finally:
            chat_setup.calls.cancel()
            self.policy.engine.forget()
        played = [play.outcome() for play in sorted(plays, key=lambda play: play.episode.id)]
        score_failures(played, chat_setup.config.failed_reward)
        return as_batch(played, policy_version, self._keeps_rendered)

    def close(self) -> None:
        """Close the environments."""
        for slot in self._env_slots:
            slot.env.close()

    def _is_playing(self, group: int) -> bool:
        return any(episode and episode.group == group for episode in self.episodes)


def score_failures(played: Sequence[PlayedEpisode], setting: FailedReward) -> None:
    """Give a return to each episode whose reward function or environment failed.

    `setting` is `language.failed_reward`: a number, "exclude" to leave the return NaN, or "lowest"
    for one below the rest of the episode's group. If all of the group failed, all other episodes
    are compared with.
    """
    if setting == "exclude":
        return
    valid_returns: dict[int, list[float]] = {}
    for outcome in played:
        episode = outcome.episode
        if math.isfinite(episode.total):
            valid_returns.setdefault(episode.group, []).append(episode.total)
    all_valid_returns = [value for returns in valid_returns.values() for value in returns]
    is_success_known = any("success" in outcome.info for outcome in played)

    for outcome in played:
        if outcome.error is None:
            continue
        episode = outcome.episode
        others = valid_returns.get(episode.group, all_valid_returns)
        episode.total = _below(others) if setting == "lowest" else float(setting)
        # The last token gets whatever makes the episode's rewards add up to that return.
        sequences = outcome.record.sequences
        earned = sum(reward for sequence in sequences for reward in sequence.rewards.values())
        last = sequences[-1]
        last.rewards[len(last.tokens) - 1] = episode.total - earned
        if is_success_known:
            outcome.info["success"] = 0.0


def _below(returns: Sequence[float]) -> float:
    """A return that is below all of `returns` by a margin on their own scale, and at most 0."""
    if not returns:
        return 0.0
    worst = min(returns)
    margin = max(max(returns) - worst, abs(worst) / 10) or 1.0
    return min(worst - margin, 0.0)
