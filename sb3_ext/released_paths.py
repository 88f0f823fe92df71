"""Keeps the module paths of earlier releases importable, since saved pickles and env specs refer to them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_TODAYS_MODULES = {
    # Policies and features extractors, which SB3 pickles by their path.
    "sb3_ext.algorithms.on_policy.natural.informed_critic": "sb3_ext.nn.policies.informed_critic",
    "sb3_ext.common.central_critic": "sb3_ext.nn.policies.central_critic",
    "sb3_ext.common.extractors": "sb3_ext.nn.policies.extractors",
    "sb3_ext.common.memory.policies": "sb3_ext.nn.policies.recurrent",
    "sb3_ext.common.split_policy": "sb3_ext.multiagent.split_policy",
    # Public values that users pickle.
    "sb3_ext.base.agents": "sb3_ext.spaces.agents",
    "sb3_ext.base.options": "sb3_ext.core.option",
    "sb3_ext.common.demonstrations.data": "sb3_ext.imitation.demonstrations.data",
    "sb3_ext.common.demonstrations.episodes": "sb3_ext.imitation.demonstrations.episodes",
    "sb3_ext.common.evaluation": "sb3_ext.evaluation.scoring",
    # The entry points of envs and wrappers.
    "sb3_ext.envs.assistive.assistive_gym": "sb3_ext.envs.adapters.assistive_gym",
    "sb3_ext.envs.assistive.scratch": "sb3_ext.envs.tasks.scratch",
    "sb3_ext.envs.fetch": "sb3_ext.envs.tasks.fetch",
    "sb3_ext.envs.l2m": "sb3_ext.envs.tasks.l2m",
    "sb3_ext.envs.obstacle_tower": "sb3_ext.envs.adapters.obstacle_tower",
    "sb3_ext.envs.partial": "sb3_ext.envs.tasks.partial",
    "sb3_ext.envs.pettingzoo_env": "sb3_ext.envs.adapters.pettingzoo_env",
    "sb3_ext.envs.split_agents": "sb3_ext.envs.adapters.split_agents",
}


class _ReleasedPaths:
    """An import finder and loader that resolves an old path to its current module. Its old parent packages are empty."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_package = any(released.startswith(f"{name}.") for released in _TODAYS_MODULES)
        if not (is_package or name in _TODAYS_MODULES):
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _TODAYS_MODULES:
            sys.modules[module.__name__] = import_module(_TODAYS_MODULES[module.__name__])


def todays_path(module: str) -> str:
    """The current path of ``module``. A class that was pickled by value still has its old path as ``__module__``."""
    return _TODAYS_MODULES.get(module, module)


def install() -> None:
    """Make the old paths importable. The finder comes last, so it never shadows a real module."""
    sys.meta_path.append(_ReleasedPaths())
