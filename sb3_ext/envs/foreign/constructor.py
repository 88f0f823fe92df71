"""From an env id to a function that builds its simulator under another Python, and its adapter under ours."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym

from sb3_ext.core.env_ids import OBSTACLE_TOWER, registration_of
from sb3_ext.envs.adapters import obstacle_tower
from sb3_ext.envs.adapters.assistive_gym import AssistiveGymEnv
from sb3_ext.envs.adapters.pettingzoo_env import PettingZooEnv
from sb3_ext.envs.catalog import is_game, modules_for
from sb3_ext.envs.foreign.interpreter import Host, Interpreter
from sb3_ext.envs.foreign.proxies import ForeignEnv, ForeignSimulator, SimulatorState

Python = str | os.PathLike[str] | Interpreter
_MAMUJOCO = "gymnasium_robotics.envs.multiagent_mujoco.mamujoco_v1"


class ForeignConstructor:
    """Builds the envs of one id. The envs that one process builds share a host, and a pickled copy starts its own host."""

    def __init__(self, env_id: str | Callable[..., Any], python: Python) -> None:
        if not isinstance(env_id, str):
            raise TypeError(
                "Another Python cannot run a function of this one. Register the env in a module that it can import, and "
                "pass 'module:id' with python=."
            )
        interpreter = python if isinstance(python, Interpreter) else Interpreter(python)
        self._env_id = env_id
        self._python = interpreter.executable()
        # A package that this Python has imported may be missing in the other, for example if it only registers an algorithm.
        self._optional_packages = [package for package in interpreter.packages if package in sys.modules]
        self._packages = [package for package in interpreter.packages if package not in sys.modules]
        self._host: weakref.ref[Host] | None = None  # Weak, so that the host ends when unclosed envs are collected.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_host": None}

    def __call__(self, **kwargs: Any) -> gym.Env:
        family, _, name = self._env_id.partition("/")
        if family == "assistive_gym":
            return self._make_assistive_gym(name, **kwargs)
        if self._env_id == OBSTACLE_TOWER:
            return obstacle_tower.launch_with(self._start_tower, **kwargs)
        if is_game(self._env_id):
            raise ValueError(f"{self._env_id} runs only in this interpreter. Leave out python= (--env-python).")
        if family == "mpe2":
            return self._make_pettingzoo(f"mpe2.{name}", [], "unwrapped.max_cycles", kwargs)
        if family == "mamujoco":
            scenario, _, partition = name.partition("-")
            time_limit = "single_agent_env.spec.max_episode_steps"
            return self._make_pettingzoo(_MAMUJOCO, [scenario, partition], time_limit, kwargs)
        return self._make_registered(kwargs)

    def _start(self, *recipe: object) -> ForeignSimulator:
        host = None if self._host is None else self._host()
        if host is None or not host.is_usable:
            host = Host(self._python)
            self._host = weakref.ref(host)
        return ForeignSimulator(host, self._env_id, *recipe)

    @contextmanager
    def _adapting(self, *recipe: object) -> Iterator[ForeignSimulator]:
        """A new simulator, which is closed if no env can be made of it."""
        with ExitStack() as unless_adapted:
            simulator = self._start(*recipe)
            unless_adapted.callback(simulator.close)
            yield simulator
            unless_adapted.pop_all()

    def _make_registered(self, kwargs: dict[str, Any]) -> gym.Env:
        module, _, name = self._env_id.rpartition(":")
        modules = [*self._packages, module] if module else self._packages
        # A user's own id may only look like that of a known family, so the family's package need not be there.
        optional_modules = [*self._optional_packages, *([] if module else modules_for(name))]
        with self._adapting("make", name, kwargs, modules, optional_modules, registration_of(name)) as simulator:
            env = ForeignEnv(simulator, name, kwargs)
        time_limit = env.spec and env.spec.max_episode_steps
        return gym.wrappers.TimeLimit(env, int(time_limit)) if time_limit else env

    def _make_assistive_gym(
        self, name: str, /, max_episode_steps: int = 200, render_mode: str = "rgb_array", **kwargs: Any
    ) -> gym.Env:
        with self._adapting("assistive_gym", name, kwargs) as simulator:
            return AssistiveGymEnv(simulator, max_episode_steps, render_mode=render_mode)

    def _start_tower(self, **kwargs: Any) -> ForeignSimulator:
        # Only current_floor is sent, since the rest of the info holds Unity's whole message.
        return self._start("construct", "obstacle_tower_env", "ObstacleTowerEnv", [], kwargs, ["current_floor"])

    def _make_pettingzoo(self, module: str, args: list[str], time_limit: str, kwargs: dict[str, Any]) -> gym.Env:
        """Build ``module.parallel_env``. ``time_limit`` is the dotted name of the attribute that holds its time limit."""
        kwargs = {"render_mode": "rgb_array", **kwargs}
        with self._adapting("construct", module, "parallel_env", args, kwargs, None) as simulator:
            env = PettingZooEnv(simulator)
            env.render_mode = kwargs["render_mode"]
            env.max_episode_steps = getattr(simulator, time_limit, None)
            return SimulatorState(env, simulator)
