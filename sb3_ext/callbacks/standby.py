"""Deciding when to save a standby checkpoint, which lets a stop signal interrupt an evaluation.

An evaluation runs in the middle of a rollout, and its result may steer the run. A run that abandons an evaluation must
therefore resume from the start of that rollout. The standby checkpoint is saved there, and is kept only if it is needed.
"""

from stable_baselines3.common import callbacks as stock
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_ext.callbacks.evaluation import EvalCallback
from sb3_ext.training.callback_tree import walk


class EvaluationForecast:
    """Tells at the start of a rollout whether one of our ``EvalCallback`` will evaluate in it."""

    def __init__(self, root: stock.BaseCallback, model: BaseAlgorithm) -> None:
        self._root = root
        self._model = model
        self._evaluations = [each for each in walk(root) if isinstance(each, EvalCallback)]
        self._calls_before: int | None = None
        self._longest_rollout: int | None = None

    def is_near(self) -> bool:
        """Whether the coming rollout may contain an evaluation. Call it at the start of every rollout."""
        if not self._evaluations:
            return False
        if self._calls_before is not None:
            self._longest_rollout = max(self._longest_rollout or 0, self._root.n_calls - self._calls_before)
        self._calls_before = self._root.n_calls
        length = _stated_rollout_length(self._model) or self._longest_rollout
        waits = [each.eval_freq - each.n_calls % each.eval_freq for each in self._evaluations if each.eval_freq > 0]
        return any(length is None or wait <= length for wait in waits)


def _stated_rollout_length(model: BaseAlgorithm) -> int | None:
    """The length of a rollout in callback calls, or ``None`` if it is not fixed, as for a rollout of whole episodes."""
    if isinstance(model, OnPolicyAlgorithm):
        return model._rollout_length() if hasattr(model, "_rollout_length") else model.n_steps
    frequency = getattr(model, "train_freq", None)
    return frequency.frequency if frequency is not None and frequency.unit is TrainFrequencyUnit.STEP else None
