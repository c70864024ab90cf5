"""Prefect flows: what runs in which order.

Each flow is imported when it is first used, since Prefect takes a tenth of a second to define one.
"""

import importlib
from typing import TYPE_CHECKING, Any

import rllib_lite.base.telemetry  # noqa: F401

if TYPE_CHECKING:
    from rllib_lite.flows.evaluation import evaluate
    from rllib_lite.flows.retraining import retrain
    from rllib_lite.flows.sweeping import sweep
    from rllib_lite.flows.training import run_training, train
    from rllib_lite.flows.tuning import tune
    from rllib_lite.hosting.server import prefect_server

__all__ = ["evaluate", "prefect_server", "retrain", "run_training", "sweep", "train", "tune"]

_MODULES = {
    "evaluate": "rllib_lite.flows.evaluation",
    "prefect_server": "rllib_lite.hosting.server",
    "retrain": "rllib_lite.flows.retraining",
    "run_training": "rllib_lite.flows.training",
    "sweep": "rllib_lite.flows.sweeping",
    "train": "rllib_lite.flows.training",
    "tune": "rllib_lite.flows.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
