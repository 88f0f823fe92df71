"""How a run uses its cores: how many processes step its envs, and how many threads run its kernels."""

import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.core.env_ids import L2M
from sb3_ext.core.registry import algorithm_class
from sb3_ext.distributed.ranks import is_launched
from sb3_ext.envs.catalog import find_spec, is_game
from sb3_ext.envs.global_generators import global_generators_state
from sb3_ext.envs.restoring import first_env_of
from sb3_ext.envs.vec.masks import mask_source
from sb3_ext.envs.vector_factory import is_only_vectorized
from sb3_ext.system.cores import usable_cores
from sb3_ext.training.algorithm import Algorithm
from sb3_ext.zoo.building import build_raw_env
from sb3_ext.zoo.config import Config, parse_assignments
from sb3_ext.zoo.run_folder import RunSettings
from sb3_ext.zoo.schema import Import

# The envs, wrappers and callbacks of these packages work in any process.
_KNOWN_MODULES = (
    *("gymnasium", "gymnasium_robotics", "ale_py", "minigrid", "shimmy", "stable_baselines3", "sb3_contrib"),
    *("torch", "sb3_ext"),
)
_KNOWN_FAMILIES = ("mpe2/", "mamujoco/")
_OUTSIDE_SIMULATORS = ("assistive_gym/", "sb3_ext/ObstacleTower", L2M)

_SECONDS_PER_WORKER = 60e-6
"""The overhead that each worker adds to a step of the trainer: sending its actions, and reading its infos."""
_MIN_SPEEDUP = 1.35
"""Workers are used only above this estimated speed-up of the envs. A smaller one is within the estimate's error."""
_SECONDS_TO_START = 2.0
_MOST_TIMED_STEPS = 300
_MOST_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class CorePlan:
    """The numbers of env workers and of kernel threads for a run. Neither changes any result.

    :param n_threads: ``None`` for an algorithm that has no kernels.
    :param n_cores: The run's share of the cores, or ``None`` if the flags gave every number.
    """

    env_workers: int
    n_threads: int | None
    n_cores: int | None

    def __str__(self) -> str:
        threads = "" if self.n_threads is None else f" and {_counted(self.n_threads, 'kernel thread')}"
        cores = "" if self.n_cores is None else f", chosen for {_counted(self.n_cores, 'core')}"
        return f"{_counted(self.env_workers, 'env worker')}{threads}{cores}"

    def applied_to(self, settings: RunSettings) -> RunSettings:
        """``settings`` with the chosen number of env workers."""
        return replace(settings, env_workers=self.env_workers)

    def model_arguments(self) -> dict[str, int]:
        """The keyword arguments for the model's constructor, or for ``resume``."""
        return {} if self.n_threads is None else {"n_threads": self.n_threads}


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def share_of_cores(settings: RunSettings) -> int:
    """The number of cores that one run may use, given the other jobs and ranks on this machine."""
    n_sharing = settings.n_jobs * (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_launched() else 1)
    share = max(usable_cores() // n_sharing, 1)
    if "auto" in (settings.env_workers, settings.num_threads):
        return share
    return min(share, _thread_limit(settings) or share)


def plan_cores(settings: RunSettings, config: Config) -> CorePlan:
    """Take the numbers that the flags give, and choose the others.

    Workers and threads never run at the same time, so each may use the run's whole share of the cores.
    """
    share = share_of_cores(settings)
    n_envs = config.values.get("n_envs", 1)
    if isinstance(settings.env_workers, int):
        env_workers = min(settings.env_workers, n_envs)
    else:
        env_workers = _choose_env_workers(settings, config, min(share, n_envs))
    has_kernels = issubclass(algorithm_class(settings.algo, stock=settings.stock), Algorithm)
    n_threads = (settings.given_threads or share) if has_kernels else None
    is_given = isinstance(settings.env_workers, int) and (settings.given_threads is not None or not has_kernels)
    return CorePlan(env_workers, n_threads, None if is_given else share)


def warn_of_crowded_cores(settings: RunSettings, model: BaseAlgorithm) -> None:
    """Warn if the jobs' torch threads outnumber the cores. We do not lower them, since their number changes the rounding."""
    share = max(usable_cores() // settings.n_jobs, 1)
    if settings.n_jobs > 1 and th.get_num_threads() > share and getattr(model, "active_backend", "torch") == "torch":
        warnings.warn(
            f"Each of {settings.n_jobs} jobs gives torch {th.get_num_threads()} threads, as a run alone would. With "
            f"--num-threads {share} they would be faster, and round differently.",
            stacklevel=1,
        )


def _thread_limit(settings: RunSettings) -> int | None:
    """The user's limit on torch's threads, if any. We take it to mean that the other cores should be left alone."""
    if settings.given_threads is not None:
        return settings.given_threads
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and not is_launched() else None  # Torchrun sets it to 1 by itself.


def _choose_env_workers(settings: RunSettings, config: Config, most: int) -> int:
    is_asked = settings.env_workers == "auto"
    if most == 1 or settings.vec_env != "dummy" or os.name != "posix":
        return 1
    if settings.env_python is None and is_only_vectorized(settings.env):
        return 1
    if not is_asked and could_notice_workers(settings, config):
        return 1
    seconds = seconds_per_env_step(settings, config)
    if seconds is None or (not is_asked and seconds * config.values["n_timesteps"] < 2 * _SECONDS_TO_START):
        return 1
    return fastest_worker_count(seconds, config.values.get("n_envs", 1), most)


def fastest_worker_count(seconds_per_step: float, n_envs: int, most: int) -> int:
    """The number of workers, up to ``most``, that makes a step of all envs shortest.

    A step takes as long as the worker with the most envs, plus an overhead for each further worker.
    """

    def seconds_with(n_workers: int) -> float:
        return math.ceil(n_envs / n_workers) * seconds_per_step + (n_workers - 1) * _SECONDS_PER_WORKER

    fastest = min(range(1, most + 1), key=seconds_with)
    return fastest if seconds_with(fastest) * _MIN_SPEEDUP < seconds_with(1) else 1


def seconds_per_env_step(settings: RunSettings, config: Config) -> float | None:
    """The median time of a step with random actions, measured on an extra env.

    ``None`` for a native vector env, for an env that draws from the global random generators, and for an env with action
    masks, where random actions would be illegal.
    """
    generators = global_generators_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The run's own envs will give the same warnings.
        with closing(build_raw_env(replace(settings, env_workers=1), config, 1)) as vec_env:
            env = first_env_of(vec_env.unwrapped)
            if env is None:
                return None
            vec_env.reset()
            seconds = None if mask_source(vec_env) else _median_step_seconds(env)
    return seconds if generators == global_generators_state() else None


def _median_step_seconds(env: gym.Env) -> float:
    # Drawn beforehand, since drawing would evict a cheap env from the caches.
    actions = [env.action_space.sample() for _ in range(_MOST_TIMED_STEPS)]
    durations = []
    env.reset()
    deadline = time.perf_counter() + _MOST_TIMING_SECONDS
    for action in actions:
        start = time.perf_counter()
        _, _, terminated, truncated, _ = env.step(action)
        durations.append(time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
        if terminated or truncated:
            env.reset()
    return median(durations)


def could_notice_workers(settings: RunSettings, config: Config) -> bool:
    """Whether the run may have user code, which could rely on finding every env in the trainer's process."""
    if settings.env_python is not None:  # We cannot see whose code runs there.
        return True
    env_kwargs = config.values.get("env_kwargs") or {}
    has_window = "human" in (env_kwargs.get("render_mode"), parse_assignments(settings.eval_env_kwargs).get("render_mode"))
    if settings.gym_packages or has_window or settings.env.startswith(_OUTSIDE_SIMULATORS):
        return True
    paths = [algorithm_class(settings.algo, stock=settings.stock).__module__, *_imported_paths(config.values)]
    if not (settings.env.startswith(_KNOWN_FAMILIES) or is_game(settings.env)):
        spec = find_spec(settings.env)
        entry_point = getattr(spec.entry_point, "func", spec.entry_point)  # Shimmy registers partials.
        paths.append(entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", ""))
        paths += [wrapper.entry_point for wrapper in spec.additional_wrappers]
    return any(path.replace(":", ".").partition(".")[0] not in _KNOWN_MODULES for path in paths)


def _imported_paths(value: object) -> Iterator[str]:
    if isinstance(value, Import):
        yield value.path
        yield from _imported_paths(value.kwargs)
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _imported_paths(item)
