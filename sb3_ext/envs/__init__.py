"""Building environments, and adapters that make other kinds look like Gymnasium's."""

from sb3_ext.base.env_ids import register_envs
from sb3_ext.envs.assistive.assistive_gym import AssistiveGymEnv
from sb3_ext.envs.factory import make_vec_env
from sb3_ext.envs.l2m import L2MShapedReward
from sb3_ext.envs.obstacle_tower import ObstacleTowerEnv
from sb3_ext.envs.partial import MiniGridView, VisitedRooms
from sb3_ext.envs.pettingzoo_env import ObserveState, PettingZooEnv
from sb3_ext.envs.remote import RemoteVecEnv, serve_envs
from sb3_ext.envs.split_agents import SplitAgents

__all__ = [
    "AssistiveGymEnv",
    "L2MShapedReward",
    "MiniGridView",
    "ObserveState",
    "ObstacleTowerEnv",
    "PettingZooEnv",
    "RemoteVecEnv",
    "SplitAgents",
    "VisitedRooms",
    "make_vec_env",
    "serve_envs",
]

register_envs()
