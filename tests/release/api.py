"""The Python interface: names, arguments, members, the attributes of objects, and env ids."""

import inspect
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

import sb3_ext
import sb3_ext.envs
from sb3_ext.cli import main
from tests.release.envs import TWO_AGENTS, Noise
from tests.release.signatures import describe_call, function_parameters, method_parameters

MODULES = ("sb3_ext", "sb3_ext.callbacks", "sb3_ext.envs", "sb3_ext.optim")
# These are registered only when they are asked for.
IDS_OUTSIDE_THE_NAMESPACE = ("FetchPickAndPlaceRotated-v0", "mpe2/simple_spread_v4", "mamujoco/HalfCheetah-2x3")
# Their simulators cannot be installed beside the rest.
ABSENT_SIMULATORS = {
    "L2M2019-v0": "opensim",
    "sb3_ext/ObstacleTower-v0": "obstacle_tower_env",
    "assistive_gym/ScratchItchJacoHuman-v1": "assistive_gym",
}
_PROTOCOL_METHODS = ("__init__", "__len__", "__getitem__")
# They have no underscore, but the manual does not offer them: they serve the library's own loops.
_INTERNAL_MEMBERS = {
    "Option": ("has_succeeded", "has_ended"),
    "SplitPolicy": ("reads_raw", "as_batch", "predict_with", "has_state"),
}
# What the manual offers on objects, beside the arguments that they keep.
_DOCUMENTED_ATTRIBUTES = {
    "CheckpointCallback": ("stop_signal",),
    "EvalCallback": ("last_evaluation", "best_mean_reward", "last_mean_reward"),
    "PhaseTimerCallback": ("seconds",),
    "GAIL": ("discriminator",),
    "SplitAgents": ("agent_specs",),
    "DualPPO.policy": ("agents", "optimizer"),
    "DualPPO.rollout_buffer": ("agents",),
    "Demonstrations[0]": ("obs", "acts", "terminal", "rews"),
    "PrioritizedReplayBuffer.sample()": (
        "observations",
        "actions",
        "next_observations",
        "dones",
        "rewards",
        "discounts",
        "weights",
        "indices",
    ),
}


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def all_members(cls: type) -> list[str]:
    """Every member that could stand in for a pinned one, whichever class defines it."""
    return [name for name in dir(cls) if not name.startswith("_") or name in _PROTOCOL_METHODS]


def offered_members(cls: type) -> list[str]:
    """The members to pin: those that this library defines for its users. Other libraries answer for their own."""
    own = {name for base in cls.__mro__ if _package_of(base) == "sb3_ext" for name in vars(base)}
    own -= set(_INTERNAL_MEMBERS.get(cls.__name__, ()))
    return [name for name in all_members(cls) if name in own]


def describe_names(members_of: Callable[[type], list[str]]) -> dict[str, Any]:
    """What each public module exports. An object that several export is described under the first."""
    description: dict[str, Any] = {"exports": {}, "sb3_ext.cli.main": describe_call(function_parameters(main))}
    for module in map(import_module, MODULES):
        description["exports"][module.__name__] = list(module.__all__)
        for name in module.__all__:
            value = getattr(module, name)
            if name in description:
                continue
            if inspect.isclass(value):
                description[name] = _describe_class(value, members_of(value))
            elif callable(value):
                description[name] = describe_call(function_parameters(value))
    return description


def _describe_class(cls: type, members: list[str]) -> dict[str, Any]:
    bases = [base for base in cls.__mro__ if _package_of(base) not in ("sb3_ext", "abc", "typing")]
    description: dict[str, Any] = {"is a": [f"{_package_of(base)}.{base.__name__}" for base in bases if base is not object]}
    for name in members:
        if inspect.isfunction(getattr(cls, name)) or inspect.ismethod(getattr(cls, name)):
            description[name] = describe_call(method_parameters(cls, name))
    if issubclass(cls, BaseAlgorithm):
        description["policy_aliases"] = {name: _describe_policy(policy) for name, policy in cls.policy_aliases.items()}
    return description


def _describe_policy(cls: type) -> dict[str, Any]:
    """The defaults of ``policy_kwargs``. Only a model builds a policy, so positions do not count."""
    arguments = describe_call(policy_settings(cls))
    return {name: argument["default"] for name, argument in arguments.items() if "default" in argument}


def policy_settings(cls: type) -> list[inspect.Parameter]:
    """The arguments of a policy that are the user's to give, and not the model's."""
    models_own = ("use_sde", "n_central", "features", "latent_dim", "latent_distribution", "eval_latent_scale")
    parameters = method_parameters(cls, "__init__")
    return [each for each in parameters if each.default is not each.empty and each.name not in models_own]


def example_objects() -> dict[str, Any]:
    """An object of each class that has attributes to offer, and the objects that those return."""
    episodes = [{"obs": np.zeros((3, 4)), "acts": np.zeros((2, 2)), "terminal": False}]
    objects = {
        "A2C": sb3_ext.A2C("MlpPolicy", Noise()),
        "ACKTR": sb3_ext.ACKTR("MlpPolicy", Noise()),
        "PPO": sb3_ext.PPO("MlpPolicy", Noise()),
        "DualA2C": sb3_ext.DualA2C("MlpPolicy", Noise(), agents=TWO_AGENTS),
        "DualACKTR": sb3_ext.DualACKTR("MlpPolicy", Noise(), agents=TWO_AGENTS),
        "DualPPO": sb3_ext.DualPPO("MlpPolicy", Noise(), agents=TWO_AGENTS),
        "GAIL": sb3_ext.GAIL("MlpPolicy", Noise(), episodes),
        "GAC": sb3_ext.GAC("MlpPolicy", Noise(), buffer_size=10),
        "DDPG": sb3_ext.DDPG("MlpPolicy", Noise(), buffer_size=10),
        "DQN": sb3_ext.DQN("MlpPolicy", "CartPole-v1", buffer_size=10),
        "OptionA3C": sb3_ext.OptionA3C("MlpPolicy", "CartPole-v1"),
        "AgentSpec": sb3_ext.AgentSpec(":", ":"),
        "Option": sb3_ext.Option(lambda obs: 0),
        "Demonstrations": sb3_ext.Demonstrations(episodes),
        "CheckpointCallback": sb3_ext.CheckpointCallback(),
        "EvalCallback": sb3_ext.EvalCallback("CartPole-v1"),
        "PhaseTimerCallback": sb3_ext.PhaseTimerCallback(),
        "PrioritizedReplayBuffer": _filled_buffer(),
        "SplitAgents": sb3_ext.envs.SplitAgents(Noise(), TWO_AGENTS),
    }
    objects["evaluate()"] = sb3_ext.evaluate(objects["PPO"], Noise(), n_episodes=1)
    objects["DualPPO.policy"] = objects["DualPPO"].policy
    objects["DualPPO.rollout_buffer"] = objects["DualPPO"].rollout_buffer
    objects["Demonstrations[0]"] = objects["Demonstrations"][0]
    objects["PrioritizedReplayBuffer.sample()"] = objects["PrioritizedReplayBuffer"].sample(1)
    return objects


def _filled_buffer() -> sb3_ext.PrioritizedReplayBuffer:
    env = Noise()
    buffer = sb3_ext.PrioritizedReplayBuffer(4, env.observation_space, env.action_space, "cpu")
    buffer.add(np.zeros((1, 4)), np.zeros((1, 4)), np.zeros((1, 2)), np.zeros(1), np.zeros(1), [{}])
    return buffer


def offered_attributes(label: str, example: Any) -> list[str]:
    """The attributes to pin: the documented ones and, for a public class, its properties and the arguments that it keeps."""
    names = set(_DOCUMENTED_ATTRIBUTES.get(label, ()))
    cls = type(example)
    if cls.__name__ in sb3_ext.__all__:
        names.update(name for name in offered_members(cls) if not callable(getattr(cls, name)))
        names.update(each.name for each in method_parameters(cls, "__init__") if hasattr(example, each.name))
    return sorted(name for name in names if not name.startswith("_"))


def env_ids() -> list[str]:
    """Those that can be built here."""
    registered = [env_id for env_id in gym.registry if env_id.startswith("sb3_ext/")]
    return [env_id for env_id in (*registered, *IDS_OUTSIDE_THE_NAMESPACE) if env_id not in ABSENT_SIMULATORS]


def describe_env(env_id: str) -> dict[str, Any]:
    """The shapes that a saved model needs and, for an env of this library's, its time limit and ``env_kwargs``."""
    with closing(sb3_ext.make_vec_env(env_id)) as env:
        description = {"observations": _shapes(env.observation_space), "actions": _shapes(env.action_space)}
        if env_id in gym.registry:
            description["time limit"] = gym.spec(env_id).max_episode_steps
            description["env_kwargs"] = _env_kwargs(env)
    return description


def _shapes(space: gym.Space) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _shapes(entry) for key, entry in space.items()}
    return f"{type(space).__name__}{space.shape}"


def _env_kwargs(env: VecEnv) -> dict[str, Any]:
    cls = type(env.get_attr("unwrapped")[0])
    own = [each for each in function_parameters(cls) if each.default is not each.empty]
    return {each.name: each.default for each in own}
