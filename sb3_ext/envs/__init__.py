"""``make_vec_env``, and the adapters that give other env APIs Gymnasium's interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_ext.core.env_ids import register_envs
from sb3_ext.envs.adapters.assistive_gym import AssistiveGymEnv
from sb3_ext.envs.adapters.obstacle_tower import ObstacleTowerEnv
from sb3_ext.envs.adapters.pettingzoo_env import ObserveState, PettingZooEnv
from sb3_ext.envs.adapters.split_agents import SplitAgents
from sb3_ext.envs.adapters.tuple_agents import TupleAgents
from sb3_ext.envs.tasks.action_repeat import ActionRepeat
from sb3_ext.envs.tasks.l2m import L2MShapedReward
from sb3_ext.envs.tasks.muscle_groups import MuscleGroups
from sb3_ext.envs.tasks.myo_leg import MirroredGait
from sb3_ext.envs.tasks.partial import MiniGridView, VisitedRooms

if TYPE_CHECKING:
    from sb3_ext.envs.factory import make_vec_env
    from sb3_ext.envs.vec.gymnasium_vector import GymnasiumVecEnv
    from sb3_ext.envs.vec.remote import RemoteVecEnv, serve_envs

__all__ = [
    "ActionRepeat",
    "AssistiveGymEnv",
    "GymnasiumVecEnv",
    "L2MShapedReward",
    "MiniGridView",
    "MirroredGait",
    "MuscleGroups",
    "ObserveState",
    "ObstacleTowerEnv",
    "PettingZooEnv",
    "RemoteVecEnv",
    "SplitAgents",
    "TupleAgents",
    "VisitedRooms",
    "make_vec_env",
    "serve_envs",
]

# Imported on first use, since they need torch and env workers do not.
_HOMES = {
    "make_vec_env": "factory",
    "GymnasiumVecEnv": "vec.gymnasium_vector",
    "RemoteVecEnv": "vec.remote",
    "serve_envs": "vec.remote",
}

register_envs()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
