"""Prefect flows: what runs in which order."""

import importlib
from typing import TYPE_CHECKING, Any

import rllib_lite.telemetry  # noqa: F401

if TYPE_CHECKING:
    from rllib_lite.flows.evaluation import evaluate
    from rllib_lite.flows.retraining import retrain
    from rllib_lite.flows.server import prefect_server
    from rllib_lite.flows.sweeping import sweep
    from rllib_lite.flows.training import run_training, train

__all__ = ["evaluate", "prefect_server", "retrain", "run_training", "sweep", "train"]
_MODULES = {
    "evaluate": "evaluation",
    "prefect_server": "server",
    "retrain": "retraining",
    "sweep": "sweeping",
}


def __getattr__(name: str) -> Any:
    """Late, so that a command can start the embedded server before it imports Prefect."""
    if name not in __all__:
        raise AttributeError(f"module {__name__} has no attribute {name}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'training')}"), name)
