"""Prefect tasks: a few lines of retry and cache policy round each stage function.

The tasks exported here are for an iteration of your own. docs/testing.md has an example.
"""

import rllib_lite.base.telemetry  # noqa: F401
from rllib_lite.pipeline.outcome import Outcome
from rllib_lite.pipeline.run import Run
from rllib_lite.tasks.public import collect, filter, persist, train

__all__ = ["Outcome", "Run", "collect", "filter", "persist", "train"]
