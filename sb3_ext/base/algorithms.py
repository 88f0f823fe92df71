"""The table of algorithm names, which the command line and model files use. Classes are imported on demand."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from sb3_ext.base.errors import nearest_hint

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


class Entry(NamedTuple):
    """A class's name, and the packages that export it: ours first, if we have one."""

    class_name: str
    packages: tuple[str, ...]


OURS, SB3, CONTRIB = "sb3_ext", "stable_baselines3", "sb3_contrib"

# Model files store these names, so none may ever change.
ALGORITHMS = {
    "dual_ppo": Entry("DualPPO", (OURS,)),
    "dual_a2c": Entry("DualA2C", (OURS,)),
    "dual_acktr": Entry("DualACKTR", (OURS,)),
    "acktr": Entry("ACKTR", (OURS,)),
    "gail": Entry("GAIL", (OURS,)),
    "gac": Entry("GAC", (OURS,)),
    "option_a3c": Entry("OptionA3C", (OURS,)),
    "ppo": Entry("PPO", (OURS, SB3)),
    "a2c": Entry("A2C", (OURS, SB3)),
    "ddpg": Entry("DDPG", (OURS, SB3)),
    "dqn": Entry("DQN", (OURS, SB3)),
    "sac": Entry("SAC", (SB3,)),
    "td3": Entry("TD3", (SB3,)),
    "ars": Entry("ARS", (CONTRIB,)),
    "crossq": Entry("CrossQ", (CONTRIB,)),
    "ppo_lstm": Entry("RecurrentPPO", (CONTRIB,)),
    "qrdqn": Entry("QRDQN", (CONTRIB,)),
    "tqc": Entry("TQC", (CONTRIB,)),
    "trpo": Entry("TRPO", (CONTRIB,)),
}


def algorithm_class(name: str, *, stock: bool = False) -> type["BaseAlgorithm"]:
    """The class called ``name``: ours where we have one, unless ``stock`` asks for SB3's."""
    if name not in ALGORITHMS:
        raise ValueError(f"Unknown algorithm {name!r}. {nearest_hint(name, ALGORITHMS)}")
    class_name, packages = ALGORITHMS[name]
    if stock and packages == (OURS,):
        raise ValueError(f"SB3 has no {class_name}, so {name!r} has no stock class. Leave out --stock.")
    return getattr(import_module(packages[-1] if stock else packages[0]), class_name)


def algorithm_name(cls: type) -> tuple[str | None, bool]:
    """The name of ``cls`` or of its nearest parent in the table, if any, and whether that is a stock class."""
    for parent in cls.__mro__:
        package = parent.__module__.partition(".")[0]
        for name, entry in ALGORITHMS.items():
            if entry.class_name == parent.__name__ and package in entry.packages:
                return name, package != OURS
    return None, True
