"""The ``sb3-ext`` command.

Each subcommand is a module with ``add_arguments(parser)`` and ``run(args)``. The module's docstring is its ``--help`` text,
printed as it is, so keep it within 79 columns. Torch is imported only inside ``run``, so that ``--help`` answers at once.
"""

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
from sb3_ext.cli.console import tolerating_full_disk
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
_DESCRIPTION = """\
Train, tune, evaluate and watch reinforcement learning agents, with RL Zoo's
flags, configs and folder layout.

A run is one algorithm trained on one env with one seed. Its folder holds its
config, logs, checkpoints and final model. To get started:

  sb3-ext train --algo ppo --env CartPole-v1
  sb3-ext eval logs/ppo/CartPole-v1_1
  sb3-ext plot logs -o curves.png
"""
_EPILOG = """\
`sb3-ext COMMAND --help` describes a command's flags.

The exit status is 0 on success, 1 if training failed, 2 for bad input, and
128 + n after signal n.
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with one line, where argparse prints the whole usage. The message may quote a URL, so passwords are hidden."""
        self.exit(2, f"sb3-ext: error: {without_password(message)}. See `{self.prog} --help`.\n")

    def refuse(self, unknown: list[str]) -> NoReturn:
        """Exit because of unknown arguments, and suggest the flag that was probably meant."""
        nearest = difflib.get_close_matches(unknown[0].partition("=")[0], self._option_string_actions, n=1)
        hint = f" (did you mean {nearest[0]}?)" if nearest else ""
        self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """The parsed flags, and in ``command_line`` the whole command without its passwords."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = _Parser(prog="sb3-ext", description=_DESCRIPTION, epilog=_EPILOG, formatter_class=formatter)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=formatter,
            allow_abbrev=False,  # An abbreviation could become ambiguous whenever a flag is added.
        )
        module.add_arguments(command)
    if list(argv[:1]) == ["train"] and set(argv) & set(_OPTIMIZE):  # RL Zoo tunes with `train -optimize`.
        argv = ["tune", *(word for word in argv[1:] if word not in _OPTIMIZE)]
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        commands.choices[args.command].refuse(unknown)
    args.command_line = shlex.join(["sb3-ext", *map(without_password, argv)])
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 on success, 2 for bad input, 1 if training failed, and 128 + n after signal n."""
    argv = sys.argv[1:] if argv is None else argv
    sys.argv = [*map(without_password, sys.argv)]  # Trackers such as W&B save sys.argv.
    args = _parse_arguments(argv)
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # An env that draws with pygame would swallow SIGTERM.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As under `python -m`, a config may name modules in the working folder.
    try:
        with warnings.catch_warnings(), tolerating_full_disk(), trust_of(args):
            warnings.showwarning = lambda message, *_, **__: print(f"sb3-ext: warning: {message}", file=sys.stderr)
            return _COMMANDS[args.command].run(args) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except MemoryError as error:
        print(f"sb3-ext: error: The memory ran out ({error}). Lower the sizes in the config.", file=sys.stderr)
        return 1
    except WorkerError as error:  # The message holds a traceback, so it is not joined into one line.
        print(f"sb3-ext: error: {error}", file=sys.stderr)
        return 1
    except (InputError, NonFiniteError, RankError) as error:
        if getattr(args, "verbose", 0) >= 2:
            raise
        # DamagedFileError starts with SB3's wording, which only programs that match on it need.
        message = re.sub(r"^Error: the file .*? wasn't a zip-file: ", "", str(error))
        print(f"sb3-ext: error: {' '.join(message.splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
