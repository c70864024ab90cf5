"""Calling a role's workers under a deadline, and building them again after a loss."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Literal, Protocol

from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.cluster.waiting import DeadlineError, References, wait_for
from rllib_lite.config.sections.operation import FaultsConfig
from rllib_lite.errors import CapacityError, ClusterError, Error
from rllib_lite.workers.groups import RoleGroup
from rllib_lite.workers.roles import R, RoleT

Deadline = Literal["provision_seconds", "collect_seconds", "train_seconds", "evaluate_seconds"]
"""The `faults` setting that limits a call."""


class Owner(Protocol):
    faults: FaultsConfig
    stop_flag: StopFlag

    def dismiss(self) -> None:
        """End all workers. The next call builds new ones."""


class Handle(Generic[RoleT]):
    """`learners.first(lambda learner: learner.adopt(state))` is a call that mypy checks.

    `group` gives the role's present workers, and builds them if there are none.
    """

    def __init__(
        self, owner: Owner, group: Callable[[], RoleGroup[RoleT]], deadline: Deadline
    ) -> None:
        self._owner, self._group, self._deadline = owner, group, deadline
        self._timeout: float = getattr(owner.faults, deadline)
        self._early: tuple[object, References] = None, {}
        """The call that was sent early, and its references."""

    def all(self, call: Callable[[RoleT], R]) -> list[R]:
        """The results in rank order. An equal call that was sent early is not made again."""
        with self._calling() as group:
            (sent, references), self._early = self._early, (None, {})
            if references and sent == call:
                return wait_for(references, self._timeout, self._owner.stop_flag)
            return group.all(call, self._timeout)

    def first(self, call: Callable[[RoleT], R]) -> R:
        with self._calling() as group:
            return group.first(call, self._timeout)

    def as_free(self, calls: Iterable[Callable[[RoleT], R]]) -> Iterator[tuple[int, R]]:
        """Give each call to the next free worker. Yields its position and result as it ends."""
        with self._calling() as group:
            yield from group.as_free(calls, self._timeout)

    def send_early(self, call: Callable[[RoleT], object]) -> None:
        """Start the call that `all` is going to make, if the workers have their own processes."""
        if self._early[0] != call:
            self._early = call, self._group().send(call)

    def wait_for_early(self) -> None:
        """Whoever takes the early call's results gets its errors."""
        with contextlib.suppress(Exception):
            wait_for(self._early[1], self._timeout, self._owner.stop_flag)

    def forget_early(self) -> None:
        self._early = None, {}

    @contextlib.contextmanager
    def _calling(self) -> Iterator[RoleGroup[RoleT]]:
        group = self._group()
        # If one of several learners fails, the others wait for it in their next exchange.
        in_step = self._deadline == "train_seconds" and group.size > 1
        with guarding(self._owner, self._deadline, always_dismiss=in_step):
            yield group


@contextlib.contextmanager
def guarding(owner: Owner, deadline: Deadline, *, always_dismiss: bool) -> Iterator[None]:
    """Unwrap a worker's error, and end the workers if they cannot be trusted after it."""
    try:
        yield
    except Exception as wrapped:
        cause = getattr(wrapped, "cause", None)
        error = cause if isinstance(cause, Error) else wrapped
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
        if error is wrapped:
            raise
        raise error from None
