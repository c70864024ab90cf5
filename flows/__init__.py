"""Prefect flows: what runs in which order."""

import rllib_lite.base.telemetry  # noqa: F401
from rllib_lite.flows.evaluation import evaluate
from rllib_lite.flows.retraining import retrain
from rllib_lite.flows.sweeping import sweep
from rllib_lite.flows.training import run_training, train
from rllib_lite.hosting.server import prefect_server

__all__ = ["evaluate", "prefect_server", "retrain", "run_training", "sweep", "train"]
