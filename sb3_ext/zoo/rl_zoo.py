"""Our algorithms, configs and env ids inside the real RL Zoo.

Importing ``rl_zoo3`` replaces Gymnasium's ``TimeLimit`` for the whole process, so nothing else in the package does it.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn
from unittest.mock import patch

import gymnasium as gym

from sb3_ext.core.errors import InputError, as_input_errors
from sb3_ext.core.registry import algorithm_class, find_entry, registered_entries
from sb3_ext.envs.catalog import env_constructor, import_packages, install_hint, is_game
from sb3_ext.envs.single_env import as_gymnasium
from sb3_ext.nn.policies.extractors import NarrowCNN
from sb3_ext.system.passwords import without_password
from sb3_ext.zoo.building import build_raw_env, config_for, default_policy
from sb3_ext.zoo.config import config_from
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.schema import with_imports
from sb3_ext.zoo.search_space import space_for, with_sample
from sb3_ext.zoo.tuning.sampling import decoded, suggest
from sb3_ext.zoo.yaml_file import dump_yaml


def run_zoo_script(script: str, flags: list[str]) -> None:
    """Run ``rl_zoo3.train`` or ``rl_zoo3.enjoy`` with ``flags``."""
    try:
        module = import_module(f"rl_zoo3.{script}")
    except ImportError as error:
        raise InputError(f"rl_zoo3 cannot be imported ({error}). {install_hint('zoo')}") from error
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--algo", default="ppo")
    peek.add_argument("--env", default="CartPole-v1")
    peek.add_argument("-conf", "--conf-file")
    peek.add_argument("--gym-packages", nargs="+", default=[])
    peek.add_argument("--stock", action="store_true")
    peek.add_argument("-i", "--trained-agent")
    peek.add_argument("-f", "--folder", "--log-folder", type=Path)
    with _one_line_usage_errors(script):
        args, _ = peek.parse_known_args(flags)
    if args.trained_agent and not (args.trained_agent.endswith(".zip") and Path(args.trained_agent).is_file()):
        raise InputError(f"-i needs a model's zip, and {args.trained_agent} is none. Check the path.")
    if args.folder is not None and any(each.is_file() for each in (args.folder, *args.folder.parents)):
        raise InputError(f"-f {args.folder} is no folder. Choose another.")
    if args.conf_file is not None and not Path(args.conf_file).is_file() and not _has_hyperparams(args.conf_file):
        raise InputError(f"-conf {args.conf_file} is no file, and no module that has `hyperparams`. Check the path.")
    with as_input_errors():
        import_packages(args.gym_packages)
        find_entry(args.algo)  # Registers the algorithm, if an installed package provides it.
    new_names = _register_algorithms(args.stock)
    flags = [flag for flag in flags if flag != "--stock"]
    with TemporaryDirectory() as scratch:
        with as_input_errors():
            _register_env(args.env)
            if script == "train" and args.algo in new_names and args.conf_file is None:
                path = Path(scratch, f"{args.algo}.yml")
                path.write_bytes(dump_yaml({args.env: _shipped_section(RunSettings(args.algo, args.env, seed=0))}))
                flags += ["--conf-file", str(path)]
        argv = sys.argv
        sys.argv = [f"sb3-ext zoo {script}", *flags]
        try:
            # An error in enjoy means a model that it cannot find or use. An error in training keeps its traceback.
            with _one_line_usage_errors(script), as_input_errors() if script == "enjoy" else nullcontext():
                getattr(module, script)()
        finally:
            sys.argv = argv


@contextmanager
def _one_line_usage_errors(script: str) -> Iterator[None]:
    """Turn argparse's errors into ``InputError``. The class is patched, since RL Zoo builds its parser inside its script."""

    def refuse(_: object, message: str) -> NoReturn:
        raise InputError(f"{without_password(message)}. See `sb3-ext zoo {script} --help`.")

    with patch.object(argparse.ArgumentParser, "error", refuse):
        yield


def _has_hyperparams(module: str) -> bool:
    try:
        return hasattr(import_module(module), "hyperparams")
    except (ImportError, TypeError):  # A path that begins with a dot raises TypeError.
        return False


def _register_algorithms(keep_stock: bool) -> list[str]:
    """Add our algorithms to RL Zoo's tables, since it has no hook for plug-ins. Return the names that are new to it."""
    from rl_zoo3 import ALGOS, exp_manager, hyperparams_opt

    ours = [entry for entry in registered_entries() if entry.own is not None or entry.outside_module is not None]
    new_names = [entry.name for entry in ours if entry.stock is None or entry.outside_module is not None]
    for entry in ours:
        ALGOS[entry.name] = algorithm_class(entry.name, stock=keep_stock and entry.name not in new_names)
    for name in new_names:
        hyperparams_opt.HYPERPARAMS_SAMPLER[name] = partial(_sample, name)
        hyperparams_opt.HYPERPARAMS_CONVERTER[name] = partial(_arguments_from, name)
    exp_manager.NarrowCNN = NarrowCNN  # RL Zoo evaluates policy_kwargs in that module's namespace.
    return new_names


def _sample(algo: str, trial: Any, *_: Any) -> dict[str, Any]:
    suggest(trial, space_for(algo, algorithm_class(algo), {}))
    return _arguments_from(algo, trial.params)


def _arguments_from(algo: str, params: dict[str, Any]) -> dict[str, Any]:
    algorithm = algorithm_class(algo)
    sample = decoded(params, space_for(algo, algorithm, {}))
    return with_imports(config_from(with_sample({}, sample, algorithm), algorithm, "trial").values)


def _register_env(env_id: str) -> None:
    if is_game(env_id):
        raise ValueError(f"RL Zoo's scripts cannot score the sides of a game such as {env_id}. Use `sb3-ext train` instead.")
    constructor = env_constructor(env_id)
    if env_id.startswith(("mpe2/", "mamujoco/")) and env_id not in gym.registry:
        gym.register(env_id, lambda **kwargs: as_gymnasium(constructor(**kwargs)), disable_env_checker=True)


def _shipped_section(settings: RunSettings) -> dict[str, Any]:
    """Our shipped config as RL Zoo needs it: with a policy's name, and with integers where we allow ``5e5``."""
    config = config_for(settings, None)
    with closing(build_raw_env(settings, config, 1)) as env:
        policy = default_policy(algorithm_class(settings.algo), env.observation_space)
    return {"policy": policy, **config.with_whole_numbers()}
