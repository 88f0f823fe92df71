"""The commands, run as a user would run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import matplotlib.figure  # noqa: F401 (importing an old one raises deprecations, which pytest shows and users never see)
import numpy as np
import pytest
import stable_baselines3 as sb3
import yaml

from sb3_ext import evaluate, load
from sb3_ext.cli import main
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.registry import algorithm_class
from tests.envs import Clock, TwoRobots
from tests.helpers import assert_same, assignments, log_rows, weights

gym.register("test/TwoRobots-v0", lambda length=10: TwoRobots(length))
gym.register(
    "test/Exploding-v0", lambda: Clock(fault=lambda step, result: result.update(reward=float("nan") if step > 9 else 0))
)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(arguments, *more):
    assert main(["train", "--verbose", "0", "--seed", "0", *arguments.split(), *more]) == 0
    return max(Path("logs").glob("*/*"), key=lambda path: path.stat().st_mtime_ns)


def scores(run, capsys, *more):
    capsys.readouterr()
    assert main(["eval", str(run), "--json", "--episodes", "3", *more]) == 0
    return json.loads(capsys.readouterr().out)


def command(*arguments):
    env = {key: value for key, value in os.environ.items() if key not in ("DISPLAY", "WAYLAND_DISPLAY")}
    return subprocess.run([sys.executable, "-m", "sb3_ext", *arguments], capture_output=True, text=True, env=env)


def test_a_two_robot_run_has_the_zoos_layout_and_is_scored_per_agent(capsys):
    # The total is no multiple of the rollout, and the last rollout must still be saved.
    run = train("--algo dual_ppo --env test/TwoRobots-v0 -n 1e2 -params n_envs:2 -params n_steps:32 --env-kwargs length:4")
    assert run == Path("logs/dual_ppo/test-TwoRobots-v0_1")
    files = {"0.monitor.csv", "1.monitor.csv", "progress.csv", "evaluations.npz"}
    files |= {"test-TwoRobots-v0.zip", "best_model.zip", "rl_model_128_steps.zip"}
    files |= {f"test-TwoRobots-v0/{name}" for name in ("args.yml", "command.txt", "config.yml", "vecnormalize.pkl")}
    assert {str(path.relative_to(run)) for path in run.rglob("[!.]*.*")} == files
    assert yaml.safe_load((run / "test-TwoRobots-v0/config.yml").read_text())["n_steps"] == 32
    expected = evaluate(load(run / "test-TwoRobots-v0"), lambda: TwoRobots(4), 3, seed=7)
    assert scores(run, capsys, "--seed", "7") == {
        "mean_reward": expected.mean_reward,
        "std_reward": expected.std_reward,
        "success_rate": None,
        "agent_rewards": expected.agent_rewards,
        "timesteps": 128,
        "train_episodes": 32,
    }
    assert main(["eval", str(run)]) == 0
    assert "robot2: -" in capsys.readouterr().out


def test_a_runs_own_config_trains_the_same_model_again():
    first = train("--env Pendulum-v1 -n 256 -params n_envs:2 n_steps:64 normalize:true learning_rate:lin_1e-3 frame_stack:2")
    second = train(f"--env Pendulum-v1 -conf {first}/Pendulum-v1/config.yml")
    assert second.name == "Pendulum-v1_2"
    assert_same(weights(load(first / "Pendulum-v1")), weights(load(second / "Pendulum-v1")))


def test_envs_may_run_in_subprocesses():
    runs = [train(f"--env CartPole-v1 -n 256 --vec-env {kind} -params n_envs:2 n_steps:64") for kind in ("dummy", "subproc")]
    assert_same(*(weights(load(run / "CartPole-v1")) for run in runs))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_algorithm_trains_from_its_default_section_and_is_scored(algo, needed, capsys):
    env = "CartPole-v1" if algo in ("dqn", "qrdqn", "option_a3c") else "Pendulum-v1"
    small = {"ppo_lstm": "n_steps:16", "ars": "n_delta:1", "trpo": "n_steps:128"}.get(algo, "n_envs:1")
    run = train(f"--algo {algo} --env {env} -n 105 -params {small} {assignments(needed)}")
    assert type(load(run / env)) is algorithm_class(algo)
    assert scores(run, capsys)["timesteps"] >= 105


def test_stock_picks_sb3s_class_and_its_zip_still_holds_the_statistics():
    model = load(train("--algo a2c --stock --env Pendulum-v1 -n 50 -params normalize:true") / "Pendulum-v1", "Pendulum-v1")
    assert type(model) is sb3.A2C
    assert model.env.obs_rms.count > 50


def test_wrappers_callbacks_noise_and_her_are_built(capsys):
    Path("td3.yml").write_text(
        "default:\n  n_timesteps: 500\n  learning_starts: 20\n  noise_type: normal\n  noise_std: 0.2\n  buffer_size: 1e3\n"
        "  replay_buffer_class: HerReplayBuffer\n  policy_kwargs: dict(net_arch=[8])\n"
        "  monitor_kwargs: dict(info_keywords=['is_success'])\n"
        "  env_wrapper:\n    - gymnasium.wrappers.ClipReward:\n        max_reward: -2\n"
        "  vec_env_wrapper: stable_baselines3.common.vec_env.VecCheckNan\n  env_kwargs: {max_episode_steps: 10}\n"
        "  callback:\n    - stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes: {max_episodes: 3}\n"
    )
    run = train("--algo td3 --env FetchReach-v4 -conf td3.yml -tb boards")
    results = scores(run, capsys)
    assert (results["timesteps"], results["train_episodes"]) == (30, 3)
    assert results["mean_reward"] >= -10  # Raw, not clipped.
    assert 0 <= results["success_rate"] <= 1
    assert load(run / "FetchReach-v4", "FetchReach-v4").action_noise._sigma.tolist() == [0.2] * 4
    assert "is_success" in (run / "0.monitor.csv").read_text()
    assert Path("boards/FetchReach-v4/TD3_1").is_dir()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --algo dualppo --env CartPole-v1", "Unknown algorithm 'dualppo'. Did you mean 'dual_ppo'?"),
        ("train --env Cartpole-v1", "Did you mean: `CartPole`"),
        ("train --env ../../x", "Malformed environment ID"),
        ("train --env CartPole-v1 --gym-packages no_such_package", "no_such_package"),
        ("train --env CartPole-v1 --algo dual_ppo --stock", "has no stock class"),
        ("train --env CartPole-v1 -conf missing.yml", "missing.yml: cannot be read"),
        ("train --env CartPole-v1 -n 0", "n_timesteps must be at least 1"),
        ("train --env CartPole-v1 --device cpux", "cpux"),
        ("train --env CartPole-v1 -params learning_rat:1", "Did you mean 'learning_rate'?"),
        (
            "train --env CartPole-v1 -params policy_kwargs:dict(arch=[1])",
            "policy_kwargs has no setting 'arch'. Did you mean 'net_arch'?",
        ),
        ("train --env CartPole-v1 -params env_wrapper:no.Wrapper", "Cannot import no.Wrapper"),
        ("train --env CartPole-v1 --algo sac", "only supports"),
        (
            "train --env Pendulum-v1 -params backend:tuned policy_kwargs:dict(activation_fn=nn.Softplus)",
            "Softplus has no tuned",
        ),
        ("train --env Hopper-v5 --algo dual_ppo -params agents:dict(a=dict(obs=':',action=[0]))", "belong to no agent"),
        ("train --env Blackjack-v1", "not supported"),
        ("train --env CartPole-v1 -params policy_kwargs:dict(net_arch=[-1])", "negative dimension"),
        ("train --env CartPole-v1 -params normalize:dict(clip_obs='x')", "must be a number"),
        ("train", "Pass --env"),
        ("train --resume logs", "is not a run folder"),
        ("train --env CartPole-v1 --seed 5e9", "--seed must be below"),
        ("train --env CartPole-v1 -conf config.py", "configs are never run"),
        ("train --env CartPole-v1 -i missing.zip", "there is no file"),
        ("train --env CartPole-v1 --trial-id 0", "There is no logs/ppo/study_CartPole-v1/study.db"),
        ("train --env CartPole-v1 --study-name mine", "Add --trial-id"),
        ("eval logs", "is not a run folder"),
        ("eval", "Name one run"),
        ("eval --env CartPole-v1", "logs/ppo has no run of CartPole-v1"),
        ("check mine.yml", "Pass --algo"),
        ("plot logs", "holds no run"),
        ("plot logs -o curves.txt", "End the name with .png"),
        ("tune", "Pass --env"),
        ("tune --env ../../x", "Malformed environment ID"),
        ("tune --env CartPole-v1 --n-jobs 0", "--n-jobs must be at least 1"),
        ("tune --env CartPole-v1 --algo sac", "only supports"),
        ("tune --env CartPole-v1 -params gama:0.9", "Did you mean 'gamma'?"),
        ("tune --env CartPole-v1 -params env_wrapper:no.Wrapper", "Cannot import no.Wrapper"),
        ("tune --env CartPole-v1 -params search_space:dict(gamma=[2])", "gamma must be between 0 and 1"),
    ],
)
def test_bad_input_gives_one_line_and_status_2_and_leaves_no_run(arguments, message, capsys):
    assert main(arguments.split()) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Adroit")]
    assert message in line
    assert not list(Path().glob("logs/*/*"))


@pytest.mark.parametrize("command", ["eval", "train --resume", "export -o a.onnx", "plot", "runs", "inspect"])
def test_a_mistyped_run_folder_is_answered_with_the_nearest_one(command, capsys):
    for run in ("ppo/CartPole-v1_1", "ppo/CartPole-v1_2", "ppo/Pendulum-v1_2", "sac/Pendulum-v1_1"):
        Path("logs", run).mkdir(parents=True)

    def error_for(path):
        assert main([*command.split(), path]) == 2
        return capsys.readouterr().err

    for typo in ("logs/ppo/Cartpole-v1_2", "log/PPO/CartPole-v1_2", "logs/ppo/CartPole_2"):
        assert "Did you mean logs/ppo/CartPole-v1_2?" in error_for(typo)
    assert f"Did you mean {Path.cwd()}/logs/sac/Pendulum-v1_1?" in error_for(f"{Path.cwd()}/logs/sac/Pendulum-v1")
    for unlike_any in ("logs/ppo/Humanoid", "elsewhere/ppo/CartPole-v1_2"):
        assert "Did you mean" not in error_for(unlike_any)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_that_diverges_says_where(capsys):
    assert main(["train", "--algo", "a2c", "--env", "test/Exploding-v0", "-params", "n_envs:1"]) == 1
    assert "At step 10 the env returned a reward that is not finite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "kwargs", "video"),
    [
        ("mpe2/simple_speaker_listener_v4", "max_cycles:6", "films/my film.gif"),
        ("sb3_ext/ScratchAssist-v0", "max_episode_steps:6", "-pipe:1 $x.mp4"),
        ("mamujoco/HalfCheetah-2x3", "max_episode_steps:6", "film.mp4"),
    ],
)
def test_enjoy_films_without_a_screen(env, kwargs, video):
    run = train(f"--algo dual_ppo --env {env} -n 1 -params n_steps:16 batch_size:64 --env-kwargs {kwargs}")
    result = command("enjoy", str(run), f"--video={video}")
    assert result.returncode == 0, result.stderr
    frames = imageio.mimread(Path(video).rename(f"plain{Path(video).suffix}"))
    assert len(frames) == 6
    assert frames[0].std() > 1


def test_a_run_is_found_by_the_zoos_flags_and_played_for_so_many_steps(capsys):
    arguments = "--env Pendulum-v1 --save-freq 64 --env-kwargs max_episode_steps:10 -params n_envs:1 n_steps:64"
    first, second = train(f"{arguments} -n 64"), train(f"{arguments} -n 128 -uuid")
    assert re.fullmatch(r"Pendulum-v1_2_[0-9a-f-]{36}", second.name)
    assert scores("--env=Pendulum-v1", capsys, "--algo", "ppo", "-f", "logs") == scores(second, capsys)
    assert scores("--env=Pendulum-v1", capsys, "--exp-id", "1") == scores(first, capsys)
    assert scores(second, capsys, "--load-last-checkpoint")["timesteps"] == 128
    assert main(["eval", "--env", "Pendulum-v1", "--exp-id", "7"]) == 2
    assert "Its runs are: 1, 2." in capsys.readouterr().err
    returns = [scores(first, capsys, "--episodes", "1", "--seed", seed)["mean_reward"] for seed in "01"]
    for flags, message in {
        "-n 25": f"{sum(returns) / 2:.2f}",
        "--n-envs 2": f"{sum(returns) / 2:.2f}",
        "-n 5": "No episode",
    }.items():
        assert main(["enjoy", str(first), "--no-render", "--seed", "0", *flags.split()]) == 0
        assert message in capsys.readouterr().out


def test_evaluation_may_have_env_arguments_of_its_own():
    run = train(
        "--env Pendulum-v1 -n 64 --env-kwargs max_episode_steps:9 --eval-env-kwargs max_episode_steps:3 --log-interval -2"
    )
    assert set(np.load(run / "evaluations.npz")["ep_lengths"].flat) == {3}
    assert {row["l"] for row in log_rows(run / "0.monitor.csv")} == {"9"}
    assert "rollout/" not in (run / "progress.csv").read_text()


@pytest.mark.parametrize("algo", ["ppo", "a2c", "acktr", "dqn", "qrdqn"])
def test_the_atari_sections_train_on_stacked_frames_that_are_skipped_once(algo):
    small = "buffer_size:50" if "dqn" in algo else "n_steps:4"
    run = train(f"--algo {algo} --env ALE/Pong-v5 -n 4 --eval-freq -1 -params n_envs:1 {small}")
    assert load(run / "ALE-Pong-v5").observation_space.shape == (4, 84, 84)
    assert yaml.safe_load((run / "ALE-Pong-v5/config.yml").read_text())["env_kwargs"] == {"frameskip": 1}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stock_algorithm_that_diverges_says_so(capsys):
    assert main(["train", "--algo", "a2c", "--stock", "--env", "test/Exploding-v0", "-params", "n_envs:1"]) == 1
    assert "Training diverged" in capsys.readouterr().err


def test_tracking_logs_to_wandb_and_a_resumed_run_keeps_its_id(monkeypatch, capsys):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": ".", "CONFIG_DIR": "."}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    try:
        run = train("--env CartPole-v1 -n 128 --save-freq 64 --track --wandb-project-name mine -params n_envs:1 n_steps:64")
        for name in ("CartPole-v1.zip", "rl_model_128_steps.zip"):
            (run / name).unlink()
        assert main(["train", "--resume", str(run)]) == 0
    finally:
        wandb.teardown()
    assert "sb3-ext: warning" not in capsys.readouterr().err
    logs = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{(run / 'CartPole-v1/wandb_id.txt').read_text()}.wandb"}
    assert all(word in log.read_bytes() for log in logs for word in (b"mine", b"rollout/ep_rew_mean", b"saved_hyperparams"))


def test_enjoy_explains_that_there_is_no_screen():
    result = command("enjoy", "anything")
    assert (result.returncode, "--video" in result.stderr) == (2, True)


def test_help_does_not_import_torch():
    script = "import sys, sb3_ext.cli\ntry: sb3_ext.cli.main(['tune', '--help'])\nfinally: print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("False\n")
