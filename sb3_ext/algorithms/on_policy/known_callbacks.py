"""Which callbacks are known to need nothing from a step beyond what the env returned."""

from stable_baselines3.common import callbacks as stock

_KNOWN = frozenset(
    {
        stock.CallbackList,
        stock.CheckpointCallback,
        stock.EvalCallback,
        stock.EventCallback,
        stock.EveryNTimesteps,
        stock.ProgressBarCallback,
        stock.StopTrainingOnMaxEpisodes,
        stock.StopTrainingOnNoModelImprovement,
        stock.StopTrainingOnRewardThreshold,
    }
)


def is_known(callback: stock.BaseCallback | None) -> bool:
    """Whether ``callback`` and its children never read a step's tensors, and never touch the policy's parameters."""
    kind = type(callback)
    if callback is None or kind is stock.LogEveryNTimesteps:
        return True
    if kind is stock.ConvertCallback:
        return vars(callback)["callback"] is None
    if kind not in _KNOWN:
        return False
    attributes = vars(callback)
    children = [*attributes.get("callbacks", ()), attributes.get("callback"), attributes.get("callback_on_new_best")]
    return all(map(is_known, children))
