"""Whether another run's weights can play agents of this game, going by their policy spec alone.

Such weights are a fixed policy, an opponent, a baseline or the start of this run. They may come
from a run of several agents, or from one of a single agent with the same spaces.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator

from rllib_lite.agents.base import Traits
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.config.sections.multi_agent import MultiAgentConfig, names_a_run
from rllib_lite.control.starting import check_start
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.multi_agent.games.trial import GameTraits
from rllib_lite.multi_agent.roster import Roster
from rllib_lite.storage.named_weights import weights_at
from rllib_lite.storage.places import place
from rllib_lite.storage.state_files import PolicySpec, read_policy_spec
from rllib_lite.tables.data_set import MissingDataError


def trained_specs(spec: PolicySpec) -> list[PolicySpec]:
    """The spec of each policy that the run of `spec` has trained."""
    if "members" not in spec:
        return [spec]
    return [member["policy"] for member in spec["members"] if not member["copied_from"]]


def spec_for(agent: str, spec: PolicySpec) -> PolicySpec:
    """The spec of the policy with which the weights of `spec` play `agent`."""
    if "members" not in spec:
        return spec
    for member in spec["members"]:
        if agent in member["agents"] and not member["copied_from"]:
            return member["policy"]
    raise StartingWeightsError(f"that run has trained no policy for {agent}. Give one that has")


def check_can_play(
    spec: PolicySpec, agents: Iterable[str], game: GameTraits, model: ModelConfig | None = None
) -> None:
    """Refuse the weights of `spec` unless they suit all `agents`, and any `model` that is given."""
    for agent in agents:
        policy_spec = spec_for(agent, spec)
        stored_model = ModelConfig(**policy_spec.get("model", {}))
        try:
            check_start(model or stored_model, policy_spec, Traits(*game.spaces[agent]))
        except StartingWeightsError as error:
            raise StartingWeightsError(f"for {agent}, {error.reason}") from None
        if agent in game.masked and not policy_spec["action_mask"]:
            raise StartingWeightsError(
                f"{agent} has an action mask, and they were trained without one. Give a run that "
                "had it"
            )


def agents_by_run(settings: MultiAgentConfig, roster: Roster) -> dict[str, list[str]]:
    """For each other run that `settings` names, the agents that it may have to play."""
    agents: dict[str, list[str]] = {}
    for assignment in roster.assignments:
        if assignment.fixed and names_a_run(assignment.fixed):
            agents.setdefault(assignment.fixed, []).extend(assignment.agents)
    for opponent in dict.fromkeys(settings.opponents):
        if names_a_run(opponent):
            agents.setdefault(opponent, []).extend(roster.learning_agents)
    return agents


def check_named_runs(settings: MultiAgentConfig, roster: Roster, game: GameTraits) -> None:
    """Refuse a fixed policy or an opponent whose weights cannot play its agents."""
    for run, agents in agents_by_run(settings, roster).items():
        if not place(run).exists():  # `named_run_digests` refuses it, unless it has been copied.
            continue
        storage, weights = weights_at(place(run))
        try:
            check_can_play(read_policy_spec(storage.fetch(weights)), agents, game)
        except StartingWeightsError as error:
            raise InputError(
                f"multi_agent names {run}, whose weights cannot play here: {error.reason}"
            ) from None


def named_run_digests(settings: MultiAgentConfig) -> dict[str, str]:
    """For each setting that names other runs, a digest of its value and of their weights."""
    digests = {}
    for key, players in settings.fixed_players.items():
        weights = list(_weights_digests(key, players))
        if weights:
            value = settings.model_dump(mode="json")[key.removeprefix("multi_agent.")]
            text = json.dumps([value, weights], sort_keys=True)
            digests[key] = hashlib.sha256(text.encode()).hexdigest()
    return digests


def _weights_digests(key: str, players: Iterable[str]) -> Iterator[str]:
    for run in filter(names_a_run, players):
        if not place(run).exists():
            names = "current, pool, random, none" if key.endswith("opponents") else "random"
            raise MissingDataError(
                f"{key} names {run}, which does not exist. It takes {names}, a function as "
                "module:function, or a run directory."
            )
        _, weights = weights_at(place(run))
        yield weights.digest
