"""Variants, which are groups of runs that differ only by seed, and how they compare."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from sb3_ext.zoo.analysis.intervals import improvement_interval, probability_of_improvement
from sb3_ext.zoo.analysis.runs import Run

_LONGEST_LABEL = 60


@dataclass(frozen=True)
class Variant:
    """The runs of one algorithm and config on one env, in the order of their seeds."""

    env: str
    label: str
    runs: list[Run]


def group_runs(runs: Sequence[Run]) -> list[Variant]:
    """Group runs into variants, ordered by env. Where variants share a name, their labels add the settings that differ."""
    namesakes: dict[tuple[str, str], list[list[Run]]] = {}
    for run in runs:
        groups = namesakes.setdefault((run.env, run.name), [])
        seeds = next((group for group in groups if group[0].config == run.config), None)
        if seeds is None:
            groups.append([run])
        else:
            _warn_of_repeated_seed(run, seeds)
            seeds.append(run)
    variants = []
    for (env, name), groups in namesakes.items():
        labels = _labels(name, [group[0].config for group in groups])
        for label, group in zip(labels, groups, strict=True):
            variants.append(Variant(env, label, sorted(group, key=lambda run: run.seed or 0)))
    envs = list(dict.fromkeys(run.env for run in runs))
    return sorted(variants, key=lambda variant: envs.index(variant.env))


def _warn_of_repeated_seed(run: Run, others: list[Run]) -> None:
    def origin(run: Run) -> tuple[int, str | None] | None:
        return None if run.folder is None else (run.folder.settings.seed, run.folder.settings.trained_agent)

    if origin(run) is not None and origin(run) in map(origin, others):
        warnings.warn(f"{run.path} repeats another run's seed, so the intervals are too narrow.", stacklevel=1)


def _labels(name: str, configs: list[dict[str, object]]) -> list[str]:
    """A label for each config: with all differing settings, or if too long with one that suffices, or else with a number."""
    if len(configs) == 1:
        return [name]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    for shown in (differing, *([key] for key in differing)):
        labels = [" ".join([name, *(f"{key}:{config[key]}" for key in shown if key in config)]) for config in configs]
        if len(set(labels)) == len(labels) and max(map(len, labels)) <= _LONGEST_LABEL:
            return labels
    return [f"{name} config {number}" for number in range(1, len(configs) + 1)]


class Improvement(NamedTuple):
    """The probability that a run of ``variant`` scores higher than one of ``other``, over the tasks that both ran."""

    variant: str
    other: str
    n_tasks: int
    probability: float
    interval: tuple[float, float]


def improvements(scores: Mapping[tuple[str, str], Sequence[float]]) -> list[Improvement]:
    """The probability of improvement for each pair of variants that share a task, with the likelier winner first.

    :param scores: The runs' scores, by variant label and task. A single run has no interval, so it is not compared.
    """
    by_label: dict[str, dict[str, np.ndarray]] = {}
    for (label, task), values in scores.items():
        if len(values) > 1:
            by_label.setdefault(label, {})[task] = np.array(values)
    found = []
    for label, other in combinations(by_label, 2):
        tasks = [(values, by_label[other][task]) for task, values in by_label[label].items() if task in by_label[other]]
        if not tasks:
            continue
        if probability_of_improvement(tasks) < 0.5:
            label, other = other, label
            tasks = [(second, first) for first, second in tasks]
        low, high = improvement_interval(tasks).tolist()
        found.append(Improvement(label, other, len(tasks), probability_of_improvement(tasks), (low, high)))
    return found
