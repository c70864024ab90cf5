"""The algorithms that update a policy, and the machinery that runs them on a learner.

`ppo.py` and `off_policy/` have the built-in algorithms, `trainer.py` runs any algorithm, and
`backends/` compute gradients. The names below are for an algorithm of your own, and
docs/algorithms.md shows how to write one.
"""

from rllib_lite.algorithms.advantages import gae
from rllib_lite.algorithms.base import Algorithm, Experience
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.networks import Network
from rllib_lite.algorithms.off_policy.replay import StoredSteps, Transitions
from rllib_lite.algorithms.off_policy.updates import repeat
from rllib_lite.algorithms.samples import Prediction
from rllib_lite.config.sections.algorithms import AlgorithmSettings, OfflineSettings, ReplaySettings

__all__ = [
    "Algorithm",
    "AlgorithmSettings",
    "Experience",
    "Learner",
    "Network",
    "OfflineSettings",
    "Prediction",
    "ReplaySettings",
    "StoredSteps",
    "Transitions",
    "gae",
    "repeat",
]
