"""Calling a user's rule: a function from an observation to an action.

It is a baseline that the policy is compared with, or plays some agents of a game with several.
Each action is checked, so that a mistake gets a clear message.
"""

import contextlib
import copy
import inspect
import textwrap
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.masks import MASK, mask_length
from rllib_lite.base.spaces import SpaceTree, option_counts
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.slots import SeparateSlots
from rllib_lite.errors import FAILURES, InputError, own_traceback
from rllib_lite.problems.table import Problem

_MOST_OBS_CHARACTERS = 400
_MOST_PRINTED_NUMBERS = 64


class CheckedRule:
    """Calls a user's rule with what the environment observed, and refuses an invalid action."""

    def __init__(self, rule: Rule, observations: SpaceTree, action_space: Space[Any]) -> None:
        self._description = f"{rule.setting}, {rule.name}"
        self._function = rule.function()
        self._observations = observations
        self._action_space = action_space
        self._actions = SpaceTree(action_space)
        self._is_masked = len(observations.leaves) > len(observations.observed)
        parameters = inspect.signature(self._function).parameters
        self._takes_mask = self._is_masked and MASK in parameters
        self._takes_agent = "agent" in parameters

    def act(self, obs_leaves: list[np.ndarray], agent: str | None = None) -> list[np.ndarray]:
        """The leaves of the action for one observation. A mask is the last of `obs_leaves`.

        `agent` says whose turn it is, if the environment has several agents.
        """
        obs = self._observation(obs_leaves)
        keywords: dict[str, Any] = {MASK: obs_leaves[-1].copy()} if self._takes_mask else {}
        if agent is not None and self._takes_agent:
            keywords["agent"] = agent
        try:
            action = self._function(obs, **keywords)
        except FAILURES as error:
            raise InputError(
                f"{self._description}, raised an error. It is to take one observation and return "
                f"an action. {self._situation(obs_leaves, agent)}:\n{own_traceback(error)}"
            ) from error
        try:
            leaves = [_checked(leaf.space, leaf.pick(action)) for leaf in self._actions.leaves]
        except (TypeError, ValueError, LookupError):
            raise InputError(
                f"{self._description}, returned {action!r:.120}; return an action of "
                f"{self._action_space}. {self._situation(obs_leaves, agent)}"
            ) from None
        if self._is_masked and not is_legal(leaves[0], self._action_space, obs_leaves[-1]):
            if self._takes_mask:
                way_out = f"Return an action whose entry in {MASK} is true"
            else:
                way_out = f"Give it a parameter {MASK}, and it gets the mask"
            raise InputError(
                f"{self._description}, returned {action!r:.120}, which the action mask rules out. "
                f"{way_out}. {self._situation(obs_leaves, agent)}"
            )
        return leaves

    def _observation(self, obs_leaves: list[np.ndarray]) -> Any:
        """A copy of the observation, in the form that the environment gave it."""
        # The empty index turns an array without dimensions into a number, which can be a key.
        return self._observations.unflatten([leaf.copy()[()] for leaf in obs_leaves])

    def _situation(self, obs_leaves: list[np.ndarray], agent: str | None) -> str:
        """A sentence that says what the rule was asked, so that its user can repeat the call."""
        with np.printoptions(threshold=_MOST_PRINTED_NUMBERS):
            obs = textwrap.shorten(str(self._observation(obs_leaves)), _MOST_OBS_CHARACTERS)
            sentence = f"It was given the observation {obs}"
            if agent is not None:
                sentence += f" of {agent}"
            if self._is_masked:
                sentence += f", whose mask is {obs_leaves[-1].astype(int)}"
        return sentence


def _checked(space: Any, action: Any) -> np.ndarray:
    """`action` in the shape of `space`. Raises ValueError if it is no action of that space.

    An action of a Box may be out of bounds, since it is clipped as a policy's would be.
    """
    values = np.asarray(action, np.float64).reshape(space.shape)
    if not np.isfinite(values).all():
        raise ValueError
    if isinstance(space, spaces.Box):
        return values
    whole = values.astype(space.dtype)
    if not (np.array_equal(whole, values) and space.contains(whole)):
        raise ValueError
    return whole


def is_legal(action: np.ndarray, space: Any, mask: np.ndarray) -> bool:
    """Whether the flat `mask` allows the option that each entry of `action` takes."""
    first_options = np.cumsum([0, *option_counts(space)[:-1]])
    chosen_options = first_options + np.ravel(action - space.start)
    return bool(mask[chosen_options].all())


def try_rule(rule: Rule, factory: EnvFactory, problem: Problem | None) -> None:
    """Call `rule` on one episode's first observation, so that a mistake shows before training."""
    observation_space, action_space = factory.spaces()
    mask_size = mask_length(action_space) if factory.config.action_mask else 0
    checked = CheckedRule(rule, SpaceTree(observation_space, mask_size), action_space)
    with contextlib.closing(SeparateSlots(factory, 1)) as slots:
        slots.reset(0, 0, copy.deepcopy(problem))
        checked.act([leaf[0] for leaf in slots.obs])
