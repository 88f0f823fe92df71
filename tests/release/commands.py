"""The command line: its commands and flags, and the configs that it takes."""

import argparse
import io
import tomllib
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any
from unittest.mock import patch

from sb3_ext.cli import main
from tests.release import ROOT, read_yaml
from tests.release.comparison import REQUIRED, plain_default

_COUNTS = {
    None: ["one"],
    0: ["none"],
    1: ["one"],
    argparse.OPTIONAL: ["none", "one"],
    argparse.ONE_OR_MORE: ["one", "several"],
    argparse.ZERO_OR_MORE: ["none", "one", "several"],
    argparse.REMAINDER: ["none", "one", "several", "flags"],
}
_NUMBER_FORMS = ("3", "1e1", "-1")


def run(*words: Any) -> tuple[str, str]:
    """Run a command that must succeed, and return what it printed to stdout and to stderr."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        status = main([str(word) for word in words])
    assert status == 0, stderr.getvalue()
    return stdout.getvalue(), stderr.getvalue()


def parser_of(*command: str) -> argparse.ArgumentParser:
    """The parser that answers ``--help``."""
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        main([*command, "--help"])
    return print_help.call_args.args[0]


def describe_commands() -> dict[str, Any]:
    """The flags and the positional arguments of the program, and of each of its commands."""
    description = {"sb3-ext": describe_parser(parser_of())}
    for command in description["sb3-ext"]["argument 1"]["choices"]:
        description[command] = describe_parser(parser_of(command))
    return description


def describe_parser(parser: argparse.ArgumentParser) -> dict[str, Any]:
    description: dict[str, Any] = {}
    required = []
    n_positional = 0
    for action in parser._actions:
        names = action.option_strings
        if not names:
            n_positional += 1
            names = [f"argument {n_positional}"]
        if action.required and action.nargs != argparse.REMAINDER:  # Versions of Python disagree on the remainder.
            required.append(names[0])
        for name in names:
            description[name] = _describe_action(action)
    description[REQUIRED] = required
    return description


def _describe_action(action: argparse.Action) -> dict[str, Any]:
    description: dict[str, Any] = {"values": list(_COUNTS.get(action.nargs, []))}
    default = action.default
    if isinstance(default, list) and len(default) == 1:  # A flag that learns to take several values keeps its default.
        default = default[0]
    if default is not argparse.SUPPRESS and not action.required and action.nargs != argparse.REMAINDER:
        description["default"] = plain_default(default)
    if action.choices is not None:
        description["choices"] = list(action.choices)
    numbers = [text for text in _NUMBER_FORMS if _reads_as_number(action, text)]
    if numbers:
        description["numbers"] = numbers
    return description


def _reads_as_number(action: argparse.Action, text: str) -> bool:
    try:
        return action.type is not None and action.type(text) == float(text)
    except (ValueError, argparse.ArgumentTypeError):
        return False


def describe_package() -> dict[str, Any]:
    """The shipped configs with their sections, and what ``pip`` offers."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    configs = sorted((ROOT / "zoo_configs").glob("*.yml"))
    return {
        "configs": {path.name: list(read_yaml(path)) for path in configs},
        "extras": list(project["optional-dependencies"]),
        "scripts": list(project["scripts"]),
    }
