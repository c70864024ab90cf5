"""A `Handle` is how a stage calls the collectors or the learners.

It gives each call its deadline, and ends the workers after a failure that leaves them unusable.
The next call, which is usually the task's retry, then builds new ones.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Literal, Protocol

from rllib_lite.cluster.waiting import DeadlineError
from rllib_lite.config.sections.operation import FaultsConfig
from rllib_lite.errors import CapacityError, ClusterError, Error
from rllib_lite.workers.hosts.base import Pending, RoleGroup
from rllib_lite.workers.roles import R, RoleT

Deadline = Literal["provision_seconds", "collect_seconds", "train_seconds", "evaluate_seconds"]
"""The `faults` setting that limits a call."""


class Owner(Protocol):
    """What a handle needs of `Workers`, which builds and ends the workers of both roles."""

    faults: FaultsConfig

    def dismiss(self) -> None:
        """End all workers. The next call builds new ones."""


class Handle(Generic[RoleT]):
    """The workers of one role: `learners.first(lambda learner: learner.adopt(state))`.

    Args:
        owner: Is told to end all workers when they cannot be trusted any more.
        group: Gives the role's present workers, and builds them if there are none.
        deadline: The `faults` setting that limits each call.
    """

    def __init__(
        self, owner: Owner, group: Callable[[], RoleGroup[RoleT]], deadline: Deadline
    ) -> None:
        self._owner = owner
        self._group = group
        self._deadline = deadline
        self._timeout: float = getattr(owner.faults, deadline)
        # The call that `send_early` started, and what waits for its results.
        self._early_call: object = None
        self._early_results: Pending | None = None

    def all(self, call: Callable[[RoleT], R]) -> list[R]:
        """Make `call` on every worker, and return the results in rank order.

        An equal call that was sent early is waited for, and not made again.
        """
        with self._calling() as group:
            early_call = self._early_call
            early_results = self._early_results
            self.forget_early()
            if early_results and early_call == call:
                return early_results()
            return group.run(call, self._timeout)

    def tell_all(self, call: Callable[[RoleT], None]) -> None:
        """Make `call` on every worker. The results of a call that was sent early are kept."""
        with self._calling() as group:
            group.run(call, self._timeout)

    def first(self, call: Callable[[RoleT], R]) -> R:
        """Make `call` on rank 0 alone."""
        with self._calling() as group:
            return group.run(call, self._timeout, first_only=True)[0]

    def as_free(self, calls: Iterable[Callable[[RoleT], R]]) -> Iterator[tuple[int, R]]:
        """Give each call to the next free worker. Yields its position and result as it ends."""
        with self._calling() as group:
            yield from group.as_free(calls, self._timeout)

    def send_early(self, call: Callable[[RoleT], object]) -> None:
        """Start the call that `all` is going to make, if the workers have their own processes."""
        if self._early_call != call:
            self._early_results = self._group().send(call, self._timeout)
            self._early_call = call

    def wait_for_early(self) -> None:
        """Wait until the early call has ended. Its errors are left to whoever takes its results."""
        if self._early_results:
            with contextlib.suppress(Exception):
                self._early_results()

    def forget_early(self) -> None:
        """Drop the early call, so that `all` makes it again."""
        self._early_call = None
        self._early_results = None

    @contextlib.contextmanager
    def _calling(self) -> Iterator[RoleGroup[RoleT]]:
        group = self._group()
        # If one of several learners fails, the others wait for it in their next exchange.
        has_waiting_peers = self._deadline == "train_seconds" and group.size > 1
        with guarding(self._owner, self._deadline, always_dismiss=has_waiting_peers):
            yield group


@contextlib.contextmanager
def guarding(owner: Owner, deadline: Deadline, *, always_dismiss: bool) -> Iterator[None]:
    """Raise a worker's error without Ray's wrapping, and end the workers if they are unusable.

    Args:
        owner: Ends the workers.
        deadline: The setting that the message tells the user to raise, if it was missed.
        always_dismiss: End the workers even after an error that a worker raised in good order.
    """
    try:
        yield
    except Exception as caught:
        cause = getattr(caught, "cause", None)  # Ray's errors hold the worker's own here.
        error = cause if isinstance(cause, Error) else caught
        if always_dismiss or isinstance(error, ClusterError) or not isinstance(error, Error):
            owner.dismiss()
        if isinstance(error, DeadlineError):
            seconds = getattr(owner.faults, deadline)
            raise ClusterError(
                f"{error} of {seconds:g} s. If it is only slow, raise faults.{deadline}"
            ) from None
        if isinstance(error, CapacityError):
            raise CapacityError(
                f"{error}. Lower rollout.workers and learner.workers, or use a larger cluster"
            ) from None
        if error is caught:
            raise
        raise error from None
