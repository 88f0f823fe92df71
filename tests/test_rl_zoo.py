"""Against the installed rl_zoo3: its configs, its run folders, and our algorithms inside it.

It is imported only in other processes, since it replaces Gymnasium's TimeLimit.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import stable_baselines3 as sb3
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_ext
from sb3_ext import load
from sb3_ext.cli import main
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.zoo.config import config_from
from sb3_ext.zoo.schema import RUN_KEYS, with_imports
from tests.envs import NoiseEnv
from tests.helpers import start_command
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401

if (spec := find_spec("rl_zoo3")) is None:
    pytest.skip("needs the zoo extra", allow_module_level=True)
HYPERPARAMS = Path(spec.origin).with_name("hyperparams")


def in_new_process(arguments):
    process = start_command(*arguments.split())
    process.join()
    assert process.exitcode == 0


def test_the_file_of_every_algorithm_passes_check():
    files = [path for path in HYPERPARAMS.glob("*.yml") if path.stem != "her"]  # HER is a buffer, and its file unused.
    assert len(files) == sum(entry.stock is not None for entry in BUILT_IN.values())
    assert [path.name for path in files if main(["check", str(path)])] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("algorithm", [sb3_ext.PPO, sb3_ext.A2C])
def test_every_on_policy_section_without_a_cnn_runs_tuned(algorithm):
    sections = yaml.safe_load((HYPERPARAMS / f"{algorithm.__name__.lower()}.yml").read_text())
    mlp_sections = {name: section for name, section in sections.items() if section["policy"] != "CnnPolicy"}
    assert len(mlp_sections) > 20
    for name, section in mlp_sections.items():
        values = config_from(section, algorithm, name).values
        kwargs = with_imports({key: value for key, value in values.items() if key not in RUN_KEYS})
        kwargs |= {"policy": "MlpPolicy", "n_steps": 8, "backend": "tuned"}
        assert algorithm(env=NoiseEnv(), **kwargs).learn(8).active_backend == "tuned", name


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("algo", "env", "small"),
    [
        ("ppo", "Pendulum-v1", "n_steps:16"),  # gSDE
        ("ppo", "Hopper-v4", "n_steps:32"),  # dict(...) over several lines, normalisation
        ("ppo", "MiniGrid-Empty-Random-5x5-v0", "n_steps:8"),  # a wrapper
        ("a2c", "PongNoFrameskip-v4", "n_envs:1"),  # Atari, RMSpropTFLike
        ("dqn", "CartPole-v1", "learning_starts:8 train_freq:8 gradient_steps:1"),
        ("ddpg", "MountainCarContinuous-v0", "learning_starts:14"),  # Ornstein-Uhlenbeck noise
        ("sac", "Pendulum-v1", "learning_starts:14"),
        ("trpo", "CartPole-v1", "n_steps:8"),
        ("ars", "CartPole-v1", "n_delta:2"),
        ("ppo_lstm", "Acrobot-v1", "n_steps:8"),  # Its `default` names a policy that RecurrentPPO lacks.
    ],
)
def test_a_sample_of_its_sections_trains(algo, env, small):
    run = train(f"--algo {algo} --env {env} -conf {HYPERPARAMS / algo}.yml -n 16 --eval-freq -1 -params {small}")
    assert load(run / env).num_timesteps >= 16


@pytest.fixture(scope="module")
def written_by_the_zoo(tmp_path_factory):
    logs = tmp_path_factory.mktemp("zoo")
    in_new_process(
        f"zoo train --stock --algo ppo --env Pendulum-v1 -f {logs} -n 512 --seed 0 --save-freq 256 --eval-freq 256 "
        "--verbose 0 --eval-episodes 1 --env-kwargs g:2.0 -params n_envs:1 n_steps:256 n_epochs:1 normalize:True "
        "frame_stack:2 policy_kwargs:dict(activation_fn=nn.ReLU,net_arch=(8,))"
    )
    return logs / "ppo/Pendulum-v1_1"


def test_its_run_folders_are_scored_plotted_and_trained_on(written_by_the_zoo, capsys):
    run = shutil.copytree(written_by_the_zoo, Path("logs/ppo/Pendulum-v1_1"))
    env = VecNormalize.load(run / "Pendulum-v1/vecnormalize.pkl", make_vec_env("Pendulum-v1", 3, 5, env_kwargs={"g": 2.0}))
    env.training, count = False, env.obs_rms.count
    expected, _ = evaluate_policy(sb3.PPO.load(run / "Pendulum-v1.zip"), VecFrameStack(env, 2), 3)
    assert scores(run, capsys, "--seed", "5")["mean_reward"] == pytest.approx(expected, rel=1e-5)
    assert main(["enjoy", "--env", "Pendulum-v1", "--no-render", "--load-checkpoint", "256"]) == 0
    assert "RL Zoo kept no statistics for rl_model_256_steps.zip" in capsys.readouterr().err
    assert main(["check", f"{run}/Pendulum-v1/config.yml", "--algo", "ppo"]) == 0
    assert main(["plot", str(run)]) == 0
    assert "ppo (RL Zoo)" in capsys.readouterr().out
    assert main(["train", "--resume", str(run)]) == 2
    assert "Train its model on with -i" in capsys.readouterr().err
    arguments = f"--env Pendulum-v1 -n 64 -i {run}/Pendulum-v1.zip -params n_envs:1 n_steps:64 frame_stack:2"
    assert load(train(arguments) / "Pendulum-v1", "Pendulum-v1").env.obs_rms.count == pytest.approx(count + 65)
    (run / "Pendulum-v1/vecnormalize.pkl").unlink()
    for command in (f"eval {run}", f"train {arguments}"):
        assert main(command.split()) == 2
        assert "vecnormalize.pkl is missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algo", "env", "small"),
    [
        ("ppo", "CartPole-v1", "n_envs:1"),
        ("dual_ppo", "mpe2/simple_speaker_listener_v4", "n_envs:1"),
        ("gac", "Pendulum-v1", "learning_starts:60"),
    ],
)
def test_our_algorithms_train_and_play_inside_it(algo, env, small, capsys):
    in_new_process(f"zoo train --algo {algo} --env {env} -n 64 --verbose 0 -params {small}")
    in_new_process(f"zoo enjoy --algo {algo} --env {env} -f logs --no-render -n 30")
    (model,) = Path("logs").rglob("*.zip")
    assert type(load(model)) is getattr(sb3_ext, BUILT_IN[algo].class_name)
    assert scores(model.parent, capsys)["timesteps"] >= 64


def test_a_game_is_sent_to_our_own_command():
    command = [sys.executable, "-m", "sb3_ext", "zoo", "train", "--algo", "dual_ppo", "--env", "pettingzoo/tictactoe_v3"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "Use `sb3-ext train` instead" in result.stderr


def test_its_linear_schedules_load_without_it():
    in_new_process("zoo train --stock --algo ppo --env CartPole-v1 -n 64 --verbose 0 -params n_envs:1 clip_range:'lin_0.4'")
    model = load("logs/ppo/CartPole-v1_1/CartPole-v1.zip")
    assert (model.lr_schedule(0.25), model.clip_range(0.25)) == pytest.approx((0.001 / 4, 0.1))


def test_its_own_tuning_gets_our_search_space():
    in_new_process("zoo train --algo acktr --env CartPole-v1 -n 64 -optimize --n-trials 1 --no-optim-plots -params n_envs:1")
    (report,) = Path("logs/acktr").glob("report_*.csv")
    assert "params_kfac_kwargs.kl_clip" in report.read_text()
