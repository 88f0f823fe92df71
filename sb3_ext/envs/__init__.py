"""Building environments, and adapters that make other kinds look like Gymnasium's."""

from sb3_ext.envs.factory import make_vec_env
from sb3_ext.envs.l2m import L2MShapedReward
from sb3_ext.envs.pettingzoo_env import PettingZooEnv
from sb3_ext.envs.split_agents import SplitAgents

__all__ = ["L2MShapedReward", "PettingZooEnv", "SplitAgents", "make_vec_env"]
