"""Sources, which make the data that an iteration trains on.

base.py has the `Source` protocol. Its kinds are rollouts of the policy, DYNA and offline logs.
"""

from rllib_lite.config import Config
from rllib_lite.pipeline.sources.base import Source
from rllib_lite.pipeline.sources.dyna import Dyna
from rllib_lite.pipeline.sources.logged import Logged
from rllib_lite.pipeline.sources.rollouts import Rollouts


def source_for(config: Config) -> Source:
    """Return the run's source. This is the one place that chooses among the kinds."""
    if config.offline:
        return Logged(config, config.offline)
    rollouts = Rollouts(config)
    return Dyna(config, config.dynamics, rollouts) if config.dynamics else rollouts
