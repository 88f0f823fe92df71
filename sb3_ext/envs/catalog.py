"""From an env id to a function that builds the env, importing its package on demand."""

import pkgutil
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, parse_env_id

from sb3_ext.core.env_ids import L2M, register_envs
from sb3_ext.core.errors import InputError, nearest_hint
from sb3_ext.envs.adapters.assistive_gym import AssistiveGymEnv
from sb3_ext.envs.adapters.tuple_agents import TupleAgents

_ATARI = r"ALE/.*|.*NoFrameskip-v\d+"
_TUPLE_PACKAGES = ("lbforaging.", "rware.")
# For each family of envs: the pattern of its ids, the modules to import for them, and the extra that installs those.
_FAMILIES = (
    (r"(Fetch|Hand|Adroit|PointMaze|AntMaze|FrankaKitchen).*", ("gymnasium_robotics",), "robotics"),
    (r"Panda[A-Z].*-v3", ("panda_gym",), "panda"),
    (_ATARI, ("ale_py",), "atari"),
    (r"(MiniGrid|BabyAI)-.*", ("minigrid",), "minigrid"),
    (r"dm_control/.*", ("dm_control", "shimmy"), "dm-control"),
    (r"myo[A-Z].*", ("myosuite",), "myo"),
    (r"Foraging-.*", ("lbforaging",), "games"),
    (r"rware-.*", ("rware",), "games"),
    (L2M, ("opensim", "osim.env"), "l2m"),
)


def is_atari(env_id: str) -> bool:
    """Whether ``env_id`` names an Atari game."""
    name = env_id.rpartition(":")[2]
    return bool(re.fullmatch(_ATARI, name)) or (name in gym.registry and "AtariEnv" in str(gym.registry[name].entry_point))


def is_game(env_id: str) -> bool:
    """Whether ``env_id`` names a PettingZoo or OpenSpiel game. An id that is registered with Gymnasium takes precedence."""
    return env_id.startswith(("pettingzoo/", "open_spiel/")) and env_id not in gym.registry


def install_hint(extra: str) -> str:
    """The sentence that tells how to install one of our extras."""
    return f"Install the {extra!r} extra: run `pip install '.[{extra}]'` in the sb3_ext checkout."


def _require(module: str, extra: str, env_id: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{env_id} needs {module}, which cannot be imported ({error}). {install_hint(extra)}") from error


def modules_for(env_id: str) -> list[str]:
    """The modules that must be imported to register ``env_id``, if it belongs to a known family."""
    return [module for pattern, modules, _ in _FAMILIES if re.fullmatch(pattern, env_id) for module in modules]


def import_packages(packages: list[str], env_python: str | None = None) -> None:
    """Import the packages of ``--gym-packages``, so that they register their envs and algorithms.

    :param env_python: The interpreter that runs the envs, if it is not this one. Import failures are then ignored, since a
        package may be installed only there.
    """
    for package in packages:
        if env_python is not None:
            with suppress(Exception):  # A package written for old libraries may raise anything with ours.
                import_module(package)
            continue
        try:
            import_module(package)
        except ImportError as error:
            raise InputError(
                f"--gym-packages {package} cannot be imported ({error}). Name it as in an import, without .py. It must be "
                "installed, on PYTHONPATH, or in the current folder, also when a run's folder supplies the flag."
            ) from None


def env_constructor(env_id: str) -> Callable[..., Any]:
    """Check ``env_id`` now, and return a picklable function that builds its env."""
    family, _, name = env_id.partition("/")
    if family == "mpe2":
        modules = pkgutil.iter_modules(_require("mpe2", "multiagent", env_id).__path__)
        names = [module.name for module in modules if re.search(r"_v\d+$", module.name)]
        if name not in names:
            raise gym.error.NameNotFound(f"mpe2 has no environment {name!r}. {nearest_hint(name, names)}")
        return partial(_make_mpe2, name)
    if family == "pettingzoo" and is_game(env_id):
        return partial(_make_pettingzoo, *_find_pettingzoo(name, env_id))
    if family == "open_spiel" and is_game(env_id):
        _require("pettingzoo", "games", env_id)
        games = _require("pyspiel", "games", env_id).registered_names()
        if name not in games:
            raise gym.error.NameNotFound(f"OpenSpiel has no game {name!r}. {nearest_hint(name, games)}")
        return partial(_make_open_spiel, name)
    if family == "mamujoco":
        _require("gymnasium_robotics", "multiagent", env_id)
        return partial(_make_mamujoco, *_check_mamujoco(name))
    if family == "assistive_gym":
        _assistive_gym_class(name)
        return partial(_make_assistive_gym, name)
    spec = find_spec(env_id)
    return partial(_make_tuple_agents if str(spec.entry_point).startswith(_TUPLE_PACKAGES) else _make_registered, spec)


def find_spec(env_id: str) -> EnvSpec:
    """The entry for ``env_id`` in Gymnasium's registry. As in ``gym.make``, ``module:id`` imports the module first."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module)
    for pattern, modules, extra in _FAMILIES:
        if name not in gym.registry and re.fullmatch(pattern, name):
            for required in modules:
                _require(required, extra, name)
    if name.startswith("sb3_ext/ScratchAssist"):
        _require("mujoco", "robotics", name)
    register_envs(name)
    namespace, base_name, version = parse_env_id(name)
    if version is None and (latest := find_highest_version(namespace, base_name)) is not None:
        name = f"{name}-v{latest}"
    try:
        return gym.spec(name)
    except gym.error.UnregisteredEnv as error:
        raise type(error)(
            f"{error} Check the id {env_id!r}, or import the package that registers it (--gym-packages on the command line)."
        ) from None


def _make_registered(spec: EnvSpec, **kwargs: Any) -> gym.Env:
    # As in SB3, render_mode defaults to rgb_array, so that videos can be recorded. Some envs take no such argument.
    try:
        try:
            with warnings.catch_warnings():
                if "render_mode" not in kwargs:
                    warnings.filterwarnings("ignore", ".*not in the possible render_modes")
                return gym.make(spec, **{"render_mode": "rgb_array", **kwargs})
        except TypeError:
            return gym.make(spec, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        if "mujoco" not in str(spec.entry_point):
            raise
        raise gym.error.DependencyNotInstalled(f"{spec.id} needs MuJoCo. {install_hint('robotics')}") from error
    except AssertionError as error:
        version = getattr(sys.modules.get("mujoco"), "__version__", "0.0")
        if not spec.id.startswith("Fetch") or tuple(map(int, version.split(".")[:2])) < (3, 12):
            raise
        raise gym.error.DependencyNotInstalled(
            f"Gymnasium-Robotics cannot build {spec.id} on MuJoCo {version}. Run `pip install 'mujoco<3.12'`."
        ) from error


def _make_tuple_agents(spec: EnvSpec, **kwargs: Any) -> TupleAgents:
    # Gymnasium's checker would complain of the list of rewards.
    return TupleAgents(_make_registered(spec, **{"disable_env_checker": True, **kwargs}))


def _find_pettingzoo(name: str, env_id: str) -> tuple[str, str]:
    """The API (``parallel`` if the env has it, else ``aec``) and the id in PettingZoo's registry."""
    pettingzoo = _require("pettingzoo", "multiagent", env_id)
    ids = {own_id.partition("/")[2].replace("-v", "_v"): own_id for own_id in pettingzoo.aec_registry}
    module = name.rpartition("/")[2].replace("-v", "_v")
    if module not in ids:
        raise gym.error.NameNotFound(f"PettingZoo has no environment {name!r}. {nearest_hint(module, ids)}")
    return "parallel" if ids[module] in pettingzoo.parallel_registry else "aec", ids[module]


def _make_pettingzoo(kind: str, own_id: str, **kwargs: Any) -> Any:
    return import_module("pettingzoo").make(kind, own_id, **{"render_mode": "rgb_array", **kwargs})


def _make_open_spiel(name: str, /, **kwargs: Any) -> Any:
    from sb3_ext.envs.adapters.open_spiel import OpenSpielEnv

    return OpenSpielEnv(name, **kwargs)


def _make_mpe2(name: str, **kwargs: Any) -> Any:
    return import_module(f"mpe2.{name}").parallel_env(**{"render_mode": "rgb_array", **kwargs})


def _assistive_gym_class(name: str) -> Any:
    """The class of an Assistive Gym task. Its id is of no use, since the co-op ids are registered only with Ray."""
    try:
        classes = vars(import_module("assistive_gym.envs"))
    except ImportError as error:
        raise ImportError(
            f"assistive_gym cannot be imported ({error}). Install it under an old Python, and pass that as --env-python or "
            "python=. sb3_ext/ScratchAssist-v0 needs only MuJoCo."
        ) from error
    tasks = [each.removesuffix("Env") for each in classes if each.endswith("Env")]
    task = re.sub(r"-v\d+$", "", name)
    if task not in tasks:
        raise gym.error.NameNotFound(f"Assistive Gym has no environment {task!r}. {nearest_hint(task, tasks)}")
    return classes[f"{task}Env"]


def _make_assistive_gym(name: str, max_episode_steps: int = 200, render_mode: str = "rgb_array", **kwargs: Any) -> gym.Env:
    return AssistiveGymEnv(_assistive_gym_class(name)(**kwargs), max_episode_steps, render_mode=render_mode)


def _check_mamujoco(name: str) -> tuple[str, str]:
    from gymnasium_robotics import mamujoco_v1

    scenario, _, partition = name.partition("-")
    try:
        mamujoco_v1.get_parts_and_edges(scenario, partition)
    except Exception as error:  # MaMuJoCo raises nothing narrower.
        raise gym.error.NameNotFound(
            f"MaMuJoCo cannot split {scenario!r} as {partition!r} ({error}). "
            "Use mamujoco/<Scenario>-<split>, such as mamujoco/HalfCheetah-2x3."
        ) from None
    return scenario, partition


def _make_mamujoco(scenario: str, partition: str, **kwargs: Any) -> Any:
    from gymnasium_robotics import mamujoco_v1

    return mamujoco_v1.parallel_env(scenario, partition, **{"render_mode": "rgb_array", **kwargs})
