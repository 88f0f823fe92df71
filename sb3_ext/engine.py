"""What an algorithm of your own is built from. ``sb3_ext.register_algorithm`` then makes it known to the command line."""

from sb3_ext.algorithms.off_policy.extension import OffPolicyAlgorithm
from sb3_ext.algorithms.off_policy.replay import Batch
from sb3_ext.algorithms.tuned import ops
from sb3_ext.algorithms.tuned.actors import DeterministicActor, GaussianActor
from sb3_ext.algorithms.tuned.critics import Critics
from sb3_ext.algorithms.tuned.network import Network

__all__ = ["Batch", "Critics", "DeterministicActor", "GaussianActor", "Network", "OffPolicyAlgorithm", "ops"]
