"""Input that is damaged, huge or invisible is refused in one line that names the cause."""

import io
import signal
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
import yaml

from sb3_ext import Demonstrations, load
from sb3_ext.cli import main
from sb3_ext.system import archives
from sb3_ext.zoo.yaml_file import parse_yaml
from tests.helpers import assert_same, weights
from tests.test_cli import in_empty_folder, train  # noqa: F401
from tests.test_foreign_models import replace_entries, replace_members

SHORT = "--algo a2c --env CartPole-v1 -n 100 --seed 0 --save-freq 50 --eval-freq 40 --eval-episodes 1 -params n_envs:1"


def refusal(command, capsys):
    capsys.readouterr()
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def refusal_of_config(text, capsys):
    Path("mine.yml").write_text(text)
    return refusal("train --env CartPole-v1 -conf mine.yml", capsys)


def test_a_long_run_of_digits_is_read_in_one_pass():
    """A million of them took hours."""
    text = "9" * 900_000 + "x"
    assert parse_yaml(f"gamma: {text}", "config") == {"gamma": text}
    assert parse_yaml("[1_0.5_0, 1., .5, 1e3, -2.e-1, 1.2.3]", "config") == [10.5, 1.0, 0.5, 1000.0, -0.2, "1.2.3"]


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "\u200b"])
@pytest.mark.parametrize(
    "line",
    [
        "__gamma: 0.9",
        "  gamma:_0.9",
        "  gamma: _0.9",
        "  gamma_: 0.9",
        "  gamma: 0.9_# Comment",
        "  env_kwargs: {size:_3}",
        "  buffer_size: 10_000",
        '  policy_kwargs: "dict(net_arch=[8,_8])"',
    ],
)
def test_an_invisible_space_is_named_with_its_line(line, space, capsys):
    for word in ("env_kwargs", "buffer_size", "policy_kwargs", "net_arch"):
        line = line.replace(word, word.replace("_", "~"))
    line = line.replace("_", space).replace("~", "_")
    message = refusal_of_config(f"CartPole-v1:\n  n_timesteps: 8\n{line}\n  n_envs: 1\n", capsys)
    assert "mine.yml:3:" in message
    assert f"space (U+{ord(space):04X})" in message


def test_where_it_does_no_harm_it_is_let_be():
    text = "a: 0.9\u00a0\nb: my\u00a0file  # 1\u00a0000\n\u00a0\nc: '1\u00a0'\n"
    assert parse_yaml(text, "config") == {"a": 0.9, "b": "my\u00a0file", "c": "1\u00a0"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("frame_stack: 1000000000", "frame_stack must be between 1 and 10,000"),
        ("n_envs: 1e9", "n_envs must be between 1 and 100,000"),
        ("n_steps: 1e12", "The rollout buffer needs"),
    ],
)
def test_a_size_past_its_limit_is_refused(setting, message, capsys):
    assert message in refusal_of_config(f"default:\n  n_timesteps: 8\n  {setting}\n", capsys)


def test_the_error_for_a_class_of_ones_own_shows_a_form_that_works(capsys):
    config = "default:\n  n_timesteps: 8\n  n_steps: 8\n  batch_size: 8\n  {}\n"
    message = refusal_of_config(config.format('policy_kwargs: "dict(activation_fn=tests.test_limits.Own)"'), capsys)
    Path("mine.yml").write_text(config.format(message.split("`")[1]))
    assert load(train("--env CartPole-v1 -conf mine.yml --eval-freq -1") / "CartPole-v1").policy.activation_fn is Own


class Own(th.nn.Tanh):
    pass


def test_damaged_logs_are_named(capsys):
    run = train(SHORT)
    good = (run / "0.monitor.csv").read_bytes()
    (run / "0.monitor.csv").write_bytes(good + b"  \n")
    assert main(["plot", str(run)]) == 0
    for junk in (bytes(200_000), b"1,2", b"\xff,x,y"):
        (run / "0.monitor.csv").write_bytes(good + junk + b"\n")
        assert f"0.monitor.csv is damaged: line {len(good.splitlines()) + 1} " in refusal(f"plot {run}", capsys)
    (run / "0.monitor.csv").write_bytes(good)

    np.savez_compressed(run / "evaluations.npz", **np.load(run / "evaluations.npz"))
    content = (run / "evaluations.npz").read_bytes()
    (run / "evaluations.npz").write_bytes(content[:64] + b"\xff" * 6 + content[70:])
    assert "evaluations.npz is truncated or damaged" in refusal(f"plot {run} --evaluations", capsys)
    np.savez(run / "evaluations.npz", timesteps=[1, 2], results=[3])
    assert "evaluations.npz is truncated or damaged" in refusal(f"plot {run} --evaluations", capsys)


def test_damaged_logs_do_not_cost_the_run(capsys):
    run = train(f"{SHORT} --log-interval 1")
    expected = weights(load(run / "CartPole-v1"))
    for name in ("CartPole-v1.zip", "rl_model_100_steps.zip"):
        (run / name).unlink()
    for name in ("evaluations.npz", "progress.csv", "0.monitor.csv"):
        (run / name).write_bytes(b"\xff\x00\n" * 300)
    assert main(["train", "--resume", str(run), "--verbose", "0"]) == 0
    assert "goes on without its earlier evaluations" in capsys.readouterr().err
    assert_same(weights(load(run / "CartPole-v1")), expected)


def torch_file(content):
    file = io.BytesIO()
    th.save(content, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda members: members.update({"policy.pth": b"junk"}), "policy.pth cannot be read"),
        (lambda members: members.update({"policy.pth": b""}), "policy.pth cannot be read"),
        (lambda members: members.update({"policy.pth": torch_file([1])}), "policy.pth cannot be read"),
        (lambda members: members.pop("policy.pth"), "policy.pth cannot be read"),
        (lambda members: members.update({"policy.optimizer.pth": b"PK junk"}), "policy.optimizer.pth cannot be read"),
        (lambda members: members.update(data=b"[]"), "'data' is not SB3's"),
        (lambda members: members.update(data=b"junk"), "Expecting value"),
    ],
)
def test_a_junk_member_of_a_zip_is_named(change, cause, capsys):
    sb3.A2C("MlpPolicy", "CartPole-v1").save("model.zip")
    replace_members("model.zip", change)
    message = refusal("eval model.zip --env CartPole-v1", capsys)
    assert "model.zip is truncated or damaged" in message
    assert cause in message


def test_a_junk_pickle_in_a_zip_is_named(capsys):
    sb3.A2C("MlpPolicy", "CartPole-v1").save("model.zip")
    replace_entries("model.zip", action_space=("Discrete", b"\x80\x05junk"))
    assert "its entry 'action_space' cannot be read" in refusal("eval model.zip --env CartPole-v1", capsys)


def test_an_archive_that_unpacks_to_too_much_is_refused_before_it_is_unpacked(monkeypatch, capsys):
    run = train(SHORT)
    monkeypatch.setattr(archives, "ALWAYS_UNPACKED", 10**6)
    monkeypatch.setattr(archives, "MOST_EXPANSION", 20)
    zeros = np.zeros((10**6, 4), np.float32)
    np.savez_compressed("expert.npz", obs=zeros, acts=zeros[1:], terminal=[True], indices=[])
    with pytest.raises(ValueError, match=r"expert\.npz would unpack from 0\.0 MB to 32 MB"):
        Demonstrations("expert.npz")
    (run / "evaluations.npz").write_bytes(Path("expert.npz").read_bytes())
    assert "would unpack" in refusal(f"plot {run} --evaluations", capsys)
    for member, content in {"policy.pth": zeros.tobytes(), "sb3_ext/arrays.npz": Path("expert.npz").read_bytes()}.items():
        Path("model.zip").write_bytes((run / "CartPole-v1.zip").read_bytes())
        replace_members("model.zip", lambda members, new={member: content}: members.update(new))
        assert "model.zip would unpack" in refusal("eval model.zip", capsys)


class Crash(sb3.common.callbacks.BaseCallback):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def _on_step(self):
        if self.how == "raise":
            raise ZeroDivisionError
        if self.how == "signal":
            signal.raise_signal(signal.SIGTERM)
        return True


@pytest.mark.parametrize(("how", "expected"), [("not", [0]), ("raise", [1]), ("signal", ["preempting", 143])])
def test_wandb_is_told_how_a_run_ended(how, expected, monkeypatch):
    import wandb

    told = []
    monkeypatch.setenv("WANDB_MODE", "offline")
    finish = wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "mark_preempting", lambda run: told.append("preempting"))
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code=None: told.append(exit_code) or finish(run, exit_code))
    config = {"default": {"n_timesteps": 10, "callback": [{"tests.test_limits.Crash": {"how": how}}]}}
    Path("mine.yml").write_text(yaml.dump(config))
    try:
        main(["train", "--algo", "a2c", "--env", "CartPole-v1", "-conf", "mine.yml", "--eval-freq", "-1", "--track"])
    except ZeroDivisionError:
        assert how == "raise"
    finally:
        wandb.teardown()
    assert told == expected
