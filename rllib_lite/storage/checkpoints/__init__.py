"""A checkpoint's tensors, as safetensors files. docs/formats.md describes them.

One file holds the policy and its spec, which is all that acting needs. A second holds the
algorithm's state, such as optimisers and critics. Of sharded learners, each writes its rows to a
shard beside each of the two.
"""

from rllib_lite.storage.checkpoints.reading import read_state, read_weights
from rllib_lite.storage.checkpoints.state import State, section, weights_digest
from rllib_lite.storage.checkpoints.writing import StateWriter

__all__ = ["State", "StateWriter", "read_state", "read_weights", "section", "weights_digest"]
