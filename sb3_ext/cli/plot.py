"""Draw learning curves with intervals over seeds, and print the final scores."""

import argparse
from pathlib import Path

from sb3_ext.cli.arguments import check_writable
from sb3_ext.core.errors import InputError, as_input_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The runs, the picture and its axes."""
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="run folders, or folders above them")
    add("-o", "--output", type=Path, metavar="FILE", help="a .png, .svg or .pdf (default: print only the table)")
    add("-x", "--x-axis", choices=("steps", "time"), default="steps", help="default: %(default)s")
    add("--evaluations", action="store_true", help="show the evaluations instead of the training episodes")


def run(args: argparse.Namespace) -> None:
    """Runs that share an env, an algorithm and a config are seeds of one curve."""
    check_writable("-o", args.output)
    import numpy as np

    from sb3_ext.cli.tables import brief, print_table
    from sb3_ext.zoo.curves import FINAL_SHARE, draw_curves, read_groups
    from sb3_ext.zoo.figures import FIGURE_SUFFIXES
    from sb3_ext.zoo.intervals import CONFIDENCE, bootstrap_interval, interquartile_mean

    if args.output is not None and args.output.suffix.lower() not in FIGURE_SUFFIXES:
        raise InputError(f"Cannot write a picture as {args.output.name!r}. End the name with {', '.join(FIGURE_SUFFIXES)}.")
    with as_input_errors():
        groups, rows = read_groups(args.runs, args.evaluations), []
        if args.output is not None:
            y_label = "evaluation return" if args.evaluations else "training return"
            draw_curves(groups, "seconds" if args.x_axis == "time" else "steps", y_label, args.output)
    for group in groups:
        end = group.end("steps")
        scores = np.array([curve.final_score(end, 0 if args.evaluations else FINAL_SHARE) for curve in group.curves])
        interval = " to ".join(map(brief, bootstrap_interval(scores))) if len(scores) > 1 else None
        rows.append([group.env, group.label, len(scores), f"{end:,.0f}", float(interquartile_mean(scores)), interval])
    title = "Last evaluation" if args.evaluations else f"Training return over the last {FINAL_SHARE:.0%} of the steps"
    print_table(title, ["env", "algorithm", "runs", "steps", "IQM", f"{CONFIDENCE:.0%} interval"], rows)
    if args.output is not None:
        print(f"Saved {args.output}")
