"""Algorithms that Stable-Baselines3 lacks, as drop-in subclasses."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_ext import released_paths
from sb3_ext.core.env_ids import register_envs

__version__ = "0.3.0"

released_paths.install()

if "gymnasium" in sys.modules:  # Otherwise sb3_ext.envs does it, so that `sb3-ext --help` need not wait for Gymnasium.
    register_envs()

if TYPE_CHECKING:
    from sb3_ext.algorithms.a2c import A2C, DualA2C
    from sb3_ext.algorithms.acktr import ACKTR, DualACKTR
    from sb3_ext.algorithms.cloning import clone_behaviour
    from sb3_ext.algorithms.ddpg import DDPG
    from sb3_ext.algorithms.dqn.dqn import DQN
    from sb3_ext.algorithms.dual_sac import DualSAC
    from sb3_ext.algorithms.gac.gac import GAC
    from sb3_ext.algorithms.gail.gail import GAIL
    from sb3_ext.algorithms.options.a3c import OptionA3C
    from sb3_ext.algorithms.options.skills.pick_and_place import PickAndPlaceSkills
    from sb3_ext.algorithms.options.skills.push import PushSkills
    from sb3_ext.algorithms.ppo import PPO, DualPPO
    from sb3_ext.algorithms.sac import SAC
    from sb3_ext.algorithms.td3 import TD3
    from sb3_ext.algorithms.tqc import TQC
    from sb3_ext.callbacks import (
        CheckpointCallback,
        CurriculumCallback,
        EpisodeStatsCallback,
        EvalCallback,
        PhaseTimerCallback,
    )
    from sb3_ext.callbacks.resuming import resume
    from sb3_ext.core.errors import NonFiniteError
    from sb3_ext.core.option import Option
    from sb3_ext.core.registry import register_algorithm
    from sb3_ext.core.schedules import Schedule
    from sb3_ext.envs.factory import make_vec_env
    from sb3_ext.evaluation.cross_play import cross_play
    from sb3_ext.evaluation.results import Evaluation
    from sb3_ext.evaluation.scoring import evaluate
    from sb3_ext.imitation.demonstrations.data import Demonstrations
    from sb3_ext.imitation.demonstrations.recording import record
    from sb3_ext.multiagent.pools import PartnerPool
    from sb3_ext.multiagent.split_policy import SplitPolicy
    from sb3_ext.nn.policies.extractors import BoardCNN, ImageAndVectorExtractor, NarrowCNN, SmallCNN
    from sb3_ext.persistence.loading import load
    from sb3_ext.spaces.agents import AgentSpec
    from sb3_ext.training.off_policy.prioritized import PrioritizedReplayBuffer
    from sb3_ext.zoo.acting import raw_policy
    from sb3_ext.zoo.exporting import export
    from sb3_ext.zoo.from_config import make_model

__all__ = [
    "A2C",
    "ACKTR",
    "DDPG",
    "DQN",
    "GAC",
    "GAIL",
    "PPO",
    "SAC",
    "TD3",
    "TQC",
    "AgentSpec",
    "BoardCNN",
    "CheckpointCallback",
    "CurriculumCallback",
    "Demonstrations",
    "DualA2C",
    "DualACKTR",
    "DualPPO",
    "DualSAC",
    "EpisodeStatsCallback",
    "EvalCallback",
    "Evaluation",
    "ImageAndVectorExtractor",
    "NarrowCNN",
    "NonFiniteError",
    "Option",
    "OptionA3C",
    "PartnerPool",
    "PhaseTimerCallback",
    "PickAndPlaceSkills",
    "PrioritizedReplayBuffer",
    "PushSkills",
    "Schedule",
    "SmallCNN",
    "SplitPolicy",
    "clone_behaviour",
    "cross_play",
    "evaluate",
    "export",
    "load",
    "make_model",
    "make_vec_env",
    "raw_policy",
    "record",
    "register_algorithm",
    "resume",
]

# Imported on first use, so that `sb3-ext --help` does not wait for torch.
_MODULES = {
    "algorithms.cloning": ("clone_behaviour",),
    "algorithms.ddpg": ("DDPG",),
    "algorithms.dqn.dqn": ("DQN",),
    "algorithms.gac.gac": ("GAC",),
    "algorithms.gail.gail": ("GAIL",),
    "training.off_policy.prioritized": ("PrioritizedReplayBuffer",),
    "algorithms.a2c": ("A2C", "DualA2C"),
    "algorithms.acktr": ("ACKTR", "DualACKTR"),
    "algorithms.dual_sac": ("DualSAC",),
    "algorithms.ppo": ("PPO", "DualPPO"),
    "evaluation.cross_play": ("cross_play",),
    "algorithms.options.a3c": ("OptionA3C",),
    "algorithms.options.skills.pick_and_place": ("PickAndPlaceSkills",),
    "algorithms.options.skills.push": ("PushSkills",),
    "algorithms.sac": ("SAC",),
    "algorithms.td3": ("TD3",),
    "algorithms.tqc": ("TQC",),
    "spaces.agents": ("AgentSpec",),
    "core.errors": ("NonFiniteError",),
    "core.option": ("Option",),
    "core.schedules": ("Schedule",),
    "callbacks": ("CheckpointCallback", "CurriculumCallback", "EpisodeStatsCallback", "EvalCallback", "PhaseTimerCallback"),
    "callbacks.resuming": ("resume",),
    "imitation.demonstrations.data": ("Demonstrations",),
    "imitation.demonstrations.recording": ("record",),
    "evaluation.scoring": ("evaluate",),
    "evaluation.results": ("Evaluation",),
    "multiagent.pools": ("PartnerPool",),
    "nn.policies.extractors": ("BoardCNN", "ImageAndVectorExtractor", "NarrowCNN", "SmallCNN"),
    "persistence.loading": ("load",),
    "multiagent.split_policy": ("SplitPolicy",),
    "core.registry": ("register_algorithm",),
    "envs.factory": ("make_vec_env",),
    "zoo.acting": ("raw_policy",),
    "zoo.exporting": ("export",),
    "zoo.from_config": ("make_model",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
