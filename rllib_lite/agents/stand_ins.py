"""What plays evaluation episodes in a policy's place, to give its score a meaning."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from rllib_lite.base.import_strings import import_callable

BASELINE_SETTING = "evaluation.baseline"
"""The setting that names a rule, for messages."""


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

    @classmethod
    def named(cls, name: str) -> Self:
        """The rule that `name`, as module:function, refers to. Raises if its import fails."""
        function = import_callable(name, BASELINE_SETTING)
        return cls(name, function if name.startswith("__main__:") else None)

    def function(self) -> Callable[..., Any]:
        """The user's function, imported in this process if it did not travel with the rule."""
        return self.of_main_module or import_callable(self.name, BASELINE_SETTING)


StandIn = RandomActions | Rule
