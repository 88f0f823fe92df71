"""Plot learning curves, and print the final scores.

Runs with the same env, name and config are seeds of one curve. The line is
their interquartile mean (IQM), and the band is its 95% bootstrap interval.
Each env gets a panel.

examples:
  sb3-ext plot logs -o curves.png
  sb3-ext plot logs/ppo logs/a2c --labels PPO A2C -x time -o curves.pdf
  sb3-ext plot logs/ppo -y train/value_loss --log-y -o loss.png
"""

import argparse
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from sb3_ext.cli.arguments import section
from sb3_ext.cli.comparison import add_comparison_arguments, check_output, improvement_tables
from sb3_ext.core.errors import as_input_errors

if TYPE_CHECKING:
    from sb3_ext.cli.tables import Table
    from sb3_ext.zoo.analysis.learning import VariantCurves
    from sb3_ext.zoo.analysis.metrics import Metric

_ADVICE = "Pass run folders, folders with a monitor.csv, or a folder above them such as logs/ppo."


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a share of the run from 0 to 1, such as 0.1, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``plot``."""
    parser.usage = "%(prog)s RUN [RUN ...] [-o FILE] [options]"
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="run folders, folders with SB3's monitor.csv files, or folders above them such as logs/ppo",
    )
    output = section(parser, "output")
    output.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write the figure to a .png, .svg or .pdf file (default: draw nothing, and only print the tables)",
    )
    add_comparison_arguments(output)

    add = section(parser, "curves").add_argument
    add(
        "-y",
        "--metric",
        default="return",
        metavar="NAME",
        help="what to plot: return, success (rate), length (of episodes), or a logged key such as train/value_loss (default: "
        "%(default)s)",
    )
    add(
        "-x",
        "--x-axis",
        choices=("steps", "time"),
        default="steps",
        help="plot over env steps or over training time (default: %(default)s)",
    )
    add("--evaluations", action="store_true", help="plot the evaluations instead of the training episodes")
    add("--agent", "--score", metavar="NAME", help="plot the return or logged key of this agent or group, not the team's")
    add(
        "--smooth",
        type=_share,
        default=0.05,
        metavar="SHARE",
        help="the width of the moving average, as a share of a run's steps, at most 1; 0 turns it off (default: %(default)s)",
    )
    add("--log-y", action="store_true", help="use a logarithmic y axis")


def run(args: argparse.Namespace) -> None:
    """Read the runs' logs, draw the figure, and print the tables."""
    from sb3_ext.cli.table_files import TABLE_SUFFIXES, write_tables
    from sb3_ext.zoo.analysis.drawing import View, draw_curves
    from sb3_ext.zoo.analysis.learning import read_curves
    from sb3_ext.zoo.analysis.metrics import Metric
    from sb3_ext.zoo.analysis.runs import collect_runs, logged_runs
    from sb3_ext.zoo.figures import FIGURE_SUFFIXES

    check_output("-o", args.output, FIGURE_SUFFIXES)
    check_output("--table", args.table, TABLE_SUFFIXES)
    metric = Metric(args.metric, args.agent, args.evaluations)
    saved = []
    with as_input_errors():
        variants = read_curves(collect_runs(args.runs, args.labels, logged_runs, _ADVICE), metric)
        tables = _tables(variants, metric)
        if args.output is not None:
            draw_curves(variants, View(metric.title, args.x_axis == "time", args.smooth, args.log_y), args.output)
            saved.append(args.output)
        if args.table is not None:
            saved += write_tables(tables, args.table)
    for table in tables:
        table.print()
    for path in saved:
        print(f"Saved {path}")


def _tables(variants: list["VariantCurves"], metric: "Metric") -> list["Table"]:
    import numpy as np

    from sb3_ext.cli.tables import Cell, Interval, Table
    from sb3_ext.zoo.analysis.intervals import INTERVAL_NAME, bootstrap_interval, interquartile_mean
    from sb3_ext.zoo.analysis.variants import improvements

    records: list[dict[str, Cell]] = []
    all_scores = {}
    for variant in variants:
        scores = np.array([curve.final_score(metric.final_share) for curve in variant.curves])
        all_scores[variant.label, variant.env] = scores.tolist()
        records.append(
            {
                "env": variant.env,
                "variant": variant.label,
                "runs": len(scores),
                "steps": round(median(curve.steps[-1] for curve in variant.curves)),
                "IQM": float(interquartile_mean(scores)),
                INTERVAL_NAME: Interval(*bootstrap_interval(scores).tolist()) if len(scores) > 1 else None,
                "minutes": round(float(median(curve.seconds[-1] for curve in variant.curves)) / 60, 2),
            }
        )
    when = "at the last evaluation" if metric.of_evaluations else f"over the last {metric.final_share:.0%} of the steps"
    summary = Table.of_records("summary", f"{metric.title} {when}", records)
    return [summary, *improvement_tables(improvements(all_scores), "envs")]
