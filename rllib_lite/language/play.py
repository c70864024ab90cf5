"""One episode of a language model in a text environment, from its reset to its return.

`Play` passes observations from a `Session` to a `Dialogue`, and actions back. It credits the
rewards to tokens, and deals with unreadable answers and failing steps. `player.py` runs many plays
side by side.
"""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rllib_lite.agents.episodes import Episode, row_info
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.data.fields import End
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.slots import episode_name
from rllib_lite.envs.text.grading import Grading, Submission
from rllib_lite.envs.text.messages import Message
from rllib_lite.envs.text.response import Response, TrainerState
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import FAILURES, EnvError
from rllib_lite.language.conversation.dialogue import ContextFull, Dialogue
from rllib_lite.language.conversation.sequence import TokenSequence
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.rounds import Talking

_UNREADABLE = "That answer could not be read.\n"
_USUAL_PENALTY = 0.1
"""The default penalty for an unreadable answer. `Prompts` has none: its functions decide."""


class EpisodeRecord(Protocol):
    """What a batch keeps of an episode's conversation. A `Dialogue` is one."""

    sequences: list[TokenSequence]
    counts: Counter[str]

    def transcript(self) -> list[Message]:
        """The conversation, with each answer as the text that was sampled."""

    def last_answer(self) -> str | None:
        """The episode's final answer, if it has one."""


@dataclass
class PlayedEpisode:
    """An episode that is over, with its conversation and its outcome."""

    episode: Episode
    record: EpisodeRecord
    end: End = End.TERMINATED
    stop_reason: str = "environment"
    """What ended the episode: environment, turns, context, failed or invalid_reward."""
    info: dict[str, float] = field(default_factory=dict)
    error: EnvError | None = None
    """What its reward function or environment raised in every try, or how its program failed."""


class EnvSlot:
    """An environment that plays one episode after another, and is replaced if it raises."""

    def __init__(self, factory: EnvFactory, env: Any) -> None:
        self.factory = factory
        self.env = env

    def replace(self) -> None:
        """Close the environment, whatever state it is in, and make a new one."""
        with contextlib.suppress(*FAILURES):
            self.env.close()
        self.env = self.factory.make()


class _StepFailed(Exception):
    """The environment raises whenever it is given this action."""

    def __init__(self, error: EnvError) -> None:
        self.error = error


class Play:
    """An episode that is being played. Run the coroutine `turns`, and then call `outcome`.

    Args:
        chat_setup: The model's settings, template and tools.
        slot: The environment to play in, which is reset at once.
        episode: The episode's ids, seed and problem. Its length and return are updated in place.
        trainer_state: What reward functions are told of the run.
        grading: If given, it scores the answer in place of the environment's step, so the slot is
            free before the reward is in.
    """

    def __init__(
        self,
        chat_setup: ChatSetup,
        slot: EnvSlot,
        episode: Episode,
        trainer_state: TrainerState,
        grading: Grading | None,
    ) -> None:
        self.episode = episode
        self._chat_setup = chat_setup
        self._config = chat_setup.config
        self._slot = slot
        self._trainer_state = trainer_state
        self._grading = grading

        # A group's episodes share their reset, and each has its own randomness after that.
        noise_seed = derive_seed(episode.seed, "luck", episode.id - episode.group)
        self._session = Session(slot.env, episode.seed, episode.problem, noise_seed)
        row = episode.problem.row if episode.problem else None
        has_turns = chat_setup.config.max_turns > 1 and not self._session.prompts
        self._dialogue = Dialogue(
            chat_setup,
            self._session.instructions,
            row,
            has_turns=has_turns,
            thoughts_in_action=bool(self._session.prompts),
        )

        self._unreadable_turns = 0
        self._stop_reason: str | None = None
        self._submission: Submission | None = None
        self._error: EnvError | None = None

    def turns(self) -> Talking[None]:
        """Play until the episode ends, yielding a request whenever the model is needed."""
        obs = self._session.obs
        while self._stop_reason is None:
            try:
                actions = yield from self._dialogue.turn(obs, self._session.legal)
            except ContextFull:
                self._stop_reason = "context"
                # Leaving out an episode that has been begun would reward filling the context.
                if self.episode.length or not self._dialogue.counts["answer_tokens"]:
                    return
                actions = []
            is_readable = bool(actions)
            if self._session.prompts and not actions:
                is_readable = self._is_simply_empty()
                actions = [""]

            if self._grading:
                if not is_readable:
                    self._unreadable_turns += 1
                response = self._response(actions[0])
                self._submission = self._grading.submit(
                    response, self.episode.group, self.episode.id
                )
                return
            try:
                reward, was_understood = self._take(actions)
            except _StepFailed as failed:
                self._fail(failed.error)
                return
            is_readable = is_readable and was_understood
            if not is_readable:
                self._unreadable_turns += 1
            self._credit(reward, is_readable)
            obs = self._session.obs
            if not actions:  # No step was taken, so the model is asked again.
                obs = _UNREADABLE + _latest_text(obs)

    def outcome(self) -> PlayedEpisode:
        """The finished episode, once any grading is over. A failed one's return is still NaN."""
        episode = self.episode
        if self._submission:
            try:
                reward = self._session.take_grade(self._submission)
            except EnvError as error:
                self._fail(error)
            else:
                self._credit(reward, is_readable=not self._unreadable_turns)
        if not episode.length:  # It was never answered, so it has no score.
            episode.total = math.nan
        end = End.TERMINATED if self._session.terminated else End.TRUNCATED
        last_info = {} if self._error else self._session.info
        info = row_info(last_info, episode, end, self._slot.factory.success_return)
        info |= {"unreadable": self._unreadable_turns, **self._dialogue.counts}
        reason = str(self._stop_reason)
        return PlayedEpisode(episode, self._dialogue, end, reason, info, self._error)

    def _is_simply_empty(self) -> bool:
        """Whether the answer is empty and no form was asked for, which `Prompts` can read."""
        answer = self._dialogue.last_answer() or ""
        return not answer.strip() and not self._config.think and not self._stop_reason

    def _response(self, answer: str) -> Response:
        """What the reward functions of `Prompts` are told of the episode that ends in `answer`."""
        prompts = self._session.prompts
        assert prompts is not None
        chat = self._chat_setup.chat
        tokens = self._dialogue.tokens_after_prompt()
        text = chat.decode(tokens, skip_special_tokens=True)
        # As in TRL, thoughts leave the content only where answers are parsed for calls as well.
        is_parsed = self._config.tools or getattr(chat.tokenizer, "response_template", None)
        completion = [{"role": "assistant", "content": text}]
        return Response(
            answer=answer,
            problem=prompts.problem,
            prompt=prompts.problem[prompts.column],
            messages=self._dialogue.messages(),
            completion=self._dialogue.messages_after_prompt() if is_parsed else completion,
            text=text,
            token_ids=tokens,
            trainer_state=self._trainer_state,
        )

    def _take(self, actions: list[str]) -> tuple[float, bool]:
        """Step until the actions or the episode end, or an action is no longer legal.

        Returns the reward, and whether the environment could read the actions.
        """
        total = 0.0
        for action in actions:
            session = self._session
            is_legal = not session.legal or action in session.legal
            if session.terminated or session.truncated or not is_legal:
                break
            total += self._step(action)
            if self._session.info.get("unreadable"):
                return total, False
        return total, bool(actions)

    def _step(self, action: str) -> float:
        """Take `action` and return its reward.

        If the environment raises, the episode is replayed in a new one, to see if the error
        repeats.
        """
        tries_left = self._config.calls.retries
        while True:
            if self._session.prompts:
                self._session.prompts.response = self._response(action)
            try:
                return self._session.step(action)
            except EnvError as error:
                self._slot.replace()
                if not tries_left:
                    raise _StepFailed(error) from None
                replay = self._session.replayed_in(self._slot.env)
                if replay is None:
                    raise  # The model has not seen that episode, so the stage is tried again.
                self._session = replay
                tries_left -= 1

    def _fail(self, error: EnvError) -> None:
        self._error = error
        self._stop_reason = "failed"
        self.episode.length += 1
        self.episode.total = math.nan

    def _credit(self, reward: float, is_readable: bool) -> None:
        """Count a turn, put its reward on the last token, and see whether the episode is over."""
        episode = self.episode
        session = self._session
        if not is_readable:
            reward -= self._penalty()
        episode.length += 1
        episode.total += reward
        may_pass_over = session.prompts is not None and session.prompts.rewards.may_pass_over
        if not is_valid_reward(reward, episode, self._config, may_pass_over):
            self._stop_reason = "invalid_reward"
            episode.total = math.nan
            return
        sequence = self._dialogue.sequences[-1]
        sequence.rewards[len(sequence.tokens) - 1] = reward
        if self._stop_reason is not None:
            return
        if session.terminated or session.truncated:
            self._stop_reason = "environment"
        elif episode.length == self._config.max_turns:
            self._stop_reason = "turns"

    def _penalty(self) -> float:
        if self._config.unreadable_penalty is not None:
            return self._config.unreadable_penalty
        return 0.0 if self._session.prompts else _USUAL_PENALTY


def is_valid_reward(
    reward: float, episode: Episode, config: LanguageConfig, may_pass_over: bool
) -> bool:
    """Whether `reward` is finite. If not, this raises unless `episode` may be left out.

    With `may_pass_over`, NaN means that no reward function applies to the episode, as in TRL.
    """
    if abs(reward) <= np.finfo(np.float32).max:  # False for NaN.
        return True
    is_passed_over = may_pass_over and math.isnan(reward)
    if is_passed_over or config.invalid_reward == "exclude":
        return False
    raise EnvError(
        f"the reward is None, NaN or infinite in episode {episode.id}, with "
        f"{episode_name(episode.seed, episode.problem)}. A function that ends without `return` "
        "gives None. Return a number, or set language.invalid_reward=exclude"
    )


def _latest_text(obs: str | list[dict[str, Any]]) -> str:
    """An observation's text. Of chat messages, that is the last one's content."""
    return obs if isinstance(obs, str) else obs[-1]["content"]
