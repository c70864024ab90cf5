"""Answering the calls of many running programs in rounds, with one batch for each round.

A batch's rounding depends on what is in it. For a run to resume exactly, a round's calls must
therefore not depend on timing. So a round waits until every program has ended or has made its
calls. If a few keep all the others waiting for long, they are set aside and go on after them.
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
_MOST_SET_ASIDE = 0.25
"""If a larger share of the programs is slow, the round waits for them."""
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
        self._minds_computing = True
        """Whether a round waits for programs that go on computing after their calls."""

    def run(self) -> None:
        """Answer round after round."""
        while True:
            calling = self._gather()
            if not calling:
                return
            calling.sort(key=lambda program: program.episode.id)
            requests = [request for program in calling for request in program.requests()]
            answers = iter(self._engine.generate(requests) if requests else ())
            for program in calling:
                program.deliver(answers)

    def _gather(self) -> list[RunningProgram]:
        """Wait for the programs whose calls make the next round. Empty once all have ended."""
        settling = _Settling(self._config.gather_seconds)
        while True:
            for program in self._active + self._set_aside:
                program.check_time()
            self._replace_ended()
            if not self._active:
                return []
            calling = [program for program in self._active if program.waiting_calls]
            if calling and not self._config.exact:
                return calling

            settling.poll(calling, self._ended_count, self._minds_computing)
            slow_count = len(self._active) - len(calling)
            if settling.is_over and not slow_count:
                return calling
            are_few = slow_count <= max(len(self._active) * _MOST_SET_ASIDE, 1)
            if calling and are_few and settling.quiet_seconds > self._config.patience_seconds:
                if not settling.is_over:  # Such a program has a thread that is always at work.
                    self._minds_computing = False
                self._set_aside_all_but(calling)
                return calling
            time.sleep(_POLL_SECONDS)

    def _replace_ended(self) -> None:
        """Start a successor for each active program that has ended.

        Those that were set aside become active when no other is left. Until then they are not
        replaced, since the moment at which they end is a matter of timing.
        """
        for program in [program for program in self._active if program.process.has_ended]:
            self._active.remove(program)
            self._ended_count += 1
            successor = self._finish(program)
            if successor:
                self._active.append(successor)
        if not self._active:
            self._active = self._set_aside
            self._set_aside = []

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
        self.is_over = False
        """Whether all programs that were calling at the last poll have settled."""
        self._polls_needed = math.ceil(seconds / _POLL_SECONDS)
        self._idleness: dict[RunningProgram, _Idleness] = {}
        self._polls_without_a_call = 0
        self._ended_count = 0
        self._changed_at = time.monotonic()

    @property
    def quiet_seconds(self) -> float:
        """The time since any program last called or ended."""
        return time.monotonic() - self._changed_at

    def poll(self, calling: list[RunningProgram], ended_count: int, minds_computing: bool) -> None:
        """Look at the programs that are `calling`. `ended_count` programs have ended so far."""
        self._polls_without_a_call += 1
        unsettled = []
        for program in calling:
            calls = program.waiting_calls
            if program not in self._idleness or self._idleness[program].calls != calls:
                self._idleness[program] = _Idleness(calls)
                self._polls_without_a_call = 0
            if self._idleness[program].polls < self._polls_needed:
                unsettled.append(program)
        if not self._polls_without_a_call or ended_count != self._ended_count:
            self._changed_at = time.monotonic()
        self._ended_count = ended_count

        groups = {program: program.process.group for program in unsettled}
        watched = {group for group in groups.values() if group and minds_computing}
        computing = computing_groups(watched)
        for program, group in groups.items():
            if group not in computing:
                self._idleness[program].polls += 1
        self.is_over = not unsettled and self._polls_without_a_call >= self._polls_needed
