"""Choosing values for the settings that the user left unset.

A run that has begun keeps the values that it began with, whatever the defaults are today. A new
run takes its model's settings from its starting weights, and the rest as suits that model.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from rllib_lite.agents.base import Traits
from rllib_lite.base.spaces import Spaces, space_from_json
from rllib_lite.config import Config
from rllib_lite.config.defaults import value_at
from rllib_lite.config.kinds import Kind, kind_at
from rllib_lite.config.loading import with_defaults
from rllib_lite.envs.games import SeveralAgentsError
from rllib_lite.pipeline.checks.trial import Trial, try_out
from rllib_lite.pipeline.origins import starting_spec
from rllib_lite.pipeline.steering import differences
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Place
from rllib_lite.storage.state_files import PolicySpec
from rllib_lite.workers.agents import agent_for

_log = logging.getLogger(__name__)


def with_stored_defaults(
    config: Config, stored: Mapping[str, Any], stored_unset: Collection[str]
) -> Config:
    """Return `config` with a stored run's value for each setting that both leave unset.

    `stored` is that run's config as JSON, and `stored_unset` lists the keys that it left unset.
    """
    if value_at(stored, "algorithm.type") != config.algorithm.type:
        return config
    values = {key: value_at(stored, key) for key in stored_unset}
    return with_defaults(config, {key: value for key, value in values.items() if value is not ...})


def settle_and_try_out(
    requested: Config, history: History, origin: Place | None, *, strict: bool = False
) -> tuple[Config, Trial]:
    """Choose the unset settings, and try the result out. Returns the config and its trial.

    Args:
        requested: The user's config.
        history: The journal of the run directory, which is empty for a new run.
        origin: What `--from` names.
        strict: Raise an exception from the environment, and do not leave it to the workers.
    """
    if history.has_begun:
        stored = history.config.model_dump(mode="json")
        config = with_stored_defaults(requested, stored, history.inputs.unset)
        trial = try_out(config, history.inputs.env_spaces, history.data.columns, strict=strict)
        if not history.inputs.start:
            _warn_of_old_defaults(requested, config, trial.traits)
        return config, trial

    start_spec = starting_spec(history, origin)
    try:
        return _settle_new(requested, start_spec, strict)
    except SeveralAgentsError:
        if requested.multi_agent:
            raise
    return _settle_new(_with_several_agents(requested), start_spec, strict)


def _with_several_agents(config: Config) -> Config:
    """`config` with the section `multi_agent`, if the user has not written one."""
    return with_defaults(config, {"multi_agent": {}})


def _settle_new(
    requested: Config, start_spec: PolicySpec | None, strict: bool
) -> tuple[Config, Trial]:
    """Like `settle_and_try_out`, for a new run. `start_spec` is that of its starting weights."""
    inherited = {}
    columns = None
    spaces = None
    if start_spec:
        inherited = agent_for(requested).checks.starting_settings(start_spec)
        columns = start_spec.get("columns")
        spaces = _inherited_spaces(requested, start_spec)
    config = with_defaults(requested, inherited)
    config = with_defaults(config, agent_for(config).checks.defaults(Traits()) | inherited)
    # Without its trial, nobody could tell whether a game is competitive.
    trial = try_out(config, spaces, columns, strict=strict or bool(config.multi_agent))
    # Choose again, since only the trial has shown what the environment observes.
    config = with_defaults(config, agent_for(config).checks.defaults(trial.traits) | inherited)
    return config, trial


def _inherited_spaces(config: Config, start_spec: PolicySpec) -> Spaces | None:
    """The spaces of the starting weights, if the run would otherwise guess its own from a table.

    A guess follows the extremes of the logged actions, and so changes as the log grows.
    """
    offline = config.offline
    if not (offline and config.can_estimate and start_spec.get("columns")):
        return None
    if offline.action_space or offline.observation_space:
        return None
    observation_space = space_from_json(start_spec["observation_space"])
    return observation_space, space_from_json(start_spec["action_space"])


def _warn_of_old_defaults(requested: Config, config: Config, traits: Traits) -> None:
    if config.multi_agent:
        if traits.observation_space is None:  # The trial has failed, and the defaults go by it.
            return
        requested = _with_several_agents(requested)
    with_current_defaults = with_defaults(requested, agent_for(requested).checks.defaults(traits))
    changes = differences(
        config.model_dump(mode="json"), with_current_defaults.model_dump(mode="json")
    )
    # env.inner_action_bounds matters to so few runs that naming it would only puzzle.
    keys = [change.key for change in changes if not change.key.startswith("env.")]
    keys = [key for key in keys if kind_at(config, key) != Kind.OPERATING]
    if keys:
        _log.warning(
            "This run keeps the defaults that it began with, which are no longer today's: %s. For "
            "a run with today's, give another --run-dir.",
            ", ".join(keys),
        )
