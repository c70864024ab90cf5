"""Making environments and stepping many of them side by side."""

from rllib_lite.envs.finite import FiniteVectorEnv, LogWriter
from rllib_lite.envs.members import Exhausted
from rllib_lite.envs.sentinels import check_nan_observation, generate_nan_observation

__all__ = [
    "Exhausted",
    "FiniteVectorEnv",
    "LogWriter",
    "check_nan_observation",
    "generate_nan_observation",
]
