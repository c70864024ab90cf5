"""One episode of a program while it runs: its process, its waiting calls, and its limits."""

import time
from collections.abc import Iterator

from rllib_lite.agents.episodes import Episode
from rllib_lite.config.sections.language import ProgramConfig
from rllib_lite.language.engines.base import Answer, Request
from rllib_lite.language.programs.answering import CallAnswerer
from rllib_lite.language.programs.api.exchange import Refusal
from rllib_lite.language.programs.api.inbox import Inbox, Ticket
from rllib_lite.language.programs.call_tree import Prompt
from rllib_lite.language.programs.processes.process import ProgramProcess


class RunningProgram:
    """In each round of answers, call `requests`, and then `deliver` with the engine's answers.

    A program that passes one of `limits` is killed, and `passed_limit` then says which.
    """

    def __init__(
        self,
        episode: Episode,
        process: ProgramProcess,
        inbox: Inbox,
        answerer: CallAnswerer,
        limits: ProgramConfig,
    ) -> None:
        self.episode = episode
        self.process = process
        self.inbox = inbox
        self.record = answerer.record
        self.passed_limit: str | None = None
        self._answerer = answerer
        self._limits = limits
        self._answers_asked_for = 0
        self._in_round: list[tuple[Prompt, Ticket]] = []
        self._own_seconds = 0.0
        """The time so far in which the program was not waiting for the model."""
        self._clock_read_at = time.monotonic()

    @property
    def waiting_calls(self) -> int:
        """How many of its calls wait for the next round."""
        return 0 if self.passed_limit else self.inbox.waiting_count

    def check_time(self) -> None:
        """Charge the time since the last check, unless the program waits for the model."""
        now = time.monotonic()
        if not self.waiting_calls:
            self._own_seconds += now - self._clock_read_at
        self._clock_read_at = now
        seconds = self._limits.timeout_seconds
        if self._own_seconds > seconds and not self.process.has_ended:
            self._stop(f"took over {seconds:g} s", "timeout_seconds")

    def requests(self) -> list[Request]:
        """What the engine is to sample for the calls that wait. It refuses those that cannot be."""
        waiting = self.inbox.take_waiting()
        self._answers_asked_for += sum(call.choice_count for call, _ in waiting)
        if self._answers_asked_for > self._limits.max_calls:
            self._stop(f"made over {self._limits.max_calls:,} calls", "max_calls")
            return []
        requests = []
        for call, ticket in waiting:
            try:
                prompt = self._answerer.prompt_for(call)
            except Refusal as refusal:
                ticket.outcome.set_result(refusal)
                continue
            self._in_round.append((prompt, ticket))
            requests += self._answerer.requests(prompt)
        return requests

    def deliver(self, answers: Iterator[Answer]) -> None:
        """Take an answer for each of the last `requests`, and hand them to the program."""
        completions = []
        for prompt, ticket in self._in_round:
            own_answers = [next(answers) for _ in range(prompt.call.choice_count)]
            completions.append((ticket, self._answerer.complete(prompt, own_answers)))
        self._in_round = []
        self._clock_read_at = time.monotonic()
        if self.record.counts["answer_tokens"] > self._limits.max_tokens:
            self._stop(f"had over {self._limits.max_tokens:,} tokens sampled", "max_tokens")
            return
        for ticket, completion in completions:
            ticket.outcome.set_result(completion)

    def _stop(self, what: str, setting: str) -> None:
        if not self.passed_limit:
            self.passed_limit = f"{what}, which is the limit of language.program.{setting}"
            self.process.kill()
