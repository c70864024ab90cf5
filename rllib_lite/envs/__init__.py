"""Making environments and stepping many of them side by side.

Training makes them with `factory.py` and steps them through the environment slots of `slots.py`.
The names exported here are for users who step environments over a finite data set themselves.
"""

from rllib_lite.envs.finite.members import Exhausted
from rllib_lite.envs.finite.vector_env import FiniteVectorEnv, LogWriter
from rllib_lite.envs.sentinels import check_nan_observation, generate_nan_observation

__all__ = [
    "Exhausted",
    "FiniteVectorEnv",
    "LogWriter",
    "check_nan_observation",
    "generate_nan_observation",
]
