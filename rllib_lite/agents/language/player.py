"""Playing text environments with a language model."""

import contextlib
import json
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rllib_lite.agents.base import NextEpisode
from rllib_lite.agents.episodes import Episode, episode_fields, info_fields, row_info
from rllib_lite.agents.language.dialogue import ContextFull, Dialogue
from rllib_lite.agents.language.engine import Answer, Request
from rllib_lite.agents.language.policy import LanguagePolicy
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key, nest, offsets_of
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import EnvError
from rllib_lite.seeds import derive_seed

_UNREADABLE = "That answer could not be read.\n"


@dataclass(frozen=True)
class PlayedEpisode:
    episode: Episode
    dialogue: Dialogue
    end: End
    stop_reason: str
    info: dict[str, float]


Playing = Generator[Request, Answer, PlayedEpisode]


class TextPlayer:
    """Each episode is a coroutine, and the engine answers all that are waiting at once."""

    def __init__(self, policy: LanguagePolicy, factory: EnvFactory, count: int, bf16: bool) -> None:
        self.policy, self._bf16, self._success_return = policy, bf16, factory.success_return
        self.episodes: list[Episode | None] = [None] * count
        self._envs = factory.make_many(count)

    def start(self, lane: int, episode: Episode | None) -> None:
        self.episodes[lane] = episode

    def play(
        self,
        next_episode: NextEpisode,
        rng: np.random.Generator | None,
        steps: int | None = None,
        policy_version: int = 0,
    ) -> Batch:
        """Play until no lane has an episode, whatever `steps` says. Without `rng`, act greedily."""
        engine, played = self.policy.engine, list[PlayedEpisode]()
        lanes = [self._lane(at, next_episode, rng, played) for at in range(len(self._envs))]
        answers: list[Any] = [None] * len(lanes)
        try:
            while True:
                waiting = {}
                for lane, answer in zip(lanes, answers, strict=True):
                    with contextlib.suppress(StopIteration):
                        waiting[lane] = lane.send(answer)
                if not (lanes := list(waiting)):
                    return _as_batch(sorted(played, key=lambda one: one.episode.id), policy_version)
                with torch.autocast(self.policy.network.device.type, torch.bfloat16, self._bf16):
                    answers = engine.generate(list(waiting.values()))
        finally:
            engine.forget()

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _lane(
        self,
        lane: int,
        next_episode: NextEpisode,
        rng: np.random.Generator | None,
        played: list[PlayedEpisode],
    ) -> Generator[Request, Answer, None]:
        while episode := self.episodes[lane]:
            played.append((yield from self._episode(self._envs[lane], episode, rng)))
            self.episodes[lane] = next_episode(episode)

    def _episode(self, env: Any, episode: Episode, rng: np.random.Generator | None) -> Playing:
        config = self.policy.config
        # The difference tells a group's members apart, and is 0 in an evaluation.
        noise_seed = derive_seed(episode.seed, "luck", episode.id - episode.group)
        session = Session(env, episode.seed, episode.problem, noise_seed)
        dialogue = self.policy.dialogue(rng, session.instructions)
        reason, unreadable, obs = None, 0, session.obs
        while reason is None:
            try:
                actions = yield from dialogue.turn(obs, session.legal)
            except ContextFull:
                reason = "context"
                break
            reward, readable = _take(session, actions)
            reward -= 0 if readable else config.unreadable_penalty
            unreadable += not readable
            obs = session.obs if actions else _UNREADABLE + session.obs
            episode.length, episode.total = episode.length + 1, episode.total + reward
            if not abs(reward) <= np.finfo(np.float32).max:
                reason, episode.total = self._exclude(episode, session), math.nan
                break
            dialogue.stretches[-1].rewards[len(dialogue.stretches[-1].tokens) - 1] = reward
            if session.terminated or session.truncated:
                reason = "environment"
            elif episode.length == config.max_turns:
                reason = "turns"
        if not episode.length:  # It was never answered, so it has no score.
            episode.total = math.nan
        end = End.TERMINATED if session.terminated else End.TRUNCATED
        info = row_info(session.info, episode, end, self._success_return)
        info |= {"unreadable": unreadable, "answer_tokens": dialogue.answer_tokens}
        return PlayedEpisode(episode, dialogue, end, reason, info)

    def _exclude(self, episode: Episode, session: Session) -> str:
        if self.policy.config.invalid_reward == "exclude":
            return "invalid_reward"
        raise EnvError(
            f"the reward is None, NaN or infinite in episode {episode.id}, with {session.name}. "
            "Return a number, or set language.invalid_reward=exclude"
        )


def _take(session: Session, actions: list[str]) -> tuple[float, bool]:
    """Step until the actions or the episode end, or an action is no longer legal."""
    total = 0.0
    for action in actions:
        if (
            session.terminated
            or session.truncated
            or (session.legal and action not in session.legal)
        ):
            break
        total += session.step(action)
        if session.info.get("unreadable"):
            return total, False
    return total, bool(actions)


def _as_batch(played: list[PlayedEpisode], policy_version: int) -> Batch:
    """A row for each stretch. The last of an episode carries its outcome and its transcript."""
    rows = [(one, stretch) for one in played for stretch in one.dialogue.stretches]
    stretches = [stretch for _, stretch in rows]
    last = [one if stretch is one.dialogue.stretches[-1] else None for one, stretch in rows]
    offsets = offsets_of(torch.tensor([len(stretch.tokens) for stretch in stretches]))
    rewards = np.zeros(int(offsets[-1]), np.float32)
    for start, stretch in zip(offsets.tolist(), stretches, strict=False):
        rewards[[start + at for at in stretch.rewards]] = list(stretch.rewards.values())

    def joined(name: str, dtype: type) -> np.ndarray:
        return np.array([value for one in stretches for value in getattr(one, name)], dtype)

    steps: dict[Key, Any] = {
        ("action",): joined("tokens", np.int32),
        ("reward",): rewards,
        ("log_prob",): joined("log_probs", np.float32),
        ("entropy",): joined("entropies", np.float32),
        ("loss_mask",): joined("sampled", bool),
    }
    fields: dict[Key, Any] = {
        **episode_fields([one.episode for one, _ in rows]),
        ("policy_version",): np.full(len(rows), policy_version),
        ("end",): np.array([one.end if one else End.CUT for one in last], np.int8),
        **info_fields([{k: float(v) for k, v in one.info.items()} if one else {} for one in last]),
    }
    text = {
        "problem_id": [one.episode.problem and one.episode.problem.id for one, _ in rows],
        "transcript": [one and json.dumps(one.dialogue.transcript()) for one in last],
        "stop_reason": [one and one.stop_reason for one in last],
        "allowed_tokens": [json.dumps(stretch.allowed) for stretch in stretches],
    }
    columns = {name: np.array(values, object) for name, values in text.items()}
    return Batch(nest(fields, len(rows)), nest(steps, len(rewards)), offsets, columns)
