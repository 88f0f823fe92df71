"""Every command answers a mistake with one line and status 2, and Ctrl-C with no traceback."""

import sys
from pathlib import Path

import pytest

from sb3_ext import __main__ as entry_point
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
    "train --env CartPole-v1 -tb text.txt": "-tb text.txt",
    "tune --env CartPole-v1 --storage text.txt/study.db": "--storage text.txt",
    "plot empty -o text.txt/out.png": "-o text.txt",
    "enjoy empty --video text.txt/out.gif": "--video text.txt",
    "train --env CartPole-v1 --gym-packages nope": "--gym-packages nope",
    "train --n-timestep 5": "did you mean --n-timesteps?). See `sb3-ext train --help`",
    "train --env CartPole-v1 -i text.txt": "error: /",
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


@pytest.mark.parametrize(
    "flags", ["train -conf missing.yml", "train -i missing.zip", "train -f text.txt", "train --sede 1", "enjoy -f missing"]
)
def test_so_does_one_in_the_zoos_flags(flags):
    Path("text.txt").write_text("Notes.")
    process = start_command("zoo", *flags.split())  # Importing RL Zoo changes Gymnasium for good.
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


def test_nor_during_the_imports(monkeypatch):
    class Interrupting:
        def __getattr__(self, name):
            raise KeyboardInterrupt

    monkeypatch.setitem(sys.modules, "sb3_ext.cli", Interrupting())
    with pytest.raises(SystemExit, match="130"):
        entry_point.run()


def test_a_run_that_was_never_built_is_not_offered_for_resuming(monkeypatch, capsys):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("sb3_ext.zoo.training.build_model", interrupted)
    assert status_of("train --env CartPole-v1") == 130
    assert "nothing to resume" in capsys.readouterr().err


def test_check_finds_a_shipped_variant_and_refuses_a_size_out_of_range():
    assert status_of("check ppo_recurrent.yml --algo ppo") == 0
    Path("gac.yml").write_text("n_timesteps: 10\nn_action_samples: -3")
    assert status_of("check gac.yml") == 2
