"""The versions of the libraries behind a model, and a warning when they have changed."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata

LIBRARIES = ("sb3_ext", "stable_baselines3", "sb3_contrib", "torch", "numba", "numpy")
_SIMULATORS = (
    "gymnasium",
    "gymnasium_robotics",
    "mujoco",
    "dm_control",
    "pettingzoo",
    "mpe2",
    "lbforaging",
    "rware",
    "ale_py",
    "minigrid",
    "pybullet",
)


@cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    """The installed version of each package that has one."""
    return {package: version for package in packages if (version := _version(package)) is not None}


def simulator_versions(env_package: str | None) -> dict[str, str]:
    """The versions of the env's own package, and of the simulators that this process has imported."""
    own = [] if env_package is None or env_package in LIBRARIES else [env_package]
    return versions_of([*(package for package in _SIMULATORS if package in sys.modules), *own])


def differences(saved: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """A phrase for each entry that differs."""
    keys = [key for key in {**saved, **now} if saved.get(key) != now.get(key)]
    return [f"{key} was {saved.get(key)!r} and is now {now.get(key)!r}" for key in keys]


def warn_of_new_versions(file_name: str, saved: Mapping[str, str], consequence: str) -> None:
    """Warn if a package's installed version differs from the ``saved`` one that wrote a file."""
    now = versions_of(saved)
    changes = differences({package: saved[package] for package in now}, now)
    if changes:
        warnings.warn(f"Since {file_name} was written, {'; '.join(changes)}. {consequence}", stacklevel=1)
