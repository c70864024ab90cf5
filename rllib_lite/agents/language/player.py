"""Playing text environments with a language model."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rllib_lite.agents.base import NextEpisode
from rllib_lite.agents.episodes import Episode, episode_fields, info_fields, row_info
from rllib_lite.agents.language.dialogue import ContextFull, Dialogue, Talking, converse
from rllib_lite.agents.language.policy import Speaker
from rllib_lite.agents.language.voice import Voice
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key, nest, offsets_of
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.prompts import Prompts
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import EnvError
from rllib_lite.seeds import derive_seed

_UNREADABLE = "That answer could not be read.\n"


@dataclass(frozen=True)
class PlayedEpisode:
    episode: Episode
    dialogue: Dialogue
    end: End = End.TERMINATED
    stop_reason: str = "environment"
    info: dict[str, float] = field(default_factory=dict)
    error: EnvError | None = None
    """Why its reward function gave nothing."""


class TextPlayer:
    """Each episode is a coroutine, and the engine answers all that are waiting at once."""

    def __init__(self, policy: Speaker, factory: EnvFactory, count: int, bf16: bool) -> None:
        self.policy, self._bf16, self._factory = policy, bf16, factory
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
        policy, plays = self.policy, list[_Play]()
        lanes = [self._lane(at, next_episode, plays) for at in range(len(self._envs))]
        try:
            with torch.autocast(policy.device.type, torch.bfloat16, self._bf16):
                converse(lanes, policy.engine, rng)
            played = [play.outcome() for play in sorted(plays, key=lambda own: own.episode.id)]
        finally:
            policy.voice.calls.cancel()
            policy.engine.forget()
        return as_batch(played, policy_version)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _lane(self, lane: int, next_episode: NextEpisode, plays: list["_Play"]) -> Talking[None]:
        while episode := self.episodes[lane]:
            plays.append(play := _Play(self.policy.voice, self._factory, self._envs[lane], episode))
            yield from play.turns()
            self.episodes[lane] = next_episode(episode)


class _Play:
    """One episode. Its last reward may still be under way when its lane has gone on."""

    def __init__(self, voice: Voice, factory: EnvFactory, env: Any, episode: Episode) -> None:
        self.episode, self._voice, self._config = episode, voice, voice.config
        # The difference tells a group's members apart, and is 0 in an evaluation.
        noise_seed = derive_seed(episode.seed, "luck", episode.id - episode.group)
        self._session = session = Session(env, episode.seed, episode.problem, noise_seed)
        row = episode.problem.row if episode.problem else None
        has_turns = voice.config.max_turns > 1 and not session.takes_any_answer
        self._dialogue = Dialogue(voice, session.instructions, row, has_turns=has_turns)
        self._is_plain = type(env.unwrapped).step is Prompts.step and not factory.wrappers
        self._success_return, self._unreadable = factory.success_return, 0
        self._reason: str | None = None
        self._reward: Callable[[], float | EnvError] | None = None

    def turns(self) -> Talking[None]:
        config, session, obs = self._config, self._session, self._session.obs
        while self._reason is None:
            try:
                actions = yield from self._dialogue.turn(obs, session.legal)
            except ContextFull:
                # Leaving out an episode that has been begun would reward filling the context.
                self._reason, actions = "context", []
                if self.episode.length or not self._dialogue.counts["answer_tokens"]:
                    return
            readable = bool(actions)
            if session.takes_any_answer:  # Saying nothing breaks no form, unless one is asked for.
                said = (_last_answer(self._dialogue) or "").strip()
                readable = readable or not (config.think or said or self._reason)
                actions = actions or [""]
            if self._is_plain:
                self._unreadable += not readable
                self._reward = session.score(actions[0], self._voice.calls)
                return
            reward, was_read = _take(session, actions)
            self._unreadable += not (readable := readable and was_read)
            self._credit(reward, readable)
            obs = session.obs if actions else f"{_UNREADABLE}{_last_words(session.obs)}"

    def outcome(self) -> PlayedEpisode:
        episode, session, error = self.episode, self._session, None
        if isinstance(reward := self._reward() if self._reward else None, EnvError):
            error, self._reason, episode.length, episode.total = reward, "failed", 1, math.nan
        elif reward is not None:
            self._credit(reward, not self._unreadable)
        if not episode.length:  # It was never answered, so it has no score.
            episode.total = math.nan
        end = End.TERMINATED if session.terminated else End.TRUNCATED
        info = row_info(session.info, episode, end, self._success_return)
        info |= {"unreadable": self._unreadable, **self._dialogue.counts}
        return PlayedEpisode(episode, self._dialogue, end, str(self._reason), info, error)

    def _credit(self, reward: float, readable: bool) -> None:
        episode, session, stretch = self.episode, self._session, self._dialogue.stretches[-1]
        reward -= 0 if readable else self._config.unreadable_penalty
        episode.length, episode.total = episode.length + 1, episode.total + reward
        if not abs(reward) <= np.finfo(np.float32).max:
            if self._config.invalid_reward != "exclude":
                raise EnvError(
                    f"the reward is None, NaN or infinite in episode {episode.id}, with "
                    f"{session.name}. Return a number, or set language.invalid_reward=exclude"
                )
            self._reason, episode.total = "invalid_reward", math.nan
            return
        stretch.rewards[len(stretch.tokens) - 1] = reward
        if session.terminated or session.truncated:
            self._reason = self._reason or "environment"
        elif episode.length == self._config.max_turns:
            self._reason = self._reason or "turns"


def _last_words(said: str | list[dict[str, Any]]) -> str:
    return said if isinstance(said, str) else said[-1]["content"]


def _last_answer(dialogue: Dialogue) -> str | None:
    answers = (m["content"] for m in reversed(dialogue.transcript()) if m["role"] == "assistant")
    return next(answers, None)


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


def as_batch(played: list[PlayedEpisode], policy_version: int) -> Batch:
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
    infos = [{key: float(value) for key, value in one.info.items()} if one else {} for one in last]
    our_counts = {"unreadable", *(name for one, _ in rows for name in one.dialogue.counts)}
    fields: dict[Key, Any] = {
        **episode_fields([one.episode for one, _ in rows]),
        ("policy_version",): np.full(len(rows), policy_version),
        ("end",): np.array([one.end if one else End.CUT for one in last], np.int8),
        **info_fields(infos, always=our_counts),
    }
    text = {
        "problem_id": [one.episode.problem and one.episode.problem.id for one, _ in rows],
        "transcript": [one and json.dumps(one.dialogue.transcript()) for one in last],
        "answer": [one and _last_answer(one.dialogue) for one in last],
        "error": [str(one.error) if one and one.error else None for one in last],
        "stop_reason": [one and one.stop_reason for one in last],
        "allowed_tokens": [json.dumps(stretch.allowed) for stretch in stretches],
    }
    columns = {name: np.array(values, object) for name, values in text.items()}
    return Batch(nest(fields, len(rows)), nest(steps, len(rewards)), offsets, columns)
