"""Building environments, and adapters that make other kinds look like Gymnasium's."""

from sb3_ext.core.env_ids import register_envs
from sb3_ext.envs.adapters.assistive_gym import AssistiveGymEnv
from sb3_ext.envs.adapters.obstacle_tower import ObstacleTowerEnv
from sb3_ext.envs.adapters.pettingzoo_env import ObserveState, PettingZooEnv
from sb3_ext.envs.adapters.split_agents import SplitAgents
from sb3_ext.envs.factory import make_vec_env
from sb3_ext.envs.tasks.l2m import L2MShapedReward
from sb3_ext.envs.tasks.partial import MiniGridView, VisitedRooms
from sb3_ext.envs.vec.remote import RemoteVecEnv, serve_envs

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
