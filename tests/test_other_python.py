"""Envs under another Python: our own as the other, and a real Python 3.8 with gym 0.17 and procgen."""

import ast
import json
import os
import pickle
import shutil
import signal
import sys
import warnings
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import psutil
import pytest

from sb3_ext import PPO, CheckpointCallback, DualPPO, evaluate, load, make_vec_env, resume
from sb3_ext.cli import main
from sb3_ext.core.errors import InputError, WorkerError
from sb3_ext.envs.discovery import time_limit_of
from sb3_ext.envs.foreign import host, sb3_ext_host
from sb3_ext.envs.foreign.constructor import ForeignConstructor
from sb3_ext.envs.foreign.interpreter import Interpreter
from tests.helpers import assert_same, weights
from tests.stand_ins.simulators import all_spaces
from tests.test_cli import train

DRIFT, COINRUN = "simulators:Drift-v0", "procgen:procgen-coinrun-v0"


@pytest.fixture(autouse=True)
def beside_the_stand_ins(tmp_path, monkeypatch):
    """The other Python finds modules in the working folder. No host may be left at the end."""
    shutil.copytree(Path(__file__).parent / "stand_ins", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    assert not hosts()


def hosts():
    children = [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if host.__file__ in child.cmdline()]


@pytest.fixture
def old_python():
    python = Path(os.environ.get("SB3_EXT_OLD_PYTHON") or Path(sys.prefix, "old-python/bin/python"))
    if not python.exists():
        pytest.skip("needs Python 3.8 with procgen: run `make old-python`")
    return str(python)


@pytest.fixture(params=["gymnasium", "old gym"])
def python(request):
    return sys.executable if request.param == "gymnasium" else request.getfixturevalue("old_python")


def played(env, n_steps):
    """All that an env gives for seeded random actions, but for the Monitor's clock."""
    env.action_space.seed(0)
    results = [env.reset()]
    for _ in range(n_steps):
        obs, rewards, dones, infos = env.step(np.array([env.action_space.sample() for _ in range(env.num_envs)]))
        results.append([obs, rewards, dones, [{key: info[key] for key in info if key != "episode"} for info in infos]])
    return results


@pytest.mark.parametrize(
    "path", [Path(host.__file__), *sorted(Path(sb3_ext_host.__file__).parent.glob("*.py"))], ids=lambda path: path.name
)
def test_the_host_has_the_syntax_of_python_3_7(path):
    assert ast.parse(path.read_text(), feature_version=(3, 7)).body


def test_an_env_plays_as_it_does_under_our_python():
    arguments = {"n_envs": 3, "seed": 4, "env_kwargs": {"max_episode_steps": 15}}
    own = make_vec_env("CartPole-v1", **arguments)
    with closing(make_vec_env("CartPole-v1", **arguments, python=sys.executable)) as other:
        assert len(hosts()) == 1
        assert (other.observation_space, other.action_space) == (own.observation_space, own.action_space)
        assert time_limit_of(other) == 15
        assert_same(played(other, 50), played(own, 50))


def test_spaces_values_attributes_and_methods_cross_over(python, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", trainers := str(Path(np.__file__).parents[1] / "only-the-trainers"))
    monkeypatch.setenv("PYTHONHOME", trainers)
    with closing(make_vec_env(DRIFT, 2, seed=0, python=python)) as env:
        (spaces,) = env.env_method("spaces", indices=0)
        assert spaces == all_spaces(gym.spaces)[: 10 if python == sys.executable else 3]
        assert list(spaces[0]) == ["z", "a"]
        arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 2), bool), np.array(1.5), np.array(["ab"])]
        arrays.append(np.array([[{"goal": np.ones(2)}], [None]]))
        value = {("array", 1): arrays, "rest": [np.float32(2), np.bool_(True), None, b"x", {1}, ("dict", []), slice(1, 3)]}
        (echoed,) = env.env_method("echo", value=value, indices=1)
        assert repr(echoed) == repr(value)
        assert echoed["array", 1][0].flags.writeable

        env.reset()
        env.env_method("set_wrapper_attr", "gain", 3.0, indices=0)
        env.envs[1].unwrapped.gain += 4
        assert env.get_attr("gain") == [3, 5] == env.step(np.zeros(2, int))[1].tolist()
        assert not env.has_attr("action_masks")
        with pytest.raises(InputError, match="handle is of the class object"):
            env.get_attr("handle")
        (there,) = env.env_method("surroundings", indices=0)
        assert there["executable"] == python
        assert not {trainers, os.path.dirname(host.__file__)} & set(there["path"])
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            os.kill(there["pid"], number)
        assert env.render().shape == (32, 16, 3)
    output = capfd.readouterr()
    assert "banner" in output.err and not output.out


def test_an_env_does_not_depend_on_the_others_in_its_host_and_a_pickle_starts_its_own():
    constructor = ForeignConstructor(DRIFT, sys.executable)
    first, second = constructor(), constructor()
    alone = pickle.loads(pickle.dumps(constructor))()
    assert len(hosts()) == 2
    assert_same(first.reset(seed=1), alone.reset(seed=1))
    assert (second.reset(seed=2)[0] != first.reset(seed=1)[0])[:3].all()
    for _ in range(3):
        second.step(0)
        assert_same(first.step(1), alone.step(1))
    first.close()
    alone.close()
    assert second.reset(options={"level": 2})[1] == {"options": {"level": 2}}
    second.close()


def assert_resumes_exactly(algorithm, policy, make_env, **kwargs):
    with closing(make_env()) as env:
        model = algorithm(policy, env, n_steps=16, batch_size=16, n_epochs=1, seed=0, **kwargs)
        model.learn(48 * env.num_envs, CheckpointCallback(32, "."))
    with closing(make_env()) as env, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        resumed = resume(f"rl_model_{32 * env.num_envs}_steps.zip", env, CheckpointCallback(32, "."))
    assert_same([weights(resumed), resumed._last_obs], [weights(model), model._last_obs])
    return model


def test_a_run_resumes_exactly_from_the_simulators_generators_and_attributes(python):
    """Under the old Python, it also resumes with another number of workers, each of which has a host."""
    n_workers = [1, 1 if python == sys.executable else 2]

    def make_env():
        env = make_vec_env(DRIFT, 3, python=python, n_workers=n_workers[0])
        assert len(hosts()) == n_workers.pop(0)
        return env

    assert_resumes_exactly(PPO, "MlpPolicy", make_env)


def test_a_pettingzoo_team_plays_as_under_our_python_and_resumes_exactly():
    env_id = "mpe2/simple_speaker_listener_v4"
    constructor = ForeignConstructor(env_id, sys.executable)  # One host for all, to save its imports.
    with closing(make_vec_env(constructor, seed=4)) as other:
        assert (time_limit_of(other), other.render_mode) == (25, "rgb_array")
        assert_same(played(other, 30), played(make_vec_env(env_id, seed=4), 30))
        assert_resumes_exactly(DualPPO, "MlpPolicy", lambda: make_vec_env(constructor, 2))


def test_the_old_gym_is_seeded_and_tells_a_time_limit_from_an_end(old_python):
    with closing(make_vec_env("CartPole-v0", 2, seed=0, env_kwargs={"max_episode_steps": 14}, python=old_python)) as env:
        assert (time_limit_of(env), env.metadata["render_fps"]) == (14, 50)
        first = played(env, 150)
        env.seed(0)
        assert_same(played(env, 150), first)
    ends = [info for *_, infos in first[1:] for info in infos if "terminal_observation" in info]
    has_fallen = [abs(info["terminal_observation"][2]) > np.radians(12) for info in ends]
    assert [not info["TimeLimit.truncated"] for info in ends] == has_fallen
    assert set(has_fallen) == {True, False}


def test_an_id_that_only_looks_like_one_of_a_known_family_does_not_need_its_package(old_python):
    Path("hands.py").write_text("import gym\ngym.register('HandOver-v0', entry_point='gym.envs.classic_control:CartPoleEnv')")
    with closing(make_vec_env("HandOver-v0", python=Interpreter(old_python, ["hands"]))) as env:
        assert env.reset().shape == (1, 4)
    with pytest.raises(InputError, match="cannot import gymnasium_robotics"):
        make_vec_env("HandReach-v3", python=old_python)


def test_an_env_that_takes_no_seed_says_so(old_python):
    with closing(make_vec_env("simulators:Unseeded-v0", python=old_python)) as env, pytest.warns(match="takes no seed"):
        env.reset()


def test_procgen_has_levels_for_each_seed_and_resumes_exactly_unless_its_own_seed_is_given(old_python):
    constructor = ForeignConstructor(COINRUN, old_python)  # One host for all, since loading its assets takes a second.
    with closing(make_vec_env(constructor, 2, seed=0)) as env:
        first = played(env, 5)
        assert (first[0][0] != first[0][1]).any()
        env.seed(0)
        assert_same(played(env, 5), first)
        env.seed(1)
        assert_same(env.reset()[0], first[0][1])
        assert_same(env.get_images()[0], first[0][1])

        def make_env(**kwargs):
            short = {"wrapper_class": gym.wrappers.TimeLimit, "wrapper_kwargs": {"max_episode_steps": 10}}
            return make_vec_env(constructor, 2, env_kwargs=kwargs, **short)

        small = {"policy_kwargs": {"net_arch": [4]}}
        assert_resumes_exactly(PPO, "MlpPolicy", make_env, **small)
        with pytest.raises(UserWarning, match="Starting new episodes"):
            assert_resumes_exactly(PPO, "MlpPolicy", lambda: make_env(rand_seed=3), **small)


def test_assistive_gyms_adapter_finds_both_agents_and_resumes_exactly(old_python):
    constructor = ForeignConstructor("assistive_gym/ScratchItchJacoHuman-v1", old_python)
    with closing(constructor()):  # It keeps the host, to save its imports.
        model = assert_resumes_exactly(
            DualPPO, "MlpPolicy", lambda: make_vec_env(constructor, 2, env_kwargs={"max_episode_steps": 7})
        )
    assert list(model.policy.agents) == ["robot", "human"]
    with pytest.raises(InputError, match="Did you mean 'ScratchItchJacoHumanEnv'"):
        make_vec_env("assistive_gym/ScratchJacoHuman-v1", python=old_python)


def test_obstacle_towers_adapter_finds_free_ports_and_the_floors(old_python):
    kwargs = {"environment_filename": "tower"}
    with closing(make_vec_env("sb3_ext/ObstacleTower-v0", 2, env_kwargs=kwargs, python=old_python)) as env:
        assert_same(env.reset(), {"visual": np.full((2, 84, 84, 3), 128), "vector": np.float32([[0.2, 0.3]] * 2)})
        result = evaluate(PPO("MultiInputPolicy", env, n_steps=32), env, 2)
    assert (result.mean_reward, result.episode_stats) == (7, {"floor": 3})


def test_a_run_remembers_its_python_and_takes_another_when_it_has_moved(old_python, capfd, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # So that workers are considered.
    Path("first").symlink_to(Path(old_python).parents[1])
    Path("only_there.py").write_text("import gym, simulators")
    small = "-n 64 --eval-freq -1 --save-freq 32 -params n_envs:2 n_steps:16 batch_size:16 n_epochs:1"
    run = train(f"--env only_there:Drift-v0 --env-python first/bin/python {small}")
    final = weights(load(run / "only_there-Drift-v0"))
    capfd.readouterr()
    assert main(["eval", str(run), "--json", "--episodes", "2"]) == 0
    assert 7 <= json.loads(capfd.readouterr().out)["mean_reward"] <= 14
    assert main(["enjoy", str(run), "--video", "film.gif"]) == 0
    assert imageio.mimread("film.gif")[0][0, 0, 0] == 200

    Path("first").rename("second")
    for path in (run / "only_there-Drift-v0.zip", run / "rl_model_64_steps.zip"):
        path.unlink()
    capfd.readouterr()
    assert main(["train", "--resume", str(run)]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "There is no Python at" in line and "--env-python" in line
    moved = ["--env-python", "second/bin/python"]
    assert main(["train", "--resume", str(run), "--verbose", "0", *moved]) == 0
    assert_same(weights(load(run / "only_there-Drift-v0")), final)
    bare = shutil.copy(run / "only_there-Drift-v0.zip", "bare.zip")
    assert main(["record", bare, "-o", "expert.npz", "--episodes", "1", *moved]) == 0
    assert main(["eval", bare, "--episodes", "1", "--env", "Drift-v0", "--gym-packages", "only_there", *moved]) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--env-python absent/bin/python", "There is no Python at"),
        (f"--env-python {shutil.which('true')}", "does not start as a Python"),
        ("--env-python ./bare", "-m pip install numpy"),
        ("--env absent:Drift-v0", "cannot import absent (ModuleNotFoundError"),
        ("--env simulators:Drfit-v0 --vec-env subproc", "Did you mean 'Drift-v0'?"),
        ("--gym-packages absent", "cannot import absent"),
        ("--env-kwargs colour:red", "unexpected keyword argument 'colour'"),
        ("--env-kwargs fault:info", "info['contact']['body'] is of the class object"),
    ],
)
def test_a_mistake_gives_one_line(arguments, words, capfd):
    Path("bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"')
    Path("bare").chmod(0o755)
    usual = f"train --verbose 0 --eval-freq -1 --env {DRIFT} --env-python {sys.executable} -params n_envs:2"
    assert main(f"{usual} {arguments}".split()) == 2
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "banner" not in line]
    assert words in line


@pytest.mark.parametrize("command", ["train", "eval model.zip"])
def test_a_simulator_that_cannot_be_built_gives_its_traceback(command, capfd):
    PPO("MlpPolicy", "CartPole-v1").save("model.zip")
    assert main(f"{command} --env {DRIFT} --env-python {sys.executable} --env-kwargs fault:build".split()) == 1
    assert "AssertionError: no licence" in capfd.readouterr().err.splitlines()


def test_a_function_or_an_argument_that_cannot_be_sent_is_refused():
    with pytest.raises(TypeError, match="module:id"):
        make_vec_env(lambda: gym.make("CartPole-v1"), python=sys.executable)
    with pytest.raises(InputError, match="class function, which cannot be sent"):
        make_vec_env(DRIFT, env_kwargs={"fault": lambda: None}, python=sys.executable)


@pytest.mark.parametrize(
    ("fault", "words"), [("raise", r"(?s)simulators.py.*KeyError: 'no such joint'"), ("exit", "code 7"), ("hang", "answered")]
)
def test_a_simulator_that_fails_says_how(fault, words, monkeypatch):
    with closing(make_vec_env(DRIFT, 2, env_kwargs={"fault": fault}, python=sys.executable)) as env:
        env.reset()
        monkeypatch.setattr(env.envs[0].unwrapped._simulator._host._process, "_chosen_timeout", 0.5 if fault == "hang" else 60)
        with pytest.raises(WorkerError, match=words):
            env.step(np.zeros(2, int))
