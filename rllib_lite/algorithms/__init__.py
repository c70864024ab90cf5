"""The `Algorithm` seam, the built-in algorithms, and what is done round them.

The names below are for an algorithm of your own. docs/algorithms.md shows how to write one.
"""

from rllib_lite.algorithms.advantages import gae
from rllib_lite.algorithms.base import Algorithm, Experience
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.samples import Prediction
from rllib_lite.config.algorithms import AlgorithmSettings

__all__ = ["Algorithm", "AlgorithmSettings", "Experience", "Learner", "Prediction", "gae"]
