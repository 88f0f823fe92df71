"""Building one env of a VecEnv. Env workers do this too, so it imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium import spaces

from sb3_ext.envs.adapters.pettingzoo_env import PettingZooEnv
from sb3_ext.envs.adapters.tuple_agents import TupleAgents, has_tuple_agents
from sb3_ext.envs.env_index import building_env
from sb3_ext.envs.monitor import PatientMonitor, monitor_path
from sb3_ext.envs.recorder import EpisodeRecorder

Env = TypeVar("Env")

VECTOR_RUNS_ALONE = (
    "A Gymnasium vector env steps all its envs itself, in this process. Leave out n_workers, python and any other "
    "vec_env_cls (--env-workers, --env-python and --vec-env)."
)


@dataclass(frozen=True)
class EnvBuilder:
    """Builds the env of a given index, from the arguments of ``make_vec_env`` that concern each env.

    :param is_recorded: Whether the env gets its ``EpisodeRecorder`` as soon as it is built.
    """

    constructor: Callable[[], Any]
    seed: int | None
    monitor_dir: str | None
    monitor_kwargs: dict[str, Any]
    wrapper_class: Callable[..., gym.Env] | None
    wrapper_kwargs: dict[str, Any]
    is_recorded: bool

    def __call__(self, index: int) -> gym.Env:
        with building_env(index):
            env = self.constructor()
        # With a wrapper, Tuple spaces may not mean several agents: it may merge them into one agent's spaces.
        env = as_gymnasium(TupleAgents(env) if self.wrapper_class is None and has_tuple_agents(env) else env)
        if self.seed is not None:
            env.action_space.seed(self.seed + index)
        env = PatientMonitor(env, monitor_path(self.monitor_dir, index), **self.monitor_kwargs)
        if self.wrapper_class is not None:
            env = self.wrapper_class(env, **self.wrapper_kwargs)
            if has_tuple_agents(env):
                raise ValueError(
                    "The wrapped env still has Tuples of observations and actions. For an agent on each member, build it as "
                    "sb3_ext.envs.TupleAgents(env), or in a config list that under pettingzoo_wrapper."
                )
        check_no_text(env.observation_space)
        if self.is_recorded:
            EpisodeRecorder(env)
        return env


def wrapped(env: Env, wrappers: Sequence[Callable[[Env], Env]]) -> Env:
    """``env`` inside each of ``wrappers``, the first innermost."""
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def with_pettingzoo_wrappers(
    constructor: Callable[..., Any], wrappers: Sequence[Callable[[Any], Any]], /, **kwargs: Any
) -> Any:
    """Build an env inside wrappers that need PettingZoo's own interface, such as SuperSuit's."""
    return wrapped(constructor(**kwargs), wrappers)


def check_no_text(space: Any, where: str = "The observation") -> None:
    """Raise if the observation space holds text, which no VecEnv can store and no policy can read."""
    members = space.spaces if isinstance(space, (spaces.Dict, spaces.Tuple)) else {}
    for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
        check_no_text(member, f"The observation's {key!r}")
    if isinstance(space, spaces.Text) or getattr(getattr(space, "dtype", None), "kind", "") in ("U", "S"):
        raise ValueError(
            f"{where} is text ({type(space).__name__}), which no policy can read. Remove it with Gymnasium's "
            "FilterObservation, or for MiniGrid with the wrapper sb3_ext.envs.MiniGridView."
        )


def as_gymnasium(env: Any) -> gym.Env:
    """A Gymnasium env from a PettingZoo env, an env of the old ``gym``, or a Gymnasium env, which is returned as it is."""
    if isinstance(env, gym.Env):
        return env
    if isinstance(env, gym.vector.VectorEnv):
        raise ValueError(VECTOR_RUNS_ALONE)
    if hasattr(env, "possible_agents"):
        return PettingZooEnv(env)
    from stable_baselines3.common.vec_env.patch_gym import _patch_env  # Its package imports torch.

    return _patch_env(env)
