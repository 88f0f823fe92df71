"""What ``eval`` prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from sb3_ext.cli.comparison import improvement_tables
from sb3_ext.cli.tables import Cell, Interval, Share, Table
from sb3_ext.zoo.analysis.intervals import INTERVAL_NAME
from sb3_ext.zoo.analysis.scores import Results, RunScore, VariantScores, compare


def print_results(results: Results, n_episodes: int) -> None:
    """Print the results of one run."""
    print(
        f"Mean return {results['mean_reward']:.2f} +/- {results['std_reward']:.2f} over {n_episodes} episodes, "
        f"after {results['timesteps']:,} steps of training"
    )
    if "outcomes" in results:
        print(_outcome_counts(results["outcomes"]))
    for name, mean_return in results["agent_rewards"].items():
        outcomes = results.get("agent_outcomes", {}).get(name)
        print(f"  {name}: {mean_return:.2f}" + ("" if outcomes is None else f" ({_outcome_counts(outcomes)})"))
    if results["success_rate"] is not None:
        print(f"Success rate {results['success_rate']:.0%}")
    for name, mean in results.get("episode_stats", {}).items():
        print(f"{name} {mean:.4g}")


def _outcome_counts(outcomes: dict[str, int]) -> str:
    return ", ".join(f"{kind} {count}" for kind, count in outcomes.items())


def as_json(entries: Sequence[VariantScores]) -> dict[str, Any]:
    """The results of several runs, as ``eval --json`` prints them."""
    runs = []
    variants = []
    for entry in entries:
        names = {"env": entry.env, "variant": entry.label, "sweep": entry.setting}
        variants.append(names | entry.summary())
        for each in entry.runs:
            facts = {"folder": str(each.run.path), "seed": each.run.seed, "state": each.run.state, "counts": each.counts}
            runs.append(names | facts | each.results | {"minutes": each.minutes})
    return {"runs": runs, "variants": variants, "improvements": [each._asdict() for each in compare(entries)]}


def as_tables(entries: Sequence[VariantScores], n_episodes: int) -> list[Table]:
    """The tables of variants, of runs, of agents' returns and episode statistics, and of probabilities of improvement."""
    title = f"Mean return over {n_episodes} episodes"
    tables = [
        Table.of_records("summary", f"{title}, by variant", [_variant_record(entry) for entry in entries]),
        Table.of_records("runs", f"{title}, by run", [_run_record(entry, each) for entry in entries for each in entry.runs]),
    ]
    details = [record for entry in entries for record in _detail_records(entry)]
    if details:
        tables.append(Table.of_records("details", "Agents' returns and the episodes' statistics", details))
    return tables + improvement_tables(compare(entries), "tasks" if entries[0].setting else "envs")


def _variant_record(entry: VariantScores) -> dict[str, Cell]:
    summary = entry.summary()
    has_several = len(entry.scores) > 1
    return {
        **_names(entry),
        "runs": len(entry.scores),
        "median": summary["median"],
        "each seed": entry.scores if has_several else None,
        "IQM": summary["iqm"] if has_several else None,
        INTERVAL_NAME: Interval(*summary["interval"]) if has_several else None,
        **_shared_columns(summary, summary["minutes"]),
    }


def _run_record(entry: VariantScores, scored: RunScore) -> dict[str, Cell]:
    run = scored.run
    return {
        **_names(entry),
        "run": str(run.path),
        "seed": None if run.seed is None else str(run.seed),
        "state": run.state if run.is_unfinished else None,
        "return": scored.results["mean_reward"],
        "std": scored.results["std_reward"],
        **_shared_columns(scored.results, scored.minutes),
    }


def _detail_records(entry: VariantScores) -> Iterator[dict[str, Cell]]:
    summary = entry.summary()
    for key, prefix in (("agent_rewards", "return of "), ("episode_stats", "")):
        of_runs = [each.results.get(key, {}) for each in entry.counted]
        for name, median in summary[key].items():
            values = [means[name] for means in of_runs if name in means]
            each_seed = values if len(values) > 1 else None
            yield _names(entry) | {"quantity": f"{prefix}{name}", "median": median, "each seed": each_seed}


def _names(entry: VariantScores) -> dict[str, Cell]:
    names: dict[str, Cell] = {"env": entry.env, "variant": entry.label}
    for key, value in entry.setting.items():
        names[f"sweep {key}"] = value if isinstance(value, int | float) and not isinstance(value, bool) else str(value)
    return names


def _shared_columns(results: Results, minutes: float | None) -> dict[str, Cell]:
    return {
        "success": None if results["success_rate"] is None else Share(results["success_rate"]),
        "steps": results["timesteps"],
        "minutes": None if minutes is None else round(minutes, 2),
    }
