"""Making the `PolicySet` with which a run of several agents begins."""

from collections.abc import Sequence

from rllib_lite.agents.starting_weights import take_weights
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import MultiAgentConfig
from rllib_lite.control.other_heads import for_head_of
from rllib_lite.multi_agent.games.trial import GameTraits
from rllib_lite.multi_agent.other_runs import agents_by_run
from rllib_lite.multi_agent.policy_set import (
    GlobalState,
    NamedPolicy,
    Networks,
    PolicySet,
    load_networks,
    policy_in,
    state_of,
)
from rllib_lite.multi_agent.roster import Assignment, Roster
from rllib_lite.multi_agent.training.central_critic import new_critic
from rllib_lite.policies.policy import Policy
from rllib_lite.storage.checkpoints import State, read_weights
from rllib_lite.storage.named_weights import weights_at
from rllib_lite.storage.places import place


def first_policies(
    config: Config, settings: MultiAgentConfig, game: GameTraits, seed: int, start: State | None
) -> PolicySet:
    """New policies for `game`, with the weights of `start` if given, and copies of fixed ones."""
    roster = Roster.of(settings, game.spaces)
    earlier = load_networks(start) if start else None
    members = []
    for assignment in roster.trained:
        assignment_seed = derive_seed(seed, "policy", assignment.name)
        member = _new_member(config, settings, game, assignment, assignment_seed, earlier)
        members.append(member)
    for run, agents in agents_by_run(settings, roster).items():
        members += _copies(run, agents)

    global_state: GlobalState | None = None
    if settings.critic == "central":
        global_state = "observations" if game.state_space is None else "state"
    return PolicySet(members, global_state)


def _new_member(
    config: Config,
    settings: MultiAgentConfig,
    game: GameTraits,
    assignment: Assignment,
    seed: int,
    earlier: Networks | None,
) -> NamedPolicy:
    first_agent = assignment.agents[0]
    spaces = game.spaces[first_agent]
    source = policy_in(earlier, first_agent) if earlier else None
    policy = Policy.for_run(
        config,
        spaces,
        seed,
        source.scaling if source else None,
        critic=settings.critic == "own",
        is_masked=not game.masked.isdisjoint(assignment.agents),
    )
    if source:
        weights = for_head_of(policy, state_of(source))
        take_weights(policy, weights, optional=("model.critic", "dynamics_model"))
    if settings.critic == "own":
        return NamedPolicy(assignment.name, assignment.agents, policy)

    critic_seed = derive_seed(seed, "central critic")
    critic = new_critic(
        config, game.global_state_space, spaces[0], len(assignment.agents), critic_seed
    )
    if isinstance(earlier, PolicySet):
        _take_over_critic(critic, assignment, earlier)
    return NamedPolicy(assignment.name, assignment.agents, policy, critic)


def _take_over_critic(critic: Policy, assignment: Assignment, earlier: PolicySet) -> None:
    """Give `critic` the weights of an `earlier` one that had the same agents and inputs, if any."""
    for member in earlier.trained:
        if (
            member.agents == assignment.agents
            and member.critic
            and member.critic.spec() == critic.spec()
        ):
            critic.load_state_dict(member.critic.state_dict())


def _copies(run: str, agents: Sequence[str]) -> list[NamedPolicy]:
    """The networks with which the last weights of `run` play `agents`."""
    networks = load_networks(read_weights(*weights_at(place(run))))
    agents_by_policy: dict[Policy, list[str]] = {}
    for agent in agents:
        agents_by_policy.setdefault(policy_in(networks, agent), []).append(agent)
    return [
        NamedPolicy(policy_agents[0], policy_agents, policy, copied_from=run)
        for policy, policy_agents in agents_by_policy.items()
    ]
