"""Answering the calls of many running programs in rounds, with one batch for each round.

A batch's rounding depends on what is in it. For a run to resume exactly, a round's calls must
therefore not depend on timing. So a round waits until every program has ended or has made its
calls. A program that keeps the others waiting for long is set aside, and goes on after them.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rllib_lite.config.sections.language import ProgramConfig
from rllib_lite.language.engines.base import Engine
from rllib_lite.language.programs.processes.activity import computing_groups
from rllib_lite.language.programs.running import RunningProgram

_POLL_SECONDS = 0.02
Finish = Callable[[RunningProgram], RunningProgram | None]
"""Is given a program that has ended, and starts the one that takes its place, if any."""


class Rounds:
    """`run` answers `programs` and their successors with `engine`, until all have ended."""

    def __init__(
        self,
        programs: Iterable[RunningProgram],
        engine: Engine,
        config: ProgramConfig,
        finish: Finish,
    ) -> None:
        self._engine = engine
        self._config = config
        self._finish = finish
        self._active = list(programs)
        self._set_aside: list[RunningProgram] = []
        self._ended_count = 0

    def run(self) -> None:
        """Answer round after round."""
        while calling := self._gather():
            calling.sort(key=lambda program: program.episode.id)
            requests = [request for program in calling for request in program.requests()]
            answers = iter(self._engine.generate(requests) if requests else ())
            for program in calling:
                program.take(answers)

    def _gather(self) -> list[RunningProgram]:
        """Wait for the programs whose calls make the next round. Empty once all have ended."""
        settling = _Settling(self._config.gather_seconds)
        news = None
        news_at = time.monotonic()
        while self._attend():
            calling = [program for program in self._active if program.waiting_calls]
            if calling and not self._config.exact:
                return calling
            if settling.is_over(calling) and len(calling) == len(self._active):
                return calling

            latest = (self._ended_count, sum(program.waiting_calls for program in calling))
            if latest != news:
                news = latest
                news_at = time.monotonic()
            if calling and time.monotonic() - news_at > self._config.patience_seconds:
                self._set_aside_all_but(calling)
                return calling
            time.sleep(_POLL_SECONDS)
        return []

    def _attend(self) -> bool:
        """Enforce the time limit, and replace programs that have ended. False if none is left."""
        for program in self._active + self._set_aside:
            program.check_time()
        # A program that is set aside is not replaced yet, since the moment is a matter of timing.
        for program in [program for program in self._active if program.process.has_ended]:
            self._active.remove(program)
            self._ended_count += 1
            successor = self._finish(program)
            if successor:
                self._active.append(successor)
        if not self._active:
            self._active = self._set_aside
            self._set_aside = []
        return bool(self._active)

    def _set_aside_all_but(self, calling: list[RunningProgram]) -> None:
        for program in self._active:
            if program not in calling:
                program.record.counts["set_aside"] = 1
                self._set_aside.append(program)
        self._active = list(calling)


@dataclass
class _Idleness:
    calls: int
    polls: int = 0
    """In how many polls the program was idle, since it had `calls` waiting."""


class _Settling:
    """Tells when programs have made all the calls that they make at the same time.

    That is when each has been idle for `seconds` since its last call, and no call has come for that
    long. It counts polls and not time, so a busy machine makes it wait longer.
    """

    def __init__(self, seconds: float) -> None:
        self._polls_needed = math.ceil(seconds / _POLL_SECONDS)
        self._idleness: dict[RunningProgram, _Idleness] = {}
        self._polls_without_a_call = 0

    def is_over(self, calling: list[RunningProgram]) -> bool:
        """Poll the programs that are `calling`, and say whether all of them have settled."""
        self._polls_without_a_call += 1
        unsettled = []
        for program in calling:
            calls = program.waiting_calls
            if program not in self._idleness or self._idleness[program].calls != calls:
                self._idleness[program] = _Idleness(calls)
                self._polls_without_a_call = 0
            if self._idleness[program].polls < self._polls_needed:
                unsettled.append(program)

        groups = {program: program.process.group for program in unsettled}
        computing = computing_groups({group for group in groups.values() if group})
        for program, group in groups.items():
            if group not in computing:
                self._idleness[program].polls += 1
        return not unsettled and self._polls_without_a_call >= self._polls_needed
