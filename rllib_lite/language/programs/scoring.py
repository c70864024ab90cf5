"""Scoring a program's episode once the program has ended.

A program that crashed or passed a limit gets no call of the reward functions. Its episode has
failed, as one does whose reward function keeps raising.
"""

import json
import math

from rllib_lite.agents.episodes import row_info
from rllib_lite.data.fields import End
from rllib_lite.envs.contract import Info
from rllib_lite.envs.slots import episode_name
from rllib_lite.envs.text.grading import Grading, Submission
from rllib_lite.envs.text.programs import Program
from rllib_lite.envs.text.response import Response, TrainerState
from rllib_lite.envs.text.session import grade_of
from rllib_lite.errors import EnvError
from rllib_lite.errors.redaction import without_secrets
from rllib_lite.language.conversation.sequence import TokenSequence
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.play import PlayedEpisode, is_valid_reward
from rllib_lite.language.programs.processes.process import Ending
from rllib_lite.language.programs.running import RunningProgram


class EndedProgram:
    """An episode whose program has ended. Call `submit`, and `outcome` when grading is over."""

    def __init__(
        self, program: Program, running: RunningProgram, ending: Ending, chat_setup: ChatSetup
    ) -> None:
        self.episode = running.episode
        self._program = program
        self._config = chat_setup.config
        self._record = running.record
        self._answer = ending.answer
        self._name = episode_name(self.episode.seed, self.episode.problem)
        self._submission: Submission | None = None

        self._error: EnvError | None = None
        failure = running.passed_limit or ending.failure
        if failure:
            self._error = EnvError(
                f"the program {failure}, in the episode with {self._name}{ending.log_excerpt}"
            )
        answer_text = None if failure else _as_text(ending.answer)
        self._record.close(answer_text, running.inbox.refusals, ending.log)
        self._record.counts["refused_calls"] = running.inbox.refusal_count
        if not self._record.sequences:  # Even an episode without a call has a row.
            self._record.sequences.append(TokenSequence())
            self._record.sequences[0].add_context([chat_setup.chat.end], "")

    def submit(self, grading: Grading, trainer_state: TrainerState) -> None:
        """Begin to score the answer, if there is one."""
        if self._error:
            return
        assert self.episode.problem is not None
        row = self.episode.problem.row
        text = self._record.last_answer() or ""
        messages = self._record.messages()
        roles = [message["role"] for message in messages]
        opening = messages[: roles.index("assistant")] if messages else []
        response = Response(
            answer=self._answer,
            problem=row,
            prompt=row.get("prompt", opening),
            messages=messages,
            completion=[{"role": "assistant", "content": text}],
            text=text,
            token_ids=self._record.sampled_tokens(),
            trainer_state=trainer_state,
        )
        self._submission = grading.submit(response, self.episode.group, self.episode.id)

    def outcome(self, success_return: float | None) -> PlayedEpisode:
        """The finished episode. The return of one that has failed is still NaN."""
        episode = self.episode
        record = self._record
        rewards = self._program.rewards
        episode.length = max(record.counts["model_calls"], 1)
        episode.total = math.nan
        stop_reason = "failed"
        reward_info: Info = {}
        if self._submission:
            try:
                reward, reward_info = grade_of(rewards, self._submission, self._name)
            except EnvError as error:
                self._error = error
            else:
                stop_reason = "invalid_reward"
                if is_valid_reward(reward, episode, self._config, rewards.may_pass_over):
                    stop_reason = "environment"
                    episode.total = reward
                    last = record.sequences[-1]
                    last.rewards[len(last.tokens) - 1] = reward
        info = row_info(reward_info, episode, End.TERMINATED, success_return)
        info |= {"unreadable": 0, **record.counts}
        return PlayedEpisode(episode, record, End.TERMINATED, stop_reason, info, self._error)


def _as_text(answer: object) -> str:
    """A function's result as the text that transcripts show."""
    if not isinstance(answer, str):
        try:
            answer = json.dumps(answer, default=str, ensure_ascii=False)
        except (TypeError, ValueError):
            answer = str(answer)
    return without_secrets(answer.encode(errors="replace").decode())
