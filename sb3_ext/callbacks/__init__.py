"""Callbacks for our models, and for those of SB3 and sb3-contrib."""

from sb3_ext.callbacks.checkpoint import CheckpointCallback
from sb3_ext.callbacks.curriculum import CurriculumCallback
from sb3_ext.callbacks.episode_stats import EpisodeStatsCallback
from sb3_ext.callbacks.evaluation import EvalCallback
from sb3_ext.callbacks.timer import PhaseTimerCallback

__all__ = ["CheckpointCallback", "CurriculumCallback", "EpisodeStatsCallback", "EvalCallback", "PhaseTimerCallback"]
