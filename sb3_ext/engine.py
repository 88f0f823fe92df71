"""The building blocks for an algorithm of your own. ``sb3_ext.register_algorithm`` adds it to the command line."""

from sb3_ext.nn import ops
from sb3_ext.nn.actors import DeterministicActor, GaussianActor
from sb3_ext.nn.critics import Critics
from sb3_ext.nn.network import Network
from sb3_ext.training.off_policy.extension import CustomOffPolicyAlgorithm
from sb3_ext.training.off_policy.replay import Batch

__all__ = ["Batch", "Critics", "CustomOffPolicyAlgorithm", "DeterministicActor", "GaussianActor", "Network", "ops"]
