"""Every command answers a mistake with one line and status 2, and Ctrl-C with no traceback."""

import sys
from pathlib import Path

import pytest

from sb3_ext import cli
from sb3_ext.cli import main
from tests.helpers import start_command
from tests.test_cli import in_empty_folder  # noqa: F401

PLAYERS = ("eval", "enjoy --no-render", "record -o out.npz", "crossplay", "plot -o out.png")
BUILDERS = ("train", "tune")
MISTAKES = {
    **{f"{command} {place}": place for command in (*PLAYERS, "train --resume") for place in ("missing", "empty", "text.txt")},
    **{f"{command} --env CartPole-v1 -conf {place}": place for command in BUILDERS for place in ("missing", "empty")},
    **{f"{command} --env CartPol-v1": "CartPol" for command in BUILDERS},
    **{f"{command} --env MiniGrid-Unknown-v0": "'.[minigrid]" for command in BUILDERS},
    **{f"{command} x --sede 1": "--sede" for command in (*PLAYERS, "train --env", "tune --env", "check")},
    "check missing --algo ppo": "missing",
    "check empty --algo ppo": "empty",
    "train --env CartPole-v1 -i missing": "missing",
    "train --env CartPole-v1 -f text.txt": "text.txt",
    "tune --env CartPole-v1 -f text.txt": "text.txt",
    "train --env CartPole-v1 --track": "'.[wandb]",
    "tune --env CartPole-v1 --storage postgresql://127.0.0.1/db": "'.[postgres]",
    "train --algo gail --env CartPole-v1 -params demonstrations:empty": "empty",
    "train --algo pop --env CartPole-v1": "'ppo'",
    "trian": "trian",
}


def status_of(command):
    try:
        return main(command.split())
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_gets_one_line_that_names_it(command, capsys, monkeypatch):
    Path("empty").mkdir()
    Path("text.txt").write_text("Notes.")
    for module in ("minigrid", "wandb", "psycopg"):
        monkeypatch.setitem(sys.modules, module, None)
    assert status_of(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("sb3-ext: error: ")
    assert MISTAKES[command] in line
    assert not list(Path().glob("logs/*/*_1"))


def test_so_does_one_in_the_zoos_flags():
    process = start_command("zoo", "train", "-conf", "missing.yml")  # Importing RL Zoo changes Gymnasium for good.
    process.join()
    assert process.exitcode == 2


def test_the_zoo_names_its_extra(capsys, monkeypatch):
    for name in [name for name in (*sys.modules, "rl_zoo3") if name.startswith("rl_zoo3")]:
        monkeypatch.setitem(sys.modules, name, None)
    assert status_of("zoo train --env CartPole-v1") == 2
    assert "'.[zoo]" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["train", "eval", "enjoy", "record -o x", "crossplay x", "check x", "tune", "plot x -o x", "zoo train"]
)
def test_ctrl_c_prints_no_traceback(command, monkeypatch, capsys):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli._COMMANDS[command.split()[0]], "run", interrupted)
    assert (status_of(command), capsys.readouterr().err) == (130, "")
