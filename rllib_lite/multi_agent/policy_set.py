"""`PolicySet`: all networks of a run of several agents, which are saved and loaded as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from rllib_lite.policies.policy import Policy
from rllib_lite.storage.checkpoints import State
from rllib_lite.storage.state_files import PolicySpec

GlobalState = Literal["state", "observations"]
"""What central critics see of a game: the environment's `state()`, or all observations."""


class NamedPolicy(nn.Module):
    """One network of a set, and the agents that it plays.

    Args:
        name: The policy's name.
        agents: The agents that it plays.
        policy: The network that acts. It includes the critic, unless that is central.
        critic: A central critic, as `training/central_critic.py` makes it.
        copied_from: For a network that is not trained, the run that the config names for it.
    """

    def __init__(
        self,
        name: str,
        agents: Sequence[str],
        policy: Policy,
        critic: Policy | None = None,
        copied_from: str | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.agents = tuple(agents)
        self.policy = policy
        self.critic = critic
        self.copied_from = copied_from

    def spec(self) -> PolicySpec:
        """All that `from_spec` needs to build this member again, as JSON."""
        return {
            "name": self.name,
            "agents": list(self.agents),
            "policy": self.policy.spec(),
            "critic": self.critic.spec() if self.critic else None,
            "copied_from": self.copied_from,
        }

    @classmethod
    def from_spec(cls, spec: PolicySpec) -> NamedPolicy:
        """The member that `spec` describes, with new weights that the caller then replaces."""
        critic = Policy.from_spec(spec["critic"]) if spec["critic"] else None
        policy = Policy.from_spec(spec["policy"])
        return cls(spec["name"], spec["agents"], policy, critic, spec["copied_from"])


class PolicySet(nn.Module):
    """The policies that a run trains, and its copies of those that it takes from other runs.

    With the copies in every checkpoint, nothing that happens to the other runs can change this one.
    """

    def __init__(self, members: Sequence[NamedPolicy], global_state: GlobalState | None) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.global_state = global_state
        self.trained = [member for member in members if not member.copied_from]

    def spec(self) -> PolicySpec:
        """The policy spec: all that `load_networks` needs to build this set again, as JSON."""
        members = [member.spec() for member in self.members]
        return {"members": members, "global_state": self.global_state}

    def policy_of(self, agent: str, copied_from: str | None = None) -> Policy:
        """The trained network that plays `agent`, or the one that is `copied_from` another run."""
        for member in self.members:
            if member.copied_from == copied_from and agent in member.agents:
                return member.policy
        raise KeyError(agent)


Networks = PolicySet | Policy
"""The weights of any run that can play agents. A single agent's policy plays whichever it fits."""


def load_networks(state: State) -> Networks:
    """The networks of a checkpoint, on the CPU."""
    networks: Networks
    if "members" in state.spec:
        members = [NamedPolicy.from_spec(spec) for spec in state.spec["members"]]
        networks = PolicySet(members, state.spec["global_state"])
    else:
        networks = Policy.from_spec(state.spec)
    networks.load_state_dict(state.weights)
    return networks


def policy_in(networks: Networks, agent: str) -> Policy:
    """The network with which another run, or an earlier checkpoint, plays `agent`."""
    return networks.policy_of(agent) if isinstance(networks, PolicySet) else networks


def state_of(policy: Policy) -> State:
    """One policy as the checkpoint of a single agent's run would have it."""
    tensors = {f"policy.{name}": tensor for name, tensor in policy.state_dict().items()}
    return State(tensors, policy.spec())
