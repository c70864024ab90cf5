"""The `Agent` of a control run, whose policy is a network from observations to actions.

This module only puts the parts together. `agents/base.py` has the protocols that they implement.
"""

from typing import Any

from rllib_lite.agents.base import Agent
from rllib_lite.config import Config
from rllib_lite.control.checks import ControlChecks
from rllib_lite.control.monitoring import ControlMonitor
from rllib_lite.control.offline_data import LoggedSteps
from rllib_lite.control.policies import ControlPolicies


def control_agent(config: Config) -> Agent[Any]:
    """The agent of a run that has no `language` section."""
    return Agent(
        checks=ControlChecks(config),
        policies=ControlPolicies(config),
        monitor=ControlMonitor(config),
        offline_data=LoggedSteps(config),
        is_large=False,  # A small network steps fastest on one thread of a CPU.
        step_name="steps",
    )
