"""Prefect tasks: a few lines of retry and cache policy round each stage function.

Those named here are for an iteration of your own. docs/testing.md has an example.
"""

import rllib_lite.telemetry  # noqa: F401
from rllib_lite.runtime.outcome import Outcome
from rllib_lite.runtime.run import Run
from rllib_lite.tasks.stages import collect, filter, persist, train

__all__ = ["Outcome", "Run", "collect", "filter", "persist", "train"]
