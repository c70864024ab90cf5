"""Resource pools and worker groups on Ray, in verl's single-controller model. Knows no RL.

Ray is imported when it is first needed, not with this package.
"""

from rllib_lite.cluster.dispatch import Dispatch, register
from rllib_lite.cluster.group import RayClassWithInitArgs, RayWorkerGroup
from rllib_lite.cluster.pool import RayResourcePool
from rllib_lite.cluster.worker import Worker

__all__ = [
    "Dispatch",
    "RayClassWithInitArgs",
    "RayResourcePool",
    "RayWorkerGroup",
    "Worker",
    "register",
]
