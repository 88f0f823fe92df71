"""Looking through the callbacks of a run, which nest in lists and under events."""

from collections.abc import Callable, Iterator
from functools import partial

from stable_baselines3.common import callbacks as stock

_KNOWN = frozenset(
    {
        stock.CallbackList,
        stock.CheckpointCallback,
        stock.EvalCallback,
        stock.EventCallback,
        stock.EveryNTimesteps,
        stock.LogEveryNTimesteps,
        stock.ProgressBarCallback,
        stock.StopTrainingOnMaxEpisodes,
        stock.StopTrainingOnNoModelImprovement,
        stock.StopTrainingOnRewardThreshold,
    }
)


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
    """Whether any callback may read a step's actions and tensors, or rebind the policy's parameters.

    Ours say that they do not with ``_needs_scores = False``, which a subclass does not inherit.
    """
    return any(
        each.callback is not None
        if type(each) is stock.ConvertCallback
        else type(each) not in _KNOWN and vars(type(each)).get("_needs_scores", True)
        for each in walk(callback)
    )


def report_env_crash(root: stock.BaseCallback) -> None:
    """Let our ``CheckpointCallback`` save a run whose env has just failed."""
    for each in walk(root):
        getattr(each, "_on_env_crash", lambda: None)()


def run_before_rollouts(root: stock.BaseCallback, function: Callable[[], None], *, first: bool = False) -> Callable[[], None]:
    """Call ``function`` at each rollout's start, before any callback hears of it. The result undoes this."""
    if "_before_rollouts" not in vars(root):
        vars(root).update(_before_rollouts=[], on_rollout_start=partial(_start_rollout, root))
    functions = vars(root)["_before_rollouts"]
    if function not in functions:
        functions.insert(0 if first else len(functions), function)
    return partial(functions.remove, function)


def _start_rollout(root: stock.BaseCallback) -> None:
    for function in list(vars(root)["_before_rollouts"]):
        function()
    type(root).on_rollout_start(root)
