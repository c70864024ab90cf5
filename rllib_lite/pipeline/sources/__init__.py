"""The `Source` seam: which stages make an iteration's data."""

from rllib_lite.config import Config
from rllib_lite.pipeline.sources.base import Source
from rllib_lite.pipeline.sources.dyna import Dyna
from rllib_lite.pipeline.sources.logged import Logged
from rllib_lite.pipeline.sources.rollouts import Rollouts


def source_for(config: Config) -> Source:
    """The one place that chooses a kind of source."""
    if config.offline:
        return Logged(config, config.offline)
    rollouts = Rollouts(config)
    return Dyna(config, config.dynamics, rollouts) if config.dynamics else rollouts
