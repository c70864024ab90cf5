"""Choosing the kind of `Agent` that a config asks for."""

from rllib_lite.agents.base import Agent
from rllib_lite.config import Config
from rllib_lite.control.agent import ControlAgent
from rllib_lite.language.agent import LanguageAgent


def agent_for(config: Config) -> Agent:
    """The one place that chooses a kind of agent."""
    return LanguageAgent(config, config.language) if config.language else ControlAgent(config)
