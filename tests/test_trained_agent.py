"""`train -i`: a new run from a saved model."""

from pathlib import Path

import pytest

from sb3_ext import SAC, load
from sb3_ext.cli import main
from sb3_ext.core.built_in import BUILT_IN
from tests.helpers import assert_same, assignments, log_rows, weights
from tests.test_cli import in_empty_folder, train  # noqa: F401

PENDULUM = "--env Pendulum-v1 --eval-freq -1 -params n_envs:2 n_steps:64"


def test_it_keeps_the_weights_the_statistics_and_the_count_and_takes_the_configs_settings():
    first = train(f"{PENDULUM} -n 256") / "Pendulum-v1.zip"
    before = load(first, "Pendulum-v1")
    frozen = load(train(f"{PENDULUM} learning_rate:0 gamma:0.5 -n 128 -i {first}") / "Pendulum-v1", "Pendulum-v1")
    assert_same(weights(frozen), weights(before))
    assert (frozen.num_timesteps, frozen.gamma, frozen.env.gamma) == (384, 0.5, 0.5)
    assert frozen.env.obs_rms.count == pytest.approx(before.env.obs_rms.count + 128 + 2)
    run = train(f"{PENDULUM} learning_rate:lin_0.004 -n 256 -i {first}")
    assert float(log_rows(run / "progress.csv")[-1]["train/learning_rate"]) == pytest.approx(0.004 * (1 - 384 / 512))


@pytest.mark.parametrize("last_kept", [0, 384])
def test_such_a_run_resumes_exactly(last_kept):
    run = train(f"{PENDULUM} -n 256 --save-freq 128 -i {train(f'{PENDULUM} -n 256')}/Pendulum-v1.zip")
    expected = weights(load(run / "Pendulum-v1"))
    for path in run.glob("*.zip"):
        if path.name != f"rl_model_{last_kept}_steps.zip":
            path.unlink()
    assert main(["train", "--resume", str(run)]) == 0
    assert_same(weights(load(run / "Pendulum-v1")), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_algorithm_goes_on_from_its_own_model(algo, needed):
    env = "CartPole-v1" if algo in ("dqn", "qrdqn", "option_a3c") else "Pendulum-v1"
    small = {"ppo_lstm": "n_steps:4", "ars": "n_delta:1", "trpo": "n_steps:16"}.get(algo, "n_envs:1")
    arguments = (
        f"--algo {algo} --env {env} -n 8 --eval-freq -1 --env-kwargs max_episode_steps:4 -params {small} {assignments(needed)}"
    )
    arguments += " buffer_size:100" if algo in ("gac", "ddpg", "dqn", "sac", "td3", "crossq", "qrdqn", "tqc") else ""
    first = train(arguments) / env
    assert load(train(f"{arguments} -i {first}") / env).num_timesteps >= load(first).num_timesteps + 8


def test_the_replay_buffer_comes_along_or_the_run_warms_up_again(capsys):
    arguments = (
        "--algo dqn --env CartPole-v1 -n 40 --eval-freq -1 --save-replay-buffer -params buffer_size:200 learning_starts:30"
    )
    first = train(arguments)

    def continued(name):
        run = train(f"{arguments} -i {first}/{name}")
        model = load(run / "CartPole-v1")
        model.load_replay_buffer(run / "replay_buffer.pkl")
        return model.replay_buffer.size(), model.learning_starts

    assert continued("CartPole-v1.zip") == (80, 30)
    (first / "replay_buffer.pkl").unlink()
    assert continued("rl_model_40_steps.zip") == (80, 30)
    assert "warning" not in capsys.readouterr().err
    assert continued("CartPole-v1.zip") == (40, 70)
    assert "no replay buffer beside" in capsys.readouterr().err
    train(f"{arguments} buffer_size:500 -i {first}/rl_model_40_steps.zip")
    assert "keeps its own size and kind" in capsys.readouterr().err


def test_no_setting_is_silently_ignored(capsys):
    first = train(f"{PENDULUM} -n 128") / "Pendulum-v1.zip"
    for flags, message in {
        "learning_rat:1": "Did you mean 'learning_rate'?",
        "normalize:false": "was trained with normalisation",
        "--algo a2c": "holds no A2C. Pass --algo ppo.",
        "--env CartPole-v1 -params normalize:true": "Observation spaces do not match",
    }.items():
        assert main(["train", *f"{PENDULUM} {flags} -i {first}".split()]) == 2
        assert message in capsys.readouterr().err
    assert list(Path("logs").glob("*/*")) == [first.parent]
    train(f"{PENDULUM} policy_kwargs:dict(net_arch=[8]) -n 128 -i {first}")
    assert "keeps its own policy_kwargs" in capsys.readouterr().err
    assert load(train(f"{PENDULUM} -n 128 --stock -i {first}") / "Pendulum-v1").num_timesteps == 256


def test_a_setting_that_leaves_no_place_for_saved_state_is_refused(capsys):
    arguments = "--algo sac --env Pendulum-v1 -n 2 --eval-freq -1 -params buffer_size:10"
    assert main(["train", *f"{arguments} ent_coef:0.1 -i {train(arguments)}/Pendulum-v1.zip".split()]) == 2
    assert "between a learned and a fixed one" in capsys.readouterr().err


def test_so_is_one_that_the_file_does_not_hold(capsys):
    SAC("MlpPolicy", "Pendulum-v1", buffer_size=10).save("learned", exclude=["ent_coef"])
    assert (
        main(
            [
                "train",
                "--algo",
                "sac",
                "--env",
                "Pendulum-v1",
                "-n",
                "2",
                "-params",
                "buffer_size:10",
                "ent_coef:0.1",
                "-i",
                "learned.zip",
            ]
        )
        == 2
    )
    assert "The config leaves no place for part of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algo", "own", "part"),
    [
        ("dqn", "dueling:true layer_norm:false", "has dueling, which SB3's DQN lacks"),
        ("dqn", "dueling:false layer_norm:true", "has layer_norm, which SB3's DQN lacks"),
        ("a2c", "policy:MlpGruPolicy", "has a policy with memory, which SB3's A2C lacks"),
        ("a2c", "policy:MlpLstmPolicy", "has a policy with memory, which SB3's A2C lacks"),
    ],
)
def test_sb3s_class_is_refused_a_model_that_only_ours_can_train(algo, own, part, capsys):
    arguments = f"--algo {algo} --env CartPole-v1 -n 8 --eval-freq -1"
    first = train(f"{arguments} -params {own}")
    assert main(["train", *f"{arguments} --stock -i {first}/CartPole-v1.zip".split()]) == 2
    assert f"{part}. Leave out --stock." in capsys.readouterr().err
    assert list(Path("logs").glob("*/*")) == [first]
