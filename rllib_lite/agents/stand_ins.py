"""What plays in a policy's place or against it, to give its score a meaning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from rllib_lite.base.import_strings import import_callable
from rllib_lite.storage.records import File

if TYPE_CHECKING:
    from rllib_lite.storage.checkpoints import State

BASELINE_SETTING = "evaluation.baseline"
"""The setting that usually names a rule, for messages."""


@dataclass(frozen=True)
class RandomActions:
    """Every legal action is equally likely."""


@dataclass(frozen=True)
class Rule:
    """A function of the user's, from an observation to an action."""

    name: str
    """As module:function."""
    of_main_module: Callable[..., Any] | None = field(default=None, compare=False)
    """A worker cannot import a script or a notebook, so their function travels with the call."""
    setting: str = BASELINE_SETTING

    @classmethod
    def named(cls, name: str, setting: str = BASELINE_SETTING) -> Self:
        """The rule that `name`, as module:function, refers to. Raises if its import fails."""
        function = import_callable(name, setting)
        return cls(name, function if name.startswith("__main__:") else None, setting)

    def function(self) -> Callable[..., Any]:
        """The user's function, imported in this process if it did not travel with the rule."""
        return self.of_main_module or import_callable(self.name, self.setting)


StandIn = RandomActions | Rule


@dataclass(frozen=True)
class Reference:
    """A policy that the trained one is compared with, by playing in its place or against it."""

    digest: str
    """A digest of whatever decides how the reference acts."""
    weights: File | None = None
    stand_in: StandIn | None = None
    """A rule or random actions, for a reference that has no weights."""


@dataclass(frozen=True)
class Others:
    """What an episode of several agents needs beside the policy. A single agent ignores it."""

    read: Callable[[File], State]
    """Reads any of the weights that are named here."""
    own_weights: File
    """Weights of the run itself, even where a reference plays. They include its fixed policies."""
    opponents: Mapping[str, Reference] = field(default_factory=dict)
    """By name, the pool in training, and the fixed opponents in an evaluation."""
