"""Choosing the kind of `Agent` that a config asks for."""

from typing import Any

from rllib_lite.agents.base import Agent
from rllib_lite.config import Config
from rllib_lite.control.agent import control_agent
from rllib_lite.language.agent import language_agent


def agent_for(config: Config) -> Agent[Any]:
    """The one place that chooses a kind of agent."""
    if config.language:
        return language_agent(config, config.language)
    return control_agent(config)
