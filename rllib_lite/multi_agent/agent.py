"""The `Agent` of a run on a PettingZoo environment, whose policy is a set of control policies.

This module only puts the parts together. `agents/base.py` has the protocols that they implement.
"""

from typing import Any

from rllib_lite.agents.base import Agent
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import MultiAgentConfig
from rllib_lite.control.offline_data import LoggedSteps
from rllib_lite.multi_agent.checks import MultiAgentChecks
from rllib_lite.multi_agent.monitoring import MultiAgentMonitor
from rllib_lite.multi_agent.policies import MultiAgentPolicies


def multi_agent(config: Config, settings: MultiAgentConfig) -> Agent[Any]:
    """The agent of a run whose section `multi_agent` is `settings`."""
    return Agent(
        checks=MultiAgentChecks(config, settings),
        policies=MultiAgentPolicies(config, settings),
        monitor=MultiAgentMonitor(config),
        offline_data=LoggedSteps(config),  # Never asked, since such a config has no `offline`.
        is_large=False,
        step_name="steps of a policy",
        pool_size=settings.pool_size if settings.opponents else 0,
    )
