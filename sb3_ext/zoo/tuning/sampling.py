"""A search space in Optuna's terms. A study's parameters have the config's own names and values."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_ext.zoo.search_space import Space

_TPE_GOOD_SHARE = 0.1
"""TPE samples near this share of the finished trials."""


def _encoded(choice: Any) -> Any:
    """A choice as Optuna can store it: lists and dicts become JSON."""
    return json.dumps(choice) if isinstance(choice, (list, dict)) else choice


def suggest(trial: optuna.Trial, space: Space) -> None:
    """Ask ``trial`` for a value of every dimension, which fills ``trial.params``."""
    for name, dimension in space.items():
        if isinstance(dimension, list):
            trial.suggest_categorical(name, [_encoded(choice) for choice in dimension])
        elif isinstance(dimension["low"], int) and isinstance(dimension["high"], int):
            trial.suggest_int(name, **dimension)
        else:
            trial.suggest_float(name, **dimension)


def decoded(params: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """A trial's ``params`` as a config would hold them."""
    values = {}
    for name, dimension in space.items():
        if isinstance(dimension, list):
            values[name] = next(choice for choice in dimension if _encoded(choice) == params[name])
        else:
            values[name] = params[name]
    return values


def make_sampler(name: str, seed: int, n_startup_trials: int) -> optuna.samplers.BaseSampler:
    """The random sampler, or else TPE, whose constant liar steers it away from the trials that are still running."""
    if name == "random":
        return optuna.samplers.RandomSampler(seed)
    return optuna.samplers.TPESampler(n_startup_trials=n_startup_trials, seed=seed, multivariate=True, constant_liar=True)


def sample(
    space: Space, trials: Sequence[FrozenTrial], bad: Collection[int], name: str, seed: int, n_startup_trials: int
) -> dict[str, Any]:
    """The next trial's parameters, from the sampler ``name`` once it has seen ``trials``.

    Optuna's samplers ignore failed trials, and so keep returning to the settings that failed. The sampler therefore gets a
    copy of the study, in which the bad trials were pruned before their first score. TPE ranks those below all others.

    :param bad: The numbers of the trials that failed because of their settings. They count among the ``n_startup_trials``.
    """
    n_scored = sum(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in trials)
    bad_state = TrialState.PRUNED
    if n_scored < _TPE_GOOD_SHARE * (n_scored + len(bad)):
        # With so few scored trials, TPE would count bad ones as good. As running trials, it avoids them without ranking them.
        bad_state = TrialState.RUNNING
        n_startup_trials = max(n_startup_trials - len(bad), 0)
    copy = optuna.create_study(sampler=make_sampler(name, seed, n_startup_trials), direction="maximize")
    for trial in trials:
        if trial.number in bad:
            copy.add_trial(optuna.create_trial(state=bad_state, params=trial.params, distributions=trial.distributions))
        elif trial.state != TrialState.WAITING:  # ask() would take a waiting trial, and sample nothing.
            copy.add_trial(trial)
    proposal = copy.ask()
    suggest(proposal, space)
    return proposal.params


def make_pruner(name: str, n_startup_trials: int, n_evaluations: int) -> optuna.pruners.BasePruner:
    """The pruner ``median``, ``halving`` or ``none``. No pruner acts within the first third of ``n_evaluations``."""
    first = n_evaluations // 3 + 1
    if name == "median":
        return optuna.pruners.MedianPruner(n_startup_trials, n_warmup_steps=first)
    return optuna.pruners.SuccessiveHalvingPruner(min_resource=first) if name == "halving" else optuna.pruners.NopPruner()
