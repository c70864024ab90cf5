"""Which agents share a policy, and which are on one side. That follows from config and game."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from rllib_lite.base.spaces import Spaces
from rllib_lite.config.sections.multi_agent import MultiAgentConfig
from rllib_lite.errors import InputError, did_you_mean

_MOST_POLICIES = 128
_MOST_LISTED = 12


@dataclass(frozen=True)
class Assignment:
    """A policy's name, and the agents that it plays."""

    name: str
    agents: tuple[str, ...]
    fixed: str | None = None
    """What plays them if no policy is trained: random, module:function or a run directory."""


@dataclass(frozen=True)
class Side:
    """One agent of a competitive game, or several partners."""

    name: str
    agents: tuple[str, ...]


@dataclass(frozen=True)
class Roster:
    """The policies and the sides of a run."""

    assignments: list[Assignment]
    sides: list[Side]
    """The sides of the game, without the agents that fixed policies play."""

    @classmethod
    def of(cls, settings: MultiAgentConfig, spaces: Mapping[str, Spaces]) -> Self:
        """The roster for the agents of `spaces`. Refuses `settings` that do not suit them."""
        assignments = _named_assignments(settings, spaces)
        taken = {agent for assignment in assignments for agent in assignment.agents}
        others = {agent: spaces[agent] for agent in spaces if agent not in taken}
        assignments += _default_assignments(
            others, used_names={assignment.name for assignment in assignments}
        )
        _check_count(assignments)
        fixed = {
            agent for assignment in assignments if assignment.fixed for agent in assignment.agents
        }
        learning = [agent for agent in spaces if agent not in fixed]
        if settings.teams:
            sides = _named_sides(settings.teams, list(spaces), learning)
        else:
            sides = _default_sides(learning)
        if settings.opponents and len(sides) < 2:
            raise InputError(
                f"multi_agent.opponents needs two sides that learn, but there is only "
                f"{sides[0].name}; leave it out, or give multi_agent.teams two"
            )
        return cls(assignments, sides)

    @property
    def trained(self) -> list[Assignment]:
        """The policies that learn."""
        return [assignment for assignment in self.assignments if not assignment.fixed]

    @property
    def learning_agents(self) -> list[str]:
        """The agents of the policies that learn."""
        return [agent for assignment in self.trained for agent in assignment.agents]


def stem(agent: str) -> str:
    """An agent's name without its numbers, such as "player" for "player_1"."""
    without_numbers = re.sub(r"[\W_]*\d+", "", agent)
    return re.sub(r"\W+", "_", without_numbers).strip("_") or "agent"


def listed(names: Sequence[str]) -> str:
    """The first few of `names`, for a message."""
    text = ", ".join(names[:_MOST_LISTED])
    return f"{text} and {len(names) - _MOST_LISTED:,} more" if names[_MOST_LISTED:] else text


def _matching(patterns: Sequence[str], agents: Sequence[str], key: str) -> tuple[str, ...]:
    """The `agents` that `patterns` name, in the environment's order."""
    chosen: set[str] = set()
    for pattern in patterns:
        matches = [pattern] if pattern in agents else fnmatch.filter(agents, pattern)
        if not matches:
            raise InputError(
                f"{key} names the agent {pattern}, which the environment does not have."
                f"{did_you_mean(pattern, agents)} Its agents are {listed(agents)}. Write a policy "
                "as NAME: [AGENT, ...], and a team as [AGENT, ...]"
            )
        chosen.update(matches)
    return tuple(agent for agent in agents if agent in chosen)


def _refuse_overlap(groups: Sequence[Assignment | Side], key: str) -> None:
    owners: dict[str, str] = {}
    for group in groups:
        for agent in group.agents:
            if agent in owners:
                raise InputError(
                    f"{key} gives {agent} to both {owners[agent]} and {group.name}; give it to one"
                )
            owners[agent] = group.name


def _named_assignments(
    settings: MultiAgentConfig, spaces: Mapping[str, Spaces]
) -> list[Assignment]:
    assignments = []
    for name, policy in settings.policies.items():
        key = f"multi_agent.policies.{name}"
        agents = _matching(policy.agents, list(spaces), key)
        first = agents[0]
        for agent in agents:
            if not policy.fixed and spaces[agent] != spaces[first]:
                raise InputError(
                    f"{key} is one network, but the spaces of {first} are {spaces[first]} and "
                    f"those of {agent} are {spaces[agent]}; give each a policy of its own"
                )
        assignments.append(Assignment(name, agents, policy.fixed))
    _refuse_overlap(assignments, "multi_agent.policies")
    return assignments


def _default_assignments(spaces: Mapping[str, Spaces], used_names: set[str]) -> list[Assignment]:
    """A policy for each stem and pair of spaces. It is named by the stem, if that is free."""
    groups_by_stem: dict[str, list[list[str]]] = {}
    for agent in spaces:
        groups = groups_by_stem.setdefault(stem(agent), [])
        alike = next((group for group in groups if spaces[group[0]] == spaces[agent]), None)
        if alike:
            alike.append(agent)
        else:
            groups.append([agent])

    assignments = []
    for name, groups in groups_by_stem.items():
        is_free = len(groups) == 1 and name not in used_names
        for group in groups:
            assignments.append(Assignment(name if is_free else group[0], tuple(group)))
    clash = next((assignment for assignment in assignments if assignment.name in used_names), None)
    if clash:
        raise InputError(
            f"multi_agent.policies has a policy {clash.name} that does not play the agent of that "
            "name; rename it"
        )
    return assignments


def _check_count(assignments: Sequence[Assignment]) -> None:
    if all(assignment.fixed for assignment in assignments):
        raise InputError("every policy of multi_agent.policies is fixed; leave one to be trained")
    if len(assignments) > _MOST_POLICIES:
        raise InputError(
            f"the agents have {len(assignments):,} policies; let them share at most "
            f"{_MOST_POLICIES} in multi_agent.policies"
        )


def _named_sides(
    named: Sequence[Sequence[str]], agents: Sequence[str], learning: Sequence[str]
) -> list[Side]:
    sides = []
    for patterns in named:
        members = [a for a in _matching(patterns, agents, "multi_agent.teams") if a in learning]
        if members:
            sides.append(Side(members[0], tuple(members)))
    _refuse_overlap(sides, "multi_agent.teams")
    placed = {agent for side in sides for agent in side.agents}
    left_out = [agent for agent in learning if agent not in placed]
    if left_out or len(named) == 1:
        fault = f"leaves out {listed(left_out)}" if left_out else "needs two sides"
        raise InputError(
            f"multi_agent.teams {fault}; give each side as a list, as in [[north, south], [east, "
            "west]]. If all agents work together, set multi_agent.opponents=none instead"
        )
    return sides


def _default_sides(learning: Sequence[str]) -> list[Side]:
    """A side for each stem. If all agents have the same one, each plays for itself."""
    agents_by_stem: dict[str, list[str]] = {}
    for agent in learning:
        agents_by_stem.setdefault(stem(agent), []).append(agent)
    if len(agents_by_stem) == 1:
        return [Side(agent, (agent,)) for agent in learning]
    return [Side(name, tuple(agents)) for name, agents in agents_by_stem.items()]
