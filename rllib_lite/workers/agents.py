"""Choosing the kind of `Agent` that a config asks for.

An `Agent` holds all that differs between control tasks, games of several agents and language
models: what the policy is, and how it is tried, played and exported.
"""

from typing import Any

from rllib_lite.agents.base import Agent
from rllib_lite.config import Config
from rllib_lite.control.agent import control_agent
from rllib_lite.language.agent import language_agent
from rllib_lite.multi_agent.agent import multi_agent


def agent_for(config: Config) -> Agent[Any]:
    """The agent for `config`. No other code asks which kind of run it is."""
    if config.language:
        return language_agent(config, config.language)
    if config.multi_agent:
        return multi_agent(config, config.multi_agent)
    return control_agent(config)
