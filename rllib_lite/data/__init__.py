"""Batches of rollouts, in memory and as Arrow files."""

from rllib_lite.data.batch import Batch
from rllib_lite.data.proto import DataProto

__all__ = ["Batch", "DataProto"]
