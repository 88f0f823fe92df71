"""Walking the tree of a run's callbacks, which nest in ``CallbackList`` and ``EventCallback``."""

from collections.abc import Callable, Iterator
from functools import partial

from stable_baselines3.common import callbacks as stock

from sb3_ext.core.overrides import overrides, trusted

for _callback_class in (
    stock.CallbackList,
    stock.CheckpointCallback,
    stock.ConvertCallback,
    stock.EvalCallback,
    stock.EventCallback,
    stock.EveryNTimesteps,
    stock.LogEveryNTimesteps,
    stock.ProgressBarCallback,
    stock.StopTrainingOnMaxEpisodes,
    stock.StopTrainingOnNoModelImprovement,
    stock.StopTrainingOnRewardThreshold,
):
    trusted(_callback_class)


def walk(callback: object) -> Iterator[stock.BaseCallback]:
    """``callback`` and all below it, in the order in which they are called."""
    if not isinstance(callback, stock.BaseCallback):
        return
    yield callback
    if isinstance(callback, stock.CallbackList):
        children: list[object] = [*callback.callbacks]
    elif isinstance(callback, stock.EventCallback) and not isinstance(callback, stock.LogEveryNTimesteps):
        children = [getattr(callback, "callback_on_new_best", None), callback.callback]
    else:
        children = []
    for child in children:
        yield from walk(child)


def needs_scores(callback: stock.BaseCallback) -> bool:
    """Whether any callback runs code that is not ``trusted``, which may read a step's tensors or change the policy."""
    return any(overrides(each) or _calls_function(each) for each in walk(callback))


def _calls_function(callback: stock.BaseCallback) -> bool:
    return isinstance(callback, stock.ConvertCallback) and callback.callback is not None


def report_env_crash(root: stock.BaseCallback) -> None:
    """Let our ``CheckpointCallback`` save a run whose env has just failed."""
    for each in walk(root):
        getattr(each, "_on_env_crash", lambda: None)()


def run_before_rollouts(root: stock.BaseCallback, function: Callable[[], None], *, first: bool = False) -> Callable[[], None]:
    """Call ``function`` at the start of each rollout, before any callback's ``on_rollout_start``.

    :param first: Run it before the functions that are already registered.
    :return: A function that unregisters it.
    """
    if "_before_rollouts" not in vars(root):
        vars(root).update(_before_rollouts=[], on_rollout_start=trusted(partial(_start_rollout, root)))
    functions = vars(root)["_before_rollouts"]
    if function not in functions:
        functions.insert(0 if first else len(functions), function)
    return partial(functions.remove, function)


def _start_rollout(root: stock.BaseCallback) -> None:
    for function in list(vars(root)["_before_rollouts"]):
        function()
    type(root).on_rollout_start(root)
