"""One episode's calls, on their way from the endpoint's thread to the one that runs the model.

A client that gives up on a request sends it again. The inbox recognises such a retry, and gives it
the answer to the first request, so that nothing is sampled or trained on twice.
"""

import secrets
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from rllib_lite.language.programs.api.exchange import Completion, ModelCall, Refusal

_MOST_REFUSALS_KEPT = 20


@dataclass
class Ticket:
    """Where the answer to a call is put. Its `outcome` is a `Refusal` if there is none."""

    outcome: Future[Completion | Refusal] = field(default_factory=Future)
    is_abandoned: bool = False
    """Whether the client hung up before it had the answer."""


class WaitingCall(NamedTuple):
    """A call that has not been answered yet."""

    call: ModelCall
    ticket: Ticket


class Inbox:
    """The calls that are made with one episode's `key`. Any thread may use it."""

    def __init__(self) -> None:
        self.key = f"rllib-lite-{secrets.token_urlsafe(24)}"
        self.refusal_count = 0
        self.refusals: list[str] = []
        """The different reasons for which the episode's calls were refused."""
        self._lock = threading.Lock()
        self._waiting: list[WaitingCall] = []
        self._tickets: dict[str, list[Ticket]] = {}
        """The tickets of all calls so far, by the digest of the call."""

    @property
    def waiting_count(self) -> int:
        """How many calls wait to be taken."""
        return len(self._waiting)

    def submit(self, call: ModelCall, is_retry: bool) -> Ticket:
        """The ticket for `call`. `is_retry` is whether the client has marked it as a retry.

        A call that repeats an abandoned one is a retry too, marked or not.
        """
        with self._lock:
            tickets = self._tickets.setdefault(call.digest, [])
            for ticket in tickets:
                if ticket.is_abandoned:
                    ticket.is_abandoned = False
                    return ticket
            if is_retry and tickets:
                return tickets[-1]
            tickets.append(Ticket())
            self._waiting.append(WaitingCall(call, tickets[-1]))
            return tickets[-1]

    def take_waiting(self) -> list[WaitingCall]:
        """Remove the calls that wait, and return them in an order that their content decides."""
        with self._lock:
            waiting = self._waiting
            self._waiting = []
        return sorted(waiting, key=lambda entry: entry.call.digest)

    def note(self, refusal: Refusal) -> None:
        """Record that a call was refused."""
        with self._lock:
            self.refusal_count += 1
            if str(refusal) not in self.refusals and len(self.refusals) < _MOST_REFUSALS_KEPT:
                self.refusals.append(str(refusal))
