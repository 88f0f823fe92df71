"""Algorithms that Stable-Baselines3 lacks, as drop-in subclasses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from sb3_ext.algorithms.on_policy.a2c import A2C, DualA2C
    from sb3_ext.algorithms.on_policy.ppo import PPO, DualPPO
    from sb3_ext.base.agents import AgentSpec
    from sb3_ext.base.errors import NonFiniteError
    from sb3_ext.common.evaluation import Evaluation, evaluate
    from sb3_ext.common.loading import load
    from sb3_ext.common.split_policy import SplitPolicy
    from sb3_ext.envs.factory import make_vec_env

__all__ = [
    "A2C",
    "PPO",
    "AgentSpec",
    "DualA2C",
    "DualPPO",
    "Evaluation",
    "NonFiniteError",
    "SplitPolicy",
    "evaluate",
    "load",
    "make_vec_env",
]

# Imported on first use, so that `sb3-ext --help` does not wait for torch.
_HOMES = {
    "A2C": "algorithms.on_policy.a2c",
    "PPO": "algorithms.on_policy.ppo",
    "AgentSpec": "base.agents",
    "DualA2C": "algorithms.on_policy.a2c",
    "DualPPO": "algorithms.on_policy.ppo",
    "Evaluation": "common.evaluation",
    "NonFiniteError": "base.errors",
    "SplitPolicy": "common.split_policy",
    "evaluate": "common.evaluation",
    "load": "common.loading",
    "make_vec_env": "envs.factory",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
