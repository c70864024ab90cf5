"""A run's settings and their loading. Imports nothing heavy, so any part may import it."""

from rllib_lite.config.loading import load_config
from rllib_lite.config.schema import Config

__all__ = ["Config", "load_config"]
