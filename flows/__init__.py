"""Prefect flows: what runs in which order."""

import rllib_lite.tasks  # noqa: F401  Turns Prefect's usage reports off before it is imported.
from rllib_lite.flows.evaluation import evaluate
from rllib_lite.flows.training import train

__all__ = ["evaluate", "train"]
