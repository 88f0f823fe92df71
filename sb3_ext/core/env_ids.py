"""Our own envs' ids."""

from typing import Any

L2M = "L2M2019-v0"
OBSTACLE_TOWER = "sb3_ext/ObstacleTower-v0"
_SCRATCH: dict[str, Any] = {"entry_point": "sb3_ext.envs.tasks.scratch:ScratchAssistEnv", "max_episode_steps": 100}
_ENVS: dict[str, dict[str, Any]] = {
    L2M: {"entry_point": "sb3_ext.envs.tasks.l2m:L2M2019Env"},
    "FetchPickAndPlaceRotated-v0": {"entry_point": "sb3_ext.envs.tasks.fetch:RotatedPickAndPlace", "max_episode_steps": 50},
    "sb3_ext/CartPoleNoVel-v1": {
        "entry_point": "sb3_ext.envs.tasks.partial:CartPoleWithoutVelocities",
        "max_episode_steps": 500,
    },
    OBSTACLE_TOWER: {"entry_point": "sb3_ext.envs.adapters.obstacle_tower:launch"},
    "sb3_ext/ScratchAssist-v0": _SCRATCH,
    "sb3_ext/ScratchAssistPeople-v0": {**_SCRATCH, "entry_point": "sb3_ext.envs.tasks.scratch_people:ScratchAssistPeopleEnv"},
    "sb3_ext/ScratchAssistStatic-v0": {**_SCRATCH, "kwargs": {"form": "static"}},
    "sb3_ext/ScratchAssistTwoRobots-v0": {**_SCRATCH, "kwargs": {"form": "two_robots"}},
}


def registration_of(env_id: str) -> dict[str, Any] | None:
    """The arguments of ``gymnasium.register``, if the id is ours."""
    return _ENVS.get(env_id)


def register_envs(prefix: str = "sb3_ext/") -> None:
    """Register our envs whose ids start with ``prefix``. By default, ids outside our namespace wait until asked for."""
    import gymnasium as gym

    for env_id, arguments in _ENVS.items():
        if env_id.startswith(prefix) and env_id not in gym.registry:
            gym.register(env_id, **arguments)
