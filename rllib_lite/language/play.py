"""One episode of a language model in a text environment, from its reset to its return."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rllib_lite.agents.episodes import Episode, row_info
from rllib_lite.base.seeds import derive_seed
from rllib_lite.data.fields import End
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.grading import Grading, Submission
from rllib_lite.envs.text.response import Response, TrainerState
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import FAILURES, EnvError
from rllib_lite.language.conversation.dialogue import ContextFull, Dialogue
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.rounds import Talking

_UNREADABLE = "That answer could not be read.\n"
_USUAL_PENALTY = 0.1
"""For an unreadable answer, unless the reward is the user's own function of `Prompts`."""


@dataclass
class PlayedEpisode:
    episode: Episode
    dialogue: Dialogue
    end: End = End.TERMINATED
    stop_reason: str = "environment"
    info: dict[str, float] = field(default_factory=dict)
    error: EnvError | None = None
    """What its reward function or its environment raised in every try."""


class EnvSlot:
    """An environment that plays one episode after another, and is replaced if it raises."""

    def __init__(self, factory: EnvFactory, env: Any) -> None:
        self.factory = factory
        self.env = env

    def replace(self) -> None:
        with contextlib.suppress(*FAILURES):
            self.env.close()
        self.env = self.factory.make()


class _StepFailed(Exception):
    """The environment raises whenever it is given this action."""

    def __init__(self, error: EnvError) -> None:
        self.error = error


class Play:
    """With `grading`, the answer is scored there, and the slot is free before its reward is in."""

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

        # A group's episodes share their reset, and each has its own luck after that.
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

        self._unreadable = 0
        self._stop_reason: str | None = None
        self._submission: Submission | None = None
        self._error: EnvError | None = None

    def turns(self) -> Talking[None]:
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
                self._unreadable += not is_readable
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
            self._unreadable += not is_readable
            self._credit(reward, is_readable)
            obs = self._session.obs if actions else _UNREADABLE + _last_words(self._session.obs)

    def outcome(self) -> PlayedEpisode:
        """Call it once the grading is finished. The return of a failed episode is still NaN."""
        episode = self.episode
        if self._submission:
            try:
                reward = self._session.take_grade(self._submission)
            except EnvError as error:
                self._fail(error)
            else:
                self._credit(reward, is_readable=not self._unreadable)
        if not episode.length:  # It was never answered, so it has no score.
            episode.total = math.nan
        end = End.TERMINATED if self._session.terminated else End.TRUNCATED
        last_info = {} if self._error else self._session.info
        info = row_info(last_info, episode, end, self._slot.factory.success_return)
        info |= {"unreadable": self._unreadable, **self._dialogue.counts}
        reason = str(self._stop_reason)
        return PlayedEpisode(episode, self._dialogue, end, reason, info, self._error)

    def _is_simply_empty(self) -> bool:
        """Whether the answer is empty and no form was asked for, which `Prompts` can read."""
        said = (self._dialogue.last_answer() or "").strip()
        return not (said or self._config.think or self._stop_reason)

    def _response(self, answer: str) -> Response:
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
        """If the environment raises, replay the episode in a new one to see if that repeats."""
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
                again = self._session.replayed_in(self._slot.env)
                if again is None:
                    raise  # The model has not seen that episode, so the stage is tried again.
                self._session = again
                tries_left -= 1

    def _fail(self, error: EnvError) -> None:
        self._error = error
        self._stop_reason = "failed"
        self.episode.length += 1
        self.episode.total = math.nan

    def _credit(self, reward: float, is_readable: bool) -> None:
        episode = self.episode
        session = self._session
        if not is_readable:
            reward -= self._penalty()
        episode.length += 1
        episode.total += reward
        if not abs(reward) <= np.finfo(np.float32).max:
            is_passed_over = (
                math.isnan(reward) and session.prompts and session.prompts.rewards.may_pass_over
            )
            if not is_passed_over and self._config.invalid_reward != "exclude":
                raise EnvError(
                    f"the reward is None, NaN or infinite in episode {episode.id}, with "
                    f"{session.name}. Return a number, or set language.invalid_reward=exclude"
                )
            self._stop_reason = "invalid_reward"
            episode.total = math.nan
            return
        sequence = self._dialogue.sequences[-1]
        sequence.rewards[len(sequence.tokens) - 1] = reward
        if session.terminated or session.truncated:
            self._stop_reason = self._stop_reason or "environment"
        elif episode.length == self._config.max_turns:
            self._stop_reason = self._stop_reason or "turns"

    def _penalty(self) -> float:
        if self._config.unreadable_penalty is not None:
            return self._config.unreadable_penalty
        return 0.0 if self._session.prompts else _USUAL_PENALTY


def _last_words(said: str | list[dict[str, Any]]) -> str:
    return said if isinstance(said, str) else said[-1]["content"]
