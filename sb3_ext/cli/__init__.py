"""The ``sb3-ext`` command. Its modules import torch only inside ``run``, so that ``--help`` answers at once."""

import argparse
import difflib
import os
import re
import shlex
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from sb3_ext import __version__
from sb3_ext.cli import check, cross_play, enjoy, evaluate, export, inspect, plot, record, runs, train, tune, zoo
from sb3_ext.cli.arguments import trust_of
from sb3_ext.cli.console import patient_console
from sb3_ext.core.errors import InputError, NonFiniteError, RankError, WorkerError
from sb3_ext.system.passwords import without_password

_COMMANDS = {
    "train": train,
    "runs": runs,
    "eval": evaluate,
    "enjoy": enjoy,
    "record": record,
    "export": export,
    "crossplay": cross_play,
    "inspect": inspect,
    "check": check,
    "tune": tune,
    "plot": plot,
    "zoo": zoo,
}
_OPTIMIZE = ("-optimize", "--optimize-hyperparameters")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse prints the whole usage. It may quote a storage's URL."""
        self.exit(2, f"sb3-ext: error: {without_password(message)}. See `{self.prog} --help`.\n")

    def refuse(self, unknown: list[str]) -> NoReturn:
        """Name the flag that was probably meant."""
        nearest = difflib.get_close_matches(unknown[0].partition("=")[0], self._option_string_actions, n=1)
        self.error(f"unrecognized arguments: {' '.join(unknown)}" + "".join(f" (did you mean {flag}?)" for flag in nearest))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 on success, 2 for bad input, 1 if training failed, and 128 + n after signal n."""
    argv = sys.argv[1:] if argv is None else argv
    sys.argv = [*map(without_password, sys.argv)]  # Trackers such as W&B save it.
    parser = _Parser(prog="sb3-ext", description="Train, tune, score and watch RL agents, as with RL Zoo.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # Abbreviated flags would break whenever a flag is added.
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False))
    if list(argv[:1]) == ["train"] and set(argv) & set(_OPTIMIZE):  # RL Zoo's way to tune.
        argv = ["tune", *(word for word in argv[1:] if word not in _OPTIMIZE)]
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        commands.choices[args.command].refuse(unknown)
    args.command_line = shlex.join(["sb3-ext", *map(without_password, argv)])
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # An env that draws with pygame would swallow SIGTERM.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As under `python -m`, a config may name modules in the working folder.
    try:
        with warnings.catch_warnings(), patient_console(), trust_of(args):
            warnings.showwarning = lambda message, *_, **__: print(f"sb3-ext: warning: {message}", file=sys.stderr)
            return _COMMANDS[args.command].run(args) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except MemoryError as error:
        print(f"sb3-ext: error: The memory ran out ({error}). Lower the sizes in the config.", file=sys.stderr)
        return 1
    except WorkerError as error:  # It holds a traceback, so it keeps its lines.
        print(f"sb3-ext: error: {error}", file=sys.stderr)
        return 1
    except (InputError, NonFiniteError, RankError) as error:
        if getattr(args, "verbose", 0) >= 2:
            raise
        message = re.sub(r"^Error: the file .*? wasn't a zip-file: ", "", str(error))  # SB3's words are for its users' code.
        print(f"sb3-ext: error: {' '.join(message.splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
