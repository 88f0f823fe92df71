"""Describe a saved model without running any code from it.

Prints its algorithm, env, spaces, agents, steps and library versions, and
whether it loads with --safe or holds code that you would have to trust.

example:
  sb3-ext inspect logs/ppo/CartPole-v1_1/CartPole-v1.zip
"""

import argparse
import json
from pathlib import Path

from sb3_ext.cli.arguments import add_json_argument
from sb3_ext.core.errors import InputError, as_input_errors, nearest_path_hint
from sb3_ext.core.trust import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``inspect``."""
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="a model's zip from sb3-ext, SB3 or RL Zoo, or the folder of a finished run",
    )
    add_json_argument(parser)


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "unknown" if value is None else " ".join(str(value).split())


def run(args: argparse.Namespace) -> None:
    """Print a line for each fact."""
    from sb3_ext.persistence.inspection import inspect_file
    from sb3_ext.spaces.description import describe_space
    from sb3_ext.zoo.run_folder import RunFolder

    if args.file.suffix in (".pkl", ".onnx", ".npz", ".pth"):
        raise InputError(f"{args.file} is no model's zip, and only those can be inspected. Pass the zip or its run's folder.")
    if not (args.file.exists() or Path(f"{args.file}.zip").exists()):
        advice = nearest_path_hint(args.file) or "Pass a model's zip or its run's folder."
        raise InputError(f"There is no {args.file}. {advice}")
    with as_input_errors():
        facts = inspect_file(RunFolder.open(args.file).model if args.file.is_dir() else args.file)
    if args.json:
        described = {key: facts[key] and describe_space(facts[key]) for key in ("observation_space", "action_space")}
        print(json.dumps(facts | described, default=str))
        return
    needs = facts.pop("needs_trust")
    facts["needs_trust"] = f"yes, for {_shown(needs)}" if needs else "no, the zip loads with --safe"
    for key, value in facts.items():
        print(f"{key.replace('_', ' ').capitalize() + ':':19}{printable(_shown(value))}")
