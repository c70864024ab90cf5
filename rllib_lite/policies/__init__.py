"""Networks, action distributions and the policy that joins them."""

from rllib_lite.policies.cores import GRUCore, LSTMCore
from rllib_lite.policies.encoders import ConvNet, Encoder
from rllib_lite.policies.networks import FullyConnectedNet

__all__ = ["ConvNet", "Encoder", "FullyConnectedNet", "GRUCore", "LSTMCore"]
