"""Schedules: their values, their effect on every algorithm, and their way through files and configs."""

from base64 import b64decode

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule

from sb3_ext import ACKTR, GAIL, PPO, SAC, TD3, CheckpointCallback, DualPPO, Schedule, load, make_vec_env, resume
from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.errors import InputError
from sb3_ext.core.registry import algorithm_class
from sb3_ext.core.schedules import schedule_from
from sb3_ext.persistence.model_file import ModelFile, save_model
from sb3_ext.zoo.config import config_from, parse_assignments
from sb3_ext.zoo.search_space import with_sample
from tests import contract
from tests.envs import NoiseEnv, TwoRobots
from tests.helpers import OnStep, Rows, assert_same, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TINY = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
ON_POLICY = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, **TINY}
OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 200, **TINY}


def test_the_shapes_follow_their_definitions():
    rng = np.random.default_rng(0)
    for _ in range(50):
        places = np.sort(rng.random(4))
        values = rng.normal(size=4)
        points = dict(rng.permutation(np.stack([places, values], axis=1)))
        until = places[2]
        done = rng.uniform(-0.1, 1.1)
        share = np.clip(done / until, 0, 1)
        start, end = values[:2]
        expected = {
            Schedule(linear=[start, end], until=until): start + share * (end - start),
            Schedule(cosine=[start, end], until=until): end + (start - end) * (1 + np.cos(np.pi * share)) / 2,
            Schedule(piecewise=points): np.interp(done, places, values),
            Schedule(stairs=points): values[max((places <= done).sum() - 1, 0)],
        }
        for schedule, value in expected.items():
            assert schedule(1 - done) == pytest.approx(value)
            assert schedule_from(schedule._as_data()) == schedule
    assert [Schedule(stairs={0: 1, 0.1: 2})(1 - step / 10) for step in range(2)] == [1, 2]


# For each setting, a value to build with and another to train with.
PAIRS = {
    **dict.fromkeys(("gamma", "gae_lambda", "tau", "noise_std", "alpha", "reward_scale", "lattice_noise"), (0.9, 0.3)),
    **dict.fromkeys(("ent_coef", "vf_coef", "vf_fisher_coef", "gradient_penalty", "target_entropy"), (5.0, 0.1)),
    **dict.fromkeys(("target_policy_noise", "target_noise_clip", "actor_weight_decay", "critic_weight_decay"), (0.5, 0.01)),
    **dict.fromkeys(("max_grad_norm", "target_kl", "desired_kl", "discriminator_learning_rate"), (0.1, 1e-7)),
}
PARENTS = {"dual_ppo": "ppo", "dual_a2c": "a2c", "dual_acktr": "acktr", "gail": "ppo", "tqc": "sac"}


def built_with(name, backend, setting, value):
    settings = {**ON_POLICY, **OFF_POLICY, "warmup_epochs": 1, "discriminator_arch": [8], "n_critic_steps": 1}
    settings |= {"backend": backend, "target_update_interval": 2, "train_freq": 4, "kfac_kwargs": {"cold_steps": 1}}
    kwargs = contract.those_it_takes(name, settings) | contract.required(name)
    if name == "gail":
        del kwargs["kfac_kwargs"]
    if "buffer_size" in kwargs:
        kwargs["n_steps"] = 2  # The buffer then has a gamma of its own.
    if setting == "noise_std":
        kwargs["action_noise"] = NormalActionNoise(np.zeros(2), np.full(2, 1.0 if callable(value) else value))
    else:
        kwargs[setting] = value
    env = contract.training_env(name)
    model = algorithm_class(name)("MlpPolicy", env, seed=0, **kwargs)
    if callable(value) and setting == "noise_std":
        model.noise_std = value
    if not callable(value) and setting == "gamma":
        env.gamma = value
    return model


@pytest.mark.parametrize("name", [name for name, entry in BUILT_IN.items() if entry.own])
def test_every_adjustable_setting_takes_effect_and_no_copy_of_it_goes_stale(name):
    def trained(model):
        return weights(model.learn(32 if hasattr(model, "replay_buffer") else 64))

    inherited = BUILT_IN[PARENTS[name]].adjustable if name in PARENTS else ()
    settings = [each for each in BUILT_IN[name].adjustable if each == "gamma" or each not in inherited]
    for index, setting in enumerate(settings):
        before, after = PAIRS[setting]
        # Either back end meets each setting in one of the algorithms that share it.
        backend = ("tuned", "torch")[(index + list(BUILT_IN).index(name)) % 2]
        value = [before]
        scheduled = built_with(name, backend, setting, lambda _, value=value: value[0])
        value[0] = after
        result = trained(scheduled)
        assert np.array_equal(result, trained(built_with(name, backend, setting, after))), setting
        assert not np.array_equal(result, trained(built_with(name, backend, setting, before))), setting


def test_ppo_equals_sb3s_whose_settings_a_callback_changes(backend):
    schedules = {"gamma": Schedule(cosine=[0.5, 0.99]), "ent_coef": Schedule(linear=[1, 0.1], until=0.5)}

    def by_hand(callback):
        model = callback.model
        model.ent_coef = schedules["ent_coef"](1 - model.num_timesteps / 64)
        model.gamma = model.rollout_buffer.gamma = schedules["gamma"](1 - (model.num_timesteps - 1) // 16 / 4)

    settings = ON_POLICY | {"learning_rate": Schedule(piecewise={0: 0, 0.3: 1e-2, 1: 1e-3})}
    reference = sb3.PPO if backend == "torch" else PPO  # The kernels draw other random numbers than SB3.
    stock = reference("MlpPolicy", make_vec_env(NoiseEnv, seed=0), **settings).learn(64, OnStep(by_hand))
    ours = PPO("MlpPolicy", make_vec_env(NoiseEnv, seed=0), backend=backend, **settings, **schedules)
    log = Rows(ours)
    np.testing.assert_allclose(weights(ours.learn(64)), weights(stock), atol=2e-5)
    assert [row["train/ent_coef"] for row in log.rows] == pytest.approx([0.55, 0.1, 0.1, 0.1])


def test_a_second_learn_starts_again_and_a_number_ends_the_schedule():
    model = PPO("MlpPolicy", NoiseEnv(), gamma=Schedule(linear=[0.5, 0.9]), **ON_POLICY).learn(16)
    seen = []
    model.learn(32, OnStep(lambda callback: seen.append(callback.model.rollout_buffer.gamma)))
    assert seen[::16] == pytest.approx([0.5, 0.7])
    model.gamma = 0.1
    assert model.learn(16).gamma == 0.1


def pickles_in(path):
    entries = ModelFile.read(path).stock_data().values()
    return b"".join(b64decode(entry[":serialized:"]) for entry in entries if isinstance(entry, dict) and ":type:" in entry)


def test_a_file_holds_them_as_data_and_sb3_loads_their_present_values(tmp_path):
    schedules = {
        "learning_rate": Schedule(cosine=[1e-3, 1e-4]),
        "clip_range": Schedule(stairs={0: 0.3, 0.5: 0.1}),
        "ent_coef": Schedule(piecewise={0: 0, 0.5: 0.1, 1: 0.05}),
        "vf_coef": LinearSchedule(1, 0.25, 1),
    }
    PPO("MlpPolicy", NoiseEnv(), **ON_POLICY, **schedules).learn(16).save(path := tmp_path / "model.zip")
    load(path).save(path)
    assert b"sb3_ext" not in pickles_in(path)
    assert b"Schedule" not in pickles_in(path)
    stock = sb3.PPO.load(path)
    assert (stock.learning_rate, stock.clip_range(1), stock.ent_coef, stock.vf_coef) == (1e-4, 0.1, 0.05, 0.25)
    model = load(path, NoiseEnv(), vf_coef=0.25)
    log = Rows(model)
    model.learn(32)
    assert (log.rows[0]["train/ent_coef"], "train/vf_coef" in log.rows[0], model.lr_schedule(1)) == (0.1, False, 1e-3)


def test_an_agents_schedule_a_function_and_those_of_a_stock_class_come_back(tmp_path):
    path = tmp_path / "model.zip"
    rate = Schedule(cosine=[1e-2, 1e-3])
    own = {"robot2": {"learning_rate": rate}}
    DualPPO("MlpPolicy", TwoRobots(), agent_kwargs=own, ent_coef=lambda left: 1 + left, **ON_POLICY).save(path)
    assert ModelFile.read(path).stock_data()["agent_kwargs"] == {"robot2": {"learning_rate": 1e-2}}
    load(path).save(path)
    model = load(path, TwoRobots()).learn(16)
    assert (model.policy.agents["robot2"].optimizer.param_groups[0]["lr"], model.ent_coef) == (1e-3, 1)
    load(path, ent_coef=3.0).save(path)
    assert load(path, TwoRobots()).learn(16).ent_coef == 3
    save_model(sb3_contrib.ARS("MlpPolicy", NoiseEnv(), learning_rate=rate, delta_std=rate, device="cpu"), path)
    assert b"sb3_ext" not in pickles_in(path)
    assert (load(path).lr_schedule(0), load(path).delta_std_schedule(0)) == (1e-3, 1e-3)


def with_noise_schedule(env):
    noise = NormalActionNoise(np.zeros(2), np.ones(2))
    model = TD3("MlpPolicy", env, action_noise=noise, n_steps=2, gamma=Schedule(linear=[0.5, 0.9]), **OFF_POLICY)
    model.noise_std = Schedule(cosine=[1, 0.1])
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda env: PPO("MlpPolicy", env, gamma=Schedule(linear=[0.5, 0.9]), ent_coef=Schedule(cosine=[1, 0]), **ON_POLICY),
        lambda env: ACKTR("MlpPolicy", env, n_steps=16, n_critic_steps=1, desired_kl=Schedule(linear=[1e-5, 1e-3]), **TINY),
        lambda env: SAC("MlpPolicy", env, Schedule(cosine=[1e-2, 0]), ent_coef=Schedule(linear=[1, 0]), **OFF_POLICY),
        with_noise_schedule,
    ],
    ids=["ppo", "acktr", "sac", "td3"],
)
def test_they_resume_exactly(build, tmp_path):
    def env():
        return make_vec_env(NoiseEnv, 2, normalize=True)

    unbroken = build(env()).learn(96, CheckpointCallback(16, tmp_path, save_replay_buffer=True))
    saver = CheckpointCallback(None, tmp_path / "again", save_replay_buffer=True)
    resumed = resume(tmp_path / "rl_model_32_steps.zip", env(), saver)
    assert_same(resumed.get_parameters(), unbroken.get_parameters())
    assert resumed.env.gamma == unbroken.env.gamma == unbroken.gamma


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PPO("MlpPolicy", NoiseEnv(), n_steps=Schedule(linear=[8, 16])), "n_steps cannot .* These can: clip_range, "),
        (lambda: PPO("MlpPolicy", NoiseEnv(), n_epochs=Schedule(linear=[8, 16])), "n_epochs cannot follow"),
        (lambda: PPO("MlpPolicy", NoiseEnv(), gamma=Schedule(linear=[0.9, 2])), "schedule of gamma must be between 0 and 1"),
        (lambda: GAIL("MlpPolicy", NoiseEnv(), gamma=Schedule(linear=[0.9, 1])), "no finite value at gamma=1"),
    ],
)
def test_a_constructor_refuses_what_it_cannot_follow(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_subclass_may_call_a_schedule_of_its_own():
    class Shaped(PPO):
        def __init__(self, *args, bonus=0.0, **kwargs):
            self.bonus = bonus
            super().__init__(*args, **kwargs)

    model = Shaped("MlpPolicy", NoiseEnv(), bonus=Schedule(linear=[1, 0]), vf_coef=Schedule(linear=[1, 2]), **ON_POLICY)
    assert (model.learn(16).bonus(1), model.vf_coef) == (1, 2)


def values_of(algorithm, *assignments):
    return config_from(parse_assignments(assignments), algorithm, "here").values


def test_a_config_spells_them_as_python_does():
    values = values_of(
        DualPPO,
        "ent_coef:{linear: [1e-2, 0], until: 0.5}",
        "gamma:dict(piecewise={0: 0.9, 1: 0.99})",
        "vf_coef:lin_0.5",
        "agent_kwargs:{a: {learning_rate: {cosine: [1, 0]}}}",
    )
    assert values["ent_coef"] == Schedule(linear=[0.01, 0], until=0.5)
    assert values["gamma"] == Schedule(piecewise={0: 0.9, 1: 0.99})
    assert values["vf_coef"](0.5) == 0.25
    assert values["agent_kwargs"]["a"]["learning_rate"] == Schedule(cosine=[1, 0])
    assert values_of(sb3.PPO, "clip_range:{stairs: {'0.5': 1}}")["clip_range"] == Schedule(stairs={0.5: 1})


@pytest.mark.parametrize(
    ("algorithm", "assignment", "message"),
    [
        (PPO, "n_steps:{linear: [8, 16]}", "n_steps cannot follow a schedule in PPO. These can: clip_range, clip_range_vf, e"),
        (SAC, "batch_size:lin_64", "These can: critic_learning_rate, ent_coef, gamma, lattice_noise, learning_rate, "),
        (sb3.PPO, "ent_coef:lin_0.1", "These can: clip_range, clip_range_vf, learning_rate. With sb3_ext's class it can"),
        (sb3_contrib.TRPO, "gamma:lin_1", "in TRPO. These can: learning_rate.$"),
        (ACKTR, "kfac_kwargs:{kl_clip: {linear: [1, 2]}}", "holds kl_clip, and its entries cannot follow a schedule"),
        (PPO, "normalize:{clip_obs: lin_5}", "holds clip_obs"),
        (ACKTR, "desired_kl:lin_0.01", "must stay positive, but lin_ ends at 0"),
        (PPO, "gamma:{piecewise: {0: 0.9, 0.3: 2, 1: 0.9}}", "gamma must be between 0 and 1"),
        (PPO, "gamma:{cosin: [0, 1]}", "Did you mean 'cosine'"),
        (PPO, "gamma:{linear: 1}", r"linear takes \[start, end\]"),
        (PPO, "gamma:{linear: [0, .nan]}", "finite numbers"),
        (PPO, "gamma:{linear: [0, 1], cosine: [0, 1]}", "exactly one of"),
        (PPO, "gamma:{piecewise: {0: 1, 5000: 0}}", "a share of the run's steps, from 0 to 1, not 5000"),
        (PPO, "gamma:{stairs: {0: 1}, until: 0.5}", "until is for linear and cosine"),
        (PPO, "curriculum:{g: 5}", "g needs a mapping with one of linear, cosine, piecewise, stairs or levels"),
        (PPO, "curriculum:{g: {levels: [1], succes_rate: 1}}", "Did you mean 'success_rate'"),
        (PPO, "curriculum:{g: {levels: [1], success_rate: 80}}", "success_rate must be"),
        (PPO, "curriculum:{__class__.x: {levels: [1]}}", "is not the name of an attribute"),
    ],
)
def test_a_mistake_in_a_config_gets_one_line(algorithm, assignment, message):
    with pytest.raises(InputError, match=message) as caught:
        values_of(algorithm, assignment)
    assert "\n" not in str(caught.value)


def test_a_sampled_number_becomes_the_peak_of_the_configs_schedule():
    start = {"learning_rate": {"piecewise": {0: 0, 0.1: 4, 1: 1}}, "gamma": "dict(cosine=[0.5, 1], until=0.5)"}
    assert with_sample(start, {"learning_rate": 2.0, "gamma": 0.5}, PPO) == {
        "learning_rate": {"piecewise": {0: 0, 0.1: 2, 1: 0.5}},
        "gamma": {"cosine": [0.25, 0.5], "until": 0.5},
    }
