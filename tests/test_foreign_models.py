"""Other people's models and envs open."""

import base64
import json
import pickle
import shutil
import sys
import zipfile

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import supersuit
from gymnasium import spaces
from mpe2 import simple_spread_v4
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import (
    A2C,
    ACKTR,
    DDPG,
    GAC,
    PPO,
    TQC,
    CheckpointCallback,
    DualPPO,
    EvalCallback,
    evaluate,
    load,
    make_vec_env,
    resume,
)
from sb3_ext.cli import main
from tests import contract
from tests.envs import TWO_AGENTS, Clock, NoiseEnv, box
from tests.helpers import assert_same, weights
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401

OFF_POLICY = {"learning_starts": 10, "batch_size": 8, "buffer_size": 100}


def replace_members(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def replace_entries(path, **entries):
    """Each entry is its type's name and its pickle."""

    def change(members):
        data = json.loads(members["data"])
        for name, (kind, content) in entries.items():
            data[name] = {":type:": f"<class '{kind}'>", ":serialized:": base64.b64encode(content).decode()}
        members["data"] = json.dumps(data)

    replace_members(path, change)


def as_old_gym(thing):
    return pickle.dumps(thing, 0).replace(b"gymnasium.spaces", b"gym.spaces")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("action_space", [box(2), spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
def test_a_zip_of_the_old_gym_opens_without_it(action_space):
    seen = spaces.Dict([("z", spaces.Box(-np.inf, 3, (2,), np.float64)), ("a", spaces.Discrete(4))])
    model = sb3.PPO("MultiInputPolicy", NoiseEnv(seen, action_space), seed=0)
    model.save("old.zip")
    kinds = {"observation_space": seen, "action_space": action_space}
    replace_entries("old.zip", **{name: ("gym.spaces.any.Space", as_old_gym(space)) for name, space in kinds.items()})
    loaded = load("old.zip")
    assert (list(loaded.observation_space.items()), loaded.action_space) == (list(seen.items()), action_space)
    obs = seen.sample()
    assert_same(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])
    assert "gym" not in sys.modules


def test_old_schedules_are_read_without_running_their_bytecode():
    def closure(module, outer, body, number):
        scope = {"__name__": module}
        exec(f"def {outer}(value):\n def func(progress): return {body}\n return func", scope)
        return "function", cloudpickle.dumps(scope[outer](number))

    sb3.PPO("MlpPolicy", "CartPole-v1").save("old.zip")
    replace_entries(
        "old.zip",
        learning_rate=closure("utils.utils", "linear_schedule", "value / progress / 0", 0.004),
        clip_range=closure("stable_baselines3.common.utils", "constant_fn", "value / 0", 0.3),
        lr_schedule=("function", b"cutils\nmissing\n."),
    )
    model = load("old.zip")
    assert (model.lr_schedule(0.5), model.clip_range(0.5)) == (0.002, 0.3)


def test_any_other_missing_module_is_named_with_the_file_and_the_cure(capsys):
    sb3.PPO("MlpPolicy", "CartPole-v1").save("theirs.zip")
    replace_entries("theirs.zip", policy_class=("abc.ABCMeta", b"ctheir_policies\nPolicy\n."))
    message = r"theirs\.zip needs the module 'their_policies' for its policy_class.*Install"
    with pytest.raises(ModuleNotFoundError, match=message):
        load("theirs.zip")
    assert main(["eval", "theirs.zip", "--env", "CartPole-v1"]) == 2
    assert "needs the module 'their_policies'" in capsys.readouterr().err


class OwnMaskablePolicy(MaskableActorCriticPolicy):
    pass


class OwnRecurrentPolicy(RecurrentActorCriticPolicy):
    pass


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        *((name, "MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy") for name in sb3_contrib.__all__),
        ("MaskablePPO", OwnMaskablePolicy),
        ("RecurrentPPO", OwnRecurrentPolicy),
    ],
)
def test_load_opens_every_class_of_sb3_contrib(name, policy):
    cls = getattr(sb3_contrib, name)
    model = cls(policy, "CartPole-v1" if name in ("MaskablePPO", "QRDQN") else "Pendulum-v1")
    model.save("model")
    assert type(load("model")) is (TQC if name == "TQC" else cls)
    assert_same(weights(load("model")), weights(model))


def test_a_maskable_ppo_resumes():
    def build_env():
        return InvalidActionEnvDiscrete(5, n_invalid_actions=0)

    sb3_contrib.MaskablePPO("MlpPolicy", build_env(), n_steps=8, batch_size=8).learn(16, CheckpointCallback(8, "run"))
    assert resume("run/rl_model_8_steps.zip", build_env(), CheckpointCallback(8, "more")).num_timesteps == 16


class BufferOfAnEnv(ReplayBuffer):
    has_env = True

    def __init__(self, *args, **kwargs):
        assert self.has_env, "It needs its env."
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize("cls", [sb3.SAC, sb3.TD3, sb3_contrib.TQC, DDPG])
def test_a_model_with_hindsight_replay_predicts_without_an_env(cls):
    env = BitFlippingEnv(3, continuous=True)
    model = cls("MultiInputPolicy", env, replay_buffer_class=sb3.HerReplayBuffer, **OFF_POLICY)
    model.save("model")
    loaded, obs = load("model"), env.reset()[0]
    assert_same(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])
    loaded.save("again")
    assert type(load("again", env).replay_buffer) is sb3.HerReplayBuffer


@pytest.mark.parametrize("cls", [sb3.SAC, GAC])
def test_a_buffer_that_cannot_be_built_stops_only_training(cls, monkeypatch):
    cls("MlpPolicy", "Pendulum-v1", replay_buffer_class=BufferOfAnEnv, **OFF_POLICY).save("model")
    monkeypatch.setattr(BufferOfAnEnv, "has_env", False)
    model = load("model")
    assert model.predict(np.zeros(3))[0].shape == (1,)
    model.set_env(gym.make("Pendulum-v1"))
    with pytest.raises(ValueError, match=r"(?s)loaded without its replay buffer.*It needs its env.*pass env= to load"):
        model.learn(5)
    replace_entries("model.zip", replay_buffer_class=("abc.ABCMeta", b"ctheir_buffers\nBuffer\n."))
    with pytest.warns(UserWarning, match="their_buffers.*can act, but not learn"):
        assert load("model").predict(np.zeros(3))[0].shape == (1,)


def test_the_playing_commands_take_a_bare_zip(capsys):
    env = make_vec_env("Pendulum-v1", env_kwargs={"g": 3.0, "max_episode_steps": 7}, normalize=True)
    model = A2C("MlpPolicy", env).learn(10)
    model.save("ours")
    expected = evaluate(
        model, make_vec_env("Pendulum-v1", 2, env_kwargs={"g": 3.0, "max_episode_steps": 7}), 2, seed=1_000_000
    )
    assert main(["eval", "ours.zip", "--episodes", "2", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["mean_reward"], results["train_episodes"]) == (expected.mean_reward, None)
    assert main(["record", "ours", "-o", "expert.npz", "--episodes", "2"]) == 0
    assert "2 episodes, 14 steps" in capsys.readouterr().out
    assert main(["enjoy", "ours.zip", "--video", "ours.gif"]) == 0

    A2C("MlpPolicy", gym.make("Pendulum-v1", max_episode_steps=4)).save("made")
    assert main(["record", "made.zip", "-o", "made.npz", "--episodes", "2"]) == 0
    assert "2 episodes, 8 steps" in capsys.readouterr().out

    sb3.A2C("MlpPolicy", "CartPole-v1").save("stock")
    assert main(["eval", "stock.zip"]) == 2
    assert "does not say which env it was trained on. Pass --env" in capsys.readouterr().err
    assert main(["eval", "stock.zip", "--env", "Pendulum-v1"]) == 2
    assert "Check --env" in capsys.readouterr().err
    assert main(["eval", "stock.zip", "--env", "CartPole-v1", "--episodes", "2"]) == 0


def test_a_zip_in_a_runs_folder_gets_its_wrappers_and_elsewhere_asks_for_them(capsys):
    run = train("--algo a2c --env Pendulum-v1 -n 10 --eval-freq -1 -params n_envs:1 env_wrapper:tests.test_spaces.Scribbling")
    expected = scores(run, capsys)
    assert scores(run / "Pendulum-v1.zip", capsys) == expected
    shutil.copy(run / "Pendulum-v1.zip", "away.zip")
    assert main(["eval", "away.zip", "--episodes", "1"]) == 0
    assert "trained with the wrappers ['Scribbling'], and plays without" in capsys.readouterr().err
    assert main(["eval", "away.zip", "--episodes", "1", "-conf", str(run / "Pendulum-v1/config.yml")]) == 0
    assert capsys.readouterr().err == ""


def test_crossplay_takes_zips(capsys):
    for seed in range(2):
        env = make_vec_env("mpe2/simple_speaker_listener_v4", env_kwargs={"max_cycles": 3})
        DualPPO("MlpPolicy", env, seed=seed).save(f"team{seed}")
    assert main(["crossplay", "team0.zip", "team1.zip", "--episodes", "2", "--json"]) == 0
    assert np.shape(json.loads(capsys.readouterr().out)["mean_reward"]) == (2, 2)


@pytest.mark.parametrize("name", [name for name in contract.NAMES if not contract.takes_one_raw_env(name)])
@pytest.mark.parametrize(("n_envs", "force_reset"), [(1, True), (4, False)])
def test_every_algorithm_trains_on_with_another_number_of_envs(name, n_envs, force_reset):
    noise = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))} if name in ("ddpg", "gac") else {}
    contract.build(name, **noise).learn(64).save("model")
    model = load("model", make_vec_env(lambda: contract.raw_env(name), n_envs), force_reset=force_reset)
    assert model.learn(64, reset_num_timesteps=False).num_timesteps == 128


@pytest.mark.parametrize(
    "build",
    [
        lambda env: sb3.TD3(
            "MlpPolicy", env, action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2)), **OFF_POLICY
        ),
        lambda env: sb3_contrib.RecurrentPPO("MlpLstmPolicy", env, n_steps=8, batch_size=8, n_epochs=1),
        lambda env: ACKTR("MlpPolicy", env, n_steps=8, informed_critic=True),
        lambda env: A2C("MlpGruPolicy", env, n_steps=8, use_sde=True),
        lambda env: DualPPO(
            "MlpPolicy",
            env,
            n_steps=8,
            batch_size=8,
            agents=TWO_AGENTS,
            time_feature=9,
            partners={"left": A2C("MlpGruPolicy", NoiseEnv(box(2), box(1)))},
        ),
    ],
)
def test_noise_memory_and_partners_follow_to_another_number_of_envs(build):
    build(make_vec_env(NoiseEnv, 2)).learn(32).save("model")
    assert load("model", make_vec_env(NoiseEnv, 3)).learn(24, reset_num_timesteps=False).num_timesteps == 56


def test_a_run_goes_on_without_a_buffer_of_another_number_of_envs(capsys):
    flags = "--algo ddpg --env Pendulum-v1 -n 32 --eval-freq -1 -params buffer_size:100 policy_kwargs:dict(net_arch=[8])"
    first = train(f"{flags} n_envs:2 --save-replay-buffer")
    second = train(f"{flags} n_envs:4 -i {first}/Pendulum-v1.zip")
    assert "another number of envs, so the run warms up again" in capsys.readouterr().err
    assert load(second / "Pendulum-v1").num_timesteps == 64


@pytest.mark.parametrize(
    "build",
    [
        lambda env: PPO("MlpPolicy", env, n_steps=16, batch_size=16),
        lambda env: DualPPO("MlpPolicy", env, n_steps=16, batch_size=16, agents=TWO_AGENTS),
        lambda env: GAC("MlpPolicy", env, **OFF_POLICY),
    ],
)
def test_training_goes_on_where_only_the_bounds_differ(build):
    def narrower():
        return make_vec_env(lambda: NoiseEnv(spaces.Box(-9, 9, (4,), np.float64), box(2, bound=0.25)))

    model = build(make_vec_env(NoiseEnv, normalize=True)).learn(16)
    model.save("model")
    with pytest.warns(UserWarning, match="with other bounds") as caught:
        loaded = load("model", narrower())
        model.set_env(narrower())
    assert len(caught) == 4
    for each in (loaded, model):  # The env checks every action against its own bounds.
        assert narrower().action_space.contains(each.learn(32).predict(np.ones(4))[0])
    with pytest.raises(ValueError, match="spaces do not match"):
        load("model", NoiseEnv(box(4), box(3)))


def test_the_callbacks_run_on_supersuits_vec_env():
    def build_env():
        env = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env(max_cycles=5))
        return supersuit.concat_vec_envs_v1(env, 2, num_cpus=0, base_class="stable_baselines3")

    evaluating = EvalCallback(build_env(), eval_freq=16, best_model_save_path="run", verbose=0)
    with pytest.warns(UserWarning) as caught:
        PPO("MlpPolicy", build_env(), n_steps=32).learn(192, [evaluating, CheckpointCallback(16, "run")])
    assert any("cannot be seeded" in str(each.message) for each in caught)
    assert evaluating.last_evaluation.episode_lengths == [5] * 5
    assert load("run/best_model").predict(np.zeros(18))[0].shape == ()


@pytest.mark.parametrize("info", [{"lives": 3}, {"episode": 7}])
def test_keys_of_an_envs_own_are_not_taken_for_a_monitors_or_ataris(info):
    env = DummyVecEnv([lambda: Clock(4, terminates=True, fault=lambda _, result: result["info"].update(info))])
    assert evaluate(A2C("MlpPolicy", Clock()), env, 2).episode_rewards == [4.0, 4.0]


@pytest.mark.parametrize(("cls", "more"), [(A2C, {}), (DDPG, {}), (ACKTR, {"informed_critic": True})])
def test_load_accepts_the_policy_kwargs_that_built_the_model(cls, more):
    given = {"net_arch": [8]}
    cls("MlpPolicy", "Pendulum-v1", policy_kwargs=given, **more).save("model")
    assert cls.load("model", policy_kwargs=given).policy_kwargs["net_arch"] == [8]
    with pytest.raises(ValueError, match="policy kwargs do not equal"):
        cls.load("model", policy_kwargs={"net_arch": [9]})


def test_an_info_may_refer_to_itself():
    def tie(_, result):
        result["info"].update(itself=result["info"], parts={"whole": result["info"], "list": [result["info"]]})

    env = make_vec_env(lambda: Clock(fault=tie))
    env.reset()
    info = env.step(np.zeros((1, 2)))[3][0]
    assert info["itself"] is info["parts"]["whole"] is info["parts"]["list"][0] is info
    assert A2C("MlpPolicy", env).learn(20, CheckpointCallback(5, "run")).num_timesteps == 20
