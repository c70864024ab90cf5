"""The `Agent` seam: what a policy is made of, and how it is tried, played and exported."""

from rllib_lite.agents.base import Agent
from rllib_lite.agents.control.agent import ControlAgent
from rllib_lite.agents.language.agent import LanguageAgent
from rllib_lite.config import Config


def agent_for(config: Config) -> Agent:
    """The one place that chooses a kind of agent."""
    return LanguageAgent(config, config.language) if config.language else ControlAgent(config)
