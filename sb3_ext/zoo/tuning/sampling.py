"""A search space in Optuna's terms. A study's parameters have the config's own names and values."""

import json
from collections.abc import Mapping
from typing import Any

import optuna

from sb3_ext.zoo.search_space import Space


def _encoded(choice: Any) -> Any:
    """Optuna stores only scalars."""
    return json.dumps(choice) if isinstance(choice, (list, dict)) else choice


def suggest(trial: optuna.Trial, space: Space) -> None:
    """Fill ``trial.params``."""
    for name, dimension in space.items():
        if isinstance(dimension, list):
            trial.suggest_categorical(name, [_encoded(choice) for choice in dimension])
        elif isinstance(dimension["low"], int) and isinstance(dimension["high"], int):
            trial.suggest_int(name, **dimension)
        else:
            trial.suggest_float(name, **dimension)


def decoded(params: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """A trial's ``params`` as a config would hold them."""
    return {
        name: next(each for each in dimension if _encoded(each) == params[name])
        if isinstance(dimension, list)
        else params[name]
        for name, dimension in space.items()
    }


def make_sampler(name: str, seed: int, n_startup_trials: int) -> optuna.samplers.BaseSampler:
    """``random``, or else TPE, which keeps away from the trials that are still running."""
    if name == "random":
        return optuna.samplers.RandomSampler(seed)
    return optuna.samplers.TPESampler(n_startup_trials=n_startup_trials, seed=seed, multivariate=True, constant_liar=True)


def make_pruner(name: str, n_startup_trials: int, n_evaluations: int) -> optuna.pruners.BasePruner:
    """``median``, ``halving`` or ``none``. Neither prunes in the first third of a trial."""
    first = n_evaluations // 3 + 1
    if name == "median":
        return optuna.pruners.MedianPruner(n_startup_trials, n_warmup_steps=first)
    return optuna.pruners.SuccessiveHalvingPruner(min_resource=first) if name == "halving" else optuna.pruners.NopPruner()
